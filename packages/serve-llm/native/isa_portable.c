/* Plain C with the same arithmetic, for the compiler to vectorise as it can. */
#include "half.h"
#include "ops.h"

#define TARGET
#define RUN_OP run_op_portable

enum { LANES = 4, ACCUMULATORS = 24 };
typedef float vector_t __attribute__((vector_size(LANES * sizeof(float))));

#define EACH_LANE(expression)                                            \
    vector_t result;                                                     \
    for (int lane = 0; lane < LANES; lane++) result[lane] = (expression); \
    return result

static inline vector_t vector_load(const float *floats) { EACH_LANE(floats[lane]); }
static inline vector_t vector_repeat(float x) { EACH_LANE(x); }
static inline vector_t vector_from_f16(const void *halves) { EACH_LANE(from_f16(((const uint16_t *)halves)[lane])); }
static inline vector_t vector_from_bf16(const void *halves) { EACH_LANE(from_bf16(((const uint16_t *)halves)[lane])); }
static inline vector_t vector_fma(vector_t a, vector_t b, vector_t c) { EACH_LANE(__builtin_fmaf(a[lane], b[lane], c[lane])); }
static inline void vector_store(float *floats, vector_t x) { memcpy(floats, &x, sizeof x); }

#include "dispatch.h"
