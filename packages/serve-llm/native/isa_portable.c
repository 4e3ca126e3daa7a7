/* Plain C with the same arithmetic, for the compiler to vectorise as it can. */
#define TARGET
#define KERNELS portable_kernels

#include "scalars.h"

enum { LANES = 4, ACCUMULATORS = 24, COLUMN_VECTORS = 1, SIGNED_BYTES = 1 };
typedef float vector_t __attribute__((vector_size(LANES * sizeof(float))));
typedef uint32_t words_t __attribute__((vector_size(sizeof(vector_t))));

#define EACH_LANE(expression)                                            \
    vector_t result;                                                     \
    for (int lane = 0; lane < LANES; lane++) result[lane] = (expression); \
    return result

static inline vector_t vector_load(const float *floats) { EACH_LANE(floats[lane]); }
static inline vector_t vector_repeat(float x) { EACH_LANE(x); }
static inline vector_t vector_from_f16(const void *halves) { EACH_LANE(load_element(halves, lane, F16)); }
static inline vector_t vector_from_bf16(const void *halves) { EACH_LANE(load_element(halves, lane, BF16)); }
static inline vector_t vector_from_f8(const void *bytes) { EACH_LANE(load_element(bytes, lane, F8)); }
static inline vector_t vector_from_i8(const int8_t *bytes) { EACH_LANE(bytes[lane]); }
static inline vector_t vector_fma(vector_t a, vector_t b, vector_t c) { EACH_LANE(__builtin_fmaf(a[lane], b[lane], c[lane])); }
static inline void vector_store(float *floats, vector_t x) { memcpy(floats, &x, sizeof x); }

static inline words_t look_up(const uint8_t *table, words_t indices) {
    typedef uint8_t bytes_t __attribute__((vector_size(sizeof(words_t))));
    bytes_t bytes = (bytes_t)indices;
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = table[bytes[i]];
    return (words_t)bytes;
}

/* A product of two bytes fits 16 bits, which every CPU multiplies well, and so does the sum of two. */
INLINE words_t dot(const words_t *steps, const int8_t *x, int32_t start, const int count, const int bits) {
    (void)bits;
    typedef int16_t halves_t __attribute__((vector_size(sizeof(words_t))));
    typedef uint16_t unsigned_halves_t __attribute__((vector_size(sizeof(words_t))));
    typedef int32_t totals_t __attribute__((vector_size(sizeof(words_t))));
#define EVEN_BYTES(words) ((halves_t)((unsigned_halves_t)(words) << 8) >> 8)
#define ODD_BYTES(words) ((halves_t)(words) >> 8)
    totals_t total = (totals_t){0} + start;
    for (int step = 0; step < count; step++) {
        uint32_t four;
        memcpy(&four, x + 4 * step, sizeof four);
        words_t inputs = (words_t){0} + four;
        words_t pairs = (words_t)(EVEN_BYTES(steps[step]) * EVEN_BYTES(inputs) + ODD_BYTES(steps[step]) * ODD_BYTES(inputs));
        total += ((totals_t)(pairs << 16) >> 16) + ((totals_t)pairs >> 16);
    }
    return (words_t)total;
}

#include "dispatch.h"
