#if defined(__x86_64__)
#include <immintrin.h>

#include "ops.h"

#define TARGET __attribute__((target("avx2,fma,f16c")))
#define RUN_OP run_op_avx2

typedef __m256 vector_t;
enum { LANES = 8, ACCUMULATORS = 12 };

#define vector_load _mm256_loadu_ps
#define vector_store _mm256_storeu_ps
#define vector_repeat _mm256_set1_ps
#define vector_fma _mm256_fmadd_ps

TARGET static inline vector_t vector_from_f16(const void *halves) {
    return _mm256_cvtph_ps(_mm_loadu_si128(halves));
}

/* One shuffle of a repeated load, where widening and shifting would take two instructions. */
TARGET static inline vector_t vector_from_bf16(const void *halves) {
    const __m256i to_high_halves = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706,
                                                     -1, 0x0908, -1, 0x0b0a, -1, 0x0d0c, -1, 0x0f0e);
    __m256i repeated = _mm256_broadcastsi128_si256(_mm_loadu_si128(halves));
    return _mm256_castsi256_ps(_mm256_shuffle_epi8(repeated, to_high_halves));
}

#include "dispatch.h"
#endif
