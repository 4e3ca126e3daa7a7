/* AVX-512, with or without VNNI. */
#include <immintrin.h>

#define X86(name) _mm512_##name
#define keep_order(sum) (void)(sum)
#define with_sign(x, signs) _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(signs), _mm512_setzero_si512(), x)

typedef __m512 vector_t;
typedef __m512i bytes_t;
enum { LANES = 16, ACCUMULATORS = 24, COLUMN_VECTORS = 2 };

#include "x86.h"

INLINE vector_t vector_from_f16(const void *halves) { return _mm512_cvtph_ps(_mm256_loadu_si256(halves)); }

INLINE vector_t vector_from_bf16(const void *halves) {
    __m512i widened = _mm512_cvtepu16_epi32(_mm256_loadu_si256(halves));
    return _mm512_castsi512_ps(_mm512_slli_epi32(widened, 16));
}

INLINE vector_t vector_from_f8(const void *bytes) {
    typedef uint16_t halves_t __attribute__((vector_size(32)));
    return _mm512_cvtph_ps((__m256i)F8_AS_F16((halves_t)_mm256_cvtepi8_epi16(_mm_loadu_si128(bytes))));
}

INLINE vector_t vector_from_i8(const void *bytes) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(bytes)));
}

INLINE words_t look_up(const void *table, words_t indices) {
    return (words_t)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table)), (bytes_t)indices);
}

#include "dispatch.h"
