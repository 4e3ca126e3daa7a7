#if defined(__x86_64__)
#include <immintrin.h>

#include "ops.h"

#define TARGET __attribute__((target("avx512f,avx2,fma,f16c")))
#define RUN_OP run_op_avx512

typedef __m512 vector_t;
enum { LANES = 16, ACCUMULATORS = 24 };

#define vector_load _mm512_loadu_ps
#define vector_store _mm512_storeu_ps
#define vector_repeat _mm512_set1_ps
#define vector_fma _mm512_fmadd_ps

TARGET static inline vector_t vector_from_f16(const void *halves) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(halves));
}

TARGET static inline vector_t vector_from_bf16(const void *halves) {
    __m512i widened = _mm512_cvtepu16_epi32(_mm256_loadu_si256(halves));
    return _mm512_castsi512_ps(_mm512_slli_epi32(widened, 16));
}

#include "dispatch.h"
#endif
