/* The inner loop of integers: one group of a panel is unpacked into registers, and meets every row.
 *
 * Dot products are exact, and each sum takes them in the order of the groups, with the same roundings.
 * So the result depends on neither the number of rows nor the instruction set. */
#pragma once
#include "prefetch.h"
#include "tile.h"

enum { STEPS = GROUP / 4, LINE_BYTES = PANEL * 4 };

typedef int32_t dots_t __attribute__((vector_size(sizeof(vector_t))));

/* A place in a matrix of `integers_t`, which moves on group by group. */
typedef struct {
    const integers_t *matrix;
    const char *scales, *mins, *codes;
    int64_t groups_left; /* in the span, this one among them */
    int which;           /* of the activations' `starts` */
} cursor_t;

INLINE int bits_of(int64_t coding) { return coding == INT8 ? 8 : coding == INT6 ? 6 : coding == INT5 ? 5 : 4; }

/* How wide the unpacked codes are. */
INLINE int range_bits(int64_t coding) { return coding == NONLINEAR4 ? 8 : bits_of(coding); }

/* What `unpack` adds to every weight. */
INLINE int32_t unpacked_zero(const integers_t *matrix) {
    return (int32_t)matrix->zero - (SIGNED_BYTES && range_bits(matrix->coding) == 8 ? 128 : 0);
}

INLINE bool subtracts_mins(const integers_t *matrix) { return matrix->has_mins || matrix->has_submins; }

INLINE void enter_span(cursor_t *at, const char *start, int64_t groups) {
    int64_t size = PANEL * element_bytes(at->matrix->scale_type);
    at->scales = start, at->mins = start + at->matrix->has_mins * size, at->codes = at->mins + size;
    at->groups_left = groups;
}

INLINE cursor_t start_of_panel(const matmul_t *op, int which, int64_t panel) {
    const integers_t *matrix = &op->integers[which];
    cursor_t at = {matrix, .which = which};
    enter_span(&at, matrix->panels + panel * matrix->stride, divide_up(matrix->span - op->first % matrix->span, GROUP));
    return at;
}

INLINE void advance(cursor_t *at) {
    const integers_t *matrix = at->matrix;
    at->codes += bits_of(matrix->coding) * LINE_BYTES + (matrix->subscales + matrix->has_submins) * PANEL;
    if (!--at->groups_left) enter_span(at, at->codes, matrix->span / GROUP);
}

INLINE words_t load_words(const char *address) {
    words_t words;
    memcpy(&words, address, sizeof words);
    return words;
}

INLINE void unpack(words_t steps[STEPS], const cursor_t *at, int column, const int coding) {
    /* The values of IQ4_NL and IQ4_XS. */
#define CODE(value) (uint8_t)((value) + (SIGNED_BYTES ? 0 : 128))
    static const uint8_t nonlinear[16] = {CODE(-127), CODE(-104), CODE(-83), CODE(-65), CODE(-49), CODE(-35),
                                          CODE(-22),  CODE(-10),  CODE(1),   CODE(13),  CODE(25),  CODE(38),
                                          CODE(53),   CODE(69),   CODE(89),  CODE(113)};
#undef CODE
    const char *lines = at->codes + column * 4;
#pragma GCC unroll 8
    for (int step = 0; step < STEPS; step++) {
        if (coding == INT8) {
            steps[step] = load_words(lines + step * LINE_BYTES) ^ (SIGNED_BYTES ? 0x80808080u : 0);
            continue;
        }
        words_t codes = load_words(lines + step % 4 * LINE_BYTES) >> (step / 4 * 4) & 0x0f0f0f0f;
        if (coding == INT5 || coding == INT6) {
            int shift = coding == INT5 ? step : step % 4 * 2;
            words_t high = load_words(lines + (coding == INT5 ? 4 : 4 + step / 4) * LINE_BYTES);
            high = shift < 4 ? high << (4 - shift) : high >> (shift - 4);
            codes |= high & (coding == INT5 ? 0x10101010u : 0x30303030u);
        }
        steps[step] = coding == NONLINEAR4 ? look_up(nonlinear, codes) : codes;
    }
}

/* What multiplies the dot product (for INT6, its first half), and then the second half or the inputs' sum. */
INLINE void load_factors(vector_t factors[2], const cursor_t *at, int column, const int coding, const bool has_mins) {
    const integers_t *matrix = at->matrix;
    const int type = matrix->scale_type == F16 ? F16 : matrix->scale_type == BF16 ? BF16 : F32;
    const int8_t *subscales = (const int8_t *)at->codes + bits_of(coding) * LINE_BYTES + column;
    factors[0] = factors[1] = load_weights(at->scales + column * element_bytes(type), type);
    if (matrix->subscales) factors[0] *= vector_from_i8(subscales);
    if (coding == INT6) factors[1] *= vector_from_i8(subscales + PANEL);
    if (!has_mins) return;
    factors[1] = -load_weights(at->mins + column * element_bytes(type), type);
    if (matrix->has_submins) factors[1] *= vector_from_i8(subscales + matrix->subscales * PANEL);
}

INLINE void take_dots(dots_t dots[2], const words_t steps[STEPS], const activations_t *x, int which, const int coding) {
    const int count = coding == INT6 ? STEPS / 2 : STEPS, bits = range_bits(coding);
    dots[0] = (dots_t)dot(steps, x->codes, x->starts[which][0], count, bits);
    if (coding == INT6) dots[1] = (dots_t)dot(steps + count, x->codes + count * 4, x->starts[which][1], count, bits);
}

INLINE void add_scaled(float *sums, const dots_t dots[2], const vector_t factors[2], const activations_t *x,
                       const int coding, const bool has_mins) {
    vector_t product = __builtin_convertvector(dots[0], vector_t) * factors[0];
    if (coding == INT6) product = vector_fma(__builtin_convertvector(dots[1], vector_t), factors[1], product);
    if (has_mins) product = vector_fma(vector_repeat(x->sum), factors[1], product);
    vector_store(sums, vector_fma(product, vector_repeat(x->scale), vector_load(sums)));
}

/* One vector of columns makes one long chain for each row, and the core would idle along it.
 * So each row is scaled while the next is multiplied. */
INLINE void add_staggered(float *sums, const words_t steps[STEPS], const vector_t factors[2], const activations_t *x,
                          int64_t rows, int which, const int coding, const bool has_mins) {
    dots_t dots[2] = {{0}}, next[2] = {{0}};
    take_dots(dots, steps, x, which, coding);
    for (; --rows; x++, sums += PANEL) {
        take_dots(next, steps, x + 1, which, coding);
        add_scaled(sums, dots, factors, x, coding, has_mins);
        dots[0] = next[0], dots[1] = next[1];
    }
    add_scaled(sums, dots, factors, x, coding, has_mins);
}

/* Adds `groups` groups to `sums`, which is [rows][PANEL]. `x` is [groups][rows].
 * `coding` and `has_mins` are constants here. */
INLINE void add_groups_fixed(cursor_t at, int64_t groups, const activations_t *x, int64_t rows,
                             float *restrict sums, const int coding, const bool has_mins) {
    for (; groups--; advance(&at), x += rows) {
        prefetch_past(at.codes, bits_of(coding) * LINE_BYTES + (has_mins || coding == INT6 ? 128 : 64)); /* with its scales */
#pragma GCC unroll 1
        for (int column = 0; column < PANEL; column += COLUMN_VECTORS * LANES) {
#define EACH_VECTOR _Pragma("GCC unroll 2") for (int v = 0; v < COLUMN_VECTORS; v++)
            words_t steps[COLUMN_VECTORS][STEPS];
            vector_t factors[COLUMN_VECTORS][2];
            EACH_VECTOR {
                unpack(steps[v], &at, column + v * LANES, coding);
                load_factors(factors[v], &at, column + v * LANES, coding, has_mins);
            }
            if (COLUMN_VECTORS == 1) add_staggered(sums + column, steps[0], factors[0], x, rows, at.which, coding, has_mins);
            else
                for (int64_t row = 0; row < rows; row++) {
                    dots_t dots[COLUMN_VECTORS][2];
                    float *own = sums + row * PANEL + column;
                    EACH_VECTOR take_dots(dots[v], steps[v], x + row, at.which, coding);
                    EACH_VECTOR add_scaled(own + v * LANES, dots[v], factors[v], x + row, coding, has_mins);
                }
#undef EACH_VECTOR
        }
    }
}

typedef void (*add_groups_t)(const cursor_t *, int64_t groups, const activations_t *, int64_t rows, float *sums);

#define ADD_GROUPS(coding, has_mins)                                                                            \
    TARGET static void add_groups_##coding##_##has_mins(const cursor_t *at, int64_t groups,                     \
                                                        const activations_t *x, int64_t rows, float *sums) {    \
        add_groups_fixed(*at, groups, x, rows, sums, coding, has_mins);                                         \
    }
ADD_GROUPS(INT4, 0)
ADD_GROUPS(INT4, 1)
ADD_GROUPS(INT5, 0)
ADD_GROUPS(INT5, 1)
ADD_GROUPS(INT6, 0)
ADD_GROUPS(INT8, 0)
ADD_GROUPS(INT8, 1)
ADD_GROUPS(NONLINEAR4, 0)

INLINE add_groups_t kernel_for(const integers_t *matrix) {
    static const add_groups_t variants[][2] = {
        [INT4] = {add_groups_INT4_0, add_groups_INT4_1}, [INT5] = {add_groups_INT5_0, add_groups_INT5_1},
        [INT8] = {add_groups_INT8_0, add_groups_INT8_1}, [INT6] = {add_groups_INT6_0},
        [NONLINEAR4] = {add_groups_NONLINEAR4_0}};
    return variants[matrix->coding][subtracts_mins(matrix)];
}
