/* The inner loop of floats: a few rows times one panel. Linear layers and attention both run on it. */
#pragma once
#include "scalars.h"

typedef struct {
    const float *rows; /* each `stride` floats after the last */
    int64_t stride;
    const char *panel; /* [depth][PANEL] */
    int64_t depth;
    float *sums; /* PANEL for each row, each `sums_stride` floats after the last */
    int64_t sums_stride;
    bool continues; /* whether the chains go on from `sums`, or start at zero */
    /* Memory that is needed soon, and how many bytes of it to ask for at each step. */
    const char *ahead;
    int64_t ahead_step;
    bool is_direct; /* whether it goes straight into the first-level cache, and not the second */
} tile_t;

INLINE vector_t load_weights(const char *address, int type) {
    if (type == F32) return vector_load((const float *)address);
    if (type == F8) return vector_from_f8(address);
    return type == F16 ? vector_from_f16(address) : vector_from_bf16(address);
}

/* `rows` and `type` are constants here, so the sums stay in registers. */
INLINE void multiply_fixed(const tile_t *tile, const int rows, const int type) {
    enum { PER_PANEL = PANEL / LANES };
    const int width = rows * PER_PANEL <= ACCUMULATORS ? PER_PANEL : PER_PANEL / 2;
    const int64_t bytes = element_bytes(type), stride = tile->stride;
    const int64_t ahead_step = tile->ahead_step * width / PER_PANEL;
    const char *ahead = tile->ahead;
    const bool is_direct = tile->is_direct;

    for (int column = 0; column < PANEL; column += width * LANES) {
        vector_t sums[TILE_ROWS][PER_PANEL];
#define EACH_SUM                                                \
    _Pragma("GCC unroll 8") for (int row = 0; row < rows; row++) \
    _Pragma("GCC unroll 8") for (int v = 0; v < width; v++)
        float *stored = tile->sums + column;
        EACH_SUM sums[row][v] = tile->continues ? vector_load(stored + row * tile->sums_stride + v * LANES)
                                                : vector_repeat(0);
        const char *weights = tile->panel + column * bytes;
        for (const float *x = tile->rows, *end = x + tile->depth; x < end; x++) {
            if (is_direct) {
                __builtin_prefetch(ahead, 0, 3);
                if (type == F32) __builtin_prefetch(ahead + 64, 0, 3);
            } else {
                __builtin_prefetch(ahead, 0, 2);
                if (type == F32) __builtin_prefetch(ahead + 64, 0, 2);
                if (rows == 1) __builtin_prefetch(weights + 1024, 0, 3); /* on into the first-level cache */
            }
            EACH_SUM sums[row][v] = vector_fma(vector_repeat(x[row * stride]),
                                               load_weights(weights + v * LANES * bytes, type), sums[row][v]);
            weights += PANEL * bytes, ahead += ahead_step;
        }
        EACH_SUM vector_store(stored + row * tile->sums_stride + v * LANES, sums[row][v]);
#undef EACH_SUM
    }
}

#define TILE(rows, type) \
    TARGET static void multiply_##rows##_##type(const tile_t *tile) { multiply_fixed(tile, rows, type); }
#define TILES(type) TILE(1, type) TILE(2, type) TILE(3, type) TILE(4, type) TILE(5, type) TILE(6, type)
#define TILE_NAMES(type) {multiply_1_##type, multiply_2_##type, multiply_3_##type, \
                          multiply_4_##type, multiply_5_##type, multiply_6_##type}
TILES(F32)
TILES(F16)
TILES(BF16)
TILES(F8)

INLINE void multiply(const tile_t *tile, int64_t rows, int64_t type) {
    static void (*const variants[][TILE_ROWS])(const tile_t *) = {
        [F32] = TILE_NAMES(F32), [F16] = TILE_NAMES(F16), [BF16] = TILE_NAMES(BF16), [F8] = TILE_NAMES(F8)};
    variants[type][rows - 1](tile);
}
