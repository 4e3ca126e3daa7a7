/* What AVX2 and AVX-512 share. X86(name) is the intrinsic of the vectors' width. */
#pragma once
#include "scalars.h"

typedef uint32_t words_t __attribute__((vector_size(sizeof(vector_t))));

#define vector_load X86(loadu_ps)
#define vector_store X86(storeu_ps)
#define vector_repeat X86(set1_ps)
#define vector_fma X86(fmadd_ps)

INLINE bytes_t repeat_step(const int8_t *x, int step) {
    int32_t four;
    memcpy(&four, x + 4 * step, sizeof four);
    return X86(set1_epi32)(four);
}

#if defined(HAS_VNNI)
enum { SIGNED_BYTES = 0 };

INLINE words_t dot(const words_t *steps, const int8_t *x, int32_t start, const int count, const int bits) {
    (void)bits;
    bytes_t total = X86(set1_epi32)(start);
#pragma GCC unroll 8
    for (int step = 0; step < count; step++) total = X86(dpbusd_epi32)(total, (bytes_t)steps[step], repeat_step(x, step));
    return (words_t)total;
}
#else
enum { SIGNED_BYTES = 1 };

/* `maddubs` adds pairs of products in 16 bits, and saturates. So codes of 8 bits give their sign to the
 * inputs, which leaves at most 2 * 128 * 127, and narrower ones add only as many steps as fit. */
INLINE words_t dot(const words_t *steps, const int8_t *x, int32_t start, const int count, const int bits) {
    const int that_fit = bits == 8 ? 1 : 128 >> bits;
    bytes_t total = X86(set1_epi32)(start), pairs = X86(set1_epi32)(0);
#pragma GCC unroll 8
    for (int step = 0; step < count; step++) {
        bytes_t codes = (bytes_t)steps[step], inputs = repeat_step(x, step);
        bytes_t products = bits == 8 ? X86(maddubs_epi16)(X86(abs_epi8)(codes), with_sign(inputs, codes))
                                     : X86(maddubs_epi16)(codes, inputs);
        pairs = step % that_fit ? X86(add_epi16)(pairs, products) : products;
        keep_order(pairs);
        if ((step + 1) % that_fit == 0) total = X86(add_epi32)(total, X86(madd_epi16)(pairs, X86(set1_epi16)(1)));
    }
    return (words_t)total;
}
#endif
