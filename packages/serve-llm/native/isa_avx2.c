#if defined(__x86_64__)
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma,f16c")))
#define KERNELS avx2_kernels
#define X86(name) _mm256_##name
#define with_sign _mm256_sign_epi8
/* Left alone, the compiler regroups a chain of sums into a tree, and runs out of the 16 registers. */
#define keep_order(sum) __asm__("" : "+x"(sum))

typedef __m256 vector_t;
typedef __m256i bytes_t;
enum { LANES = 8, ACCUMULATORS = 12, COLUMN_VECTORS = 1 };

#include "x86.h"

INLINE vector_t vector_from_f16(const void *halves) { return _mm256_cvtph_ps(_mm_loadu_si128(halves)); }

/* One shuffle of a repeated load, where widening and shifting would take two instructions. */
INLINE vector_t vector_from_bf16(const void *halves) {
    const __m256i to_high_halves = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706,
                                                     -1, 0x0908, -1, 0x0b0a, -1, 0x0d0c, -1, 0x0f0e);
    __m256i repeated = _mm256_broadcastsi128_si256(_mm_loadu_si128(halves));
    return _mm256_castsi256_ps(_mm256_shuffle_epi8(repeated, to_high_halves));
}

INLINE vector_t vector_from_f8(const void *bytes) {
    typedef uint16_t halves_t __attribute__((vector_size(16)));
    return _mm256_cvtph_ps((__m128i)F8_AS_F16((halves_t)_mm_cvtepi8_epi16(_mm_loadl_epi64(bytes))));
}

INLINE vector_t vector_from_i8(const void *bytes) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(bytes)));
}

INLINE words_t look_up(const void *table, words_t indices) {
    return (words_t)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table)), (bytes_t)indices);
}

#include "dispatch.h"
#endif
