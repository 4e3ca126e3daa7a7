/* Linear layers. A task is one panel against a band of rows that fits the second-level cache. */
#pragma once
#include "tile.h"

enum { BAND_BYTES = 256 * 1024, LEAST_BAND_ROWS = 8 * TILE_ROWS, LOOKAHEAD_BYTES = 2048 };

typedef struct {
    const matmul_t *op;
    int64_t kind, rows, panels, band_rows;
} matmul_job_t;

INLINE void finish_linear(const matmul_t *op, int64_t panel, int64_t row, const float *sums) {
    float *output = (float *)op->output + row * op->columns + panel * PANEL;
    int64_t count = least(PANEL, op->columns - panel * PANEL);
    if (count == PANEL) memcpy(output, sums, PANEL * sizeof(float));
    else memcpy(output, sums, (size_t)count * sizeof(float));
}

/* The tanh form, rewritten as x * sigmoid(2u). */
INLINE void apply_gelu(float *sums) {
#pragma GCC unroll 1
    for (int i = 0; i < PANEL; i++) {
        float x = sums[i], u = x * __builtin_fmaf(x * x, 0.044715f, 1.0f) * 0.7978845608f;
        sums[i] = x / (1.0f + exponential(-2.0f * u));
    }
}

INLINE void finish_gated(const matmul_t *op, int64_t panel, int64_t row, const float *sums) {
    enum { HALF = PANEL / 2 };
    float gated[HALF], *output = (float *)op->output + row * op->columns + panel * HALF;
#pragma GCC unroll 1
    for (int i = 0; i < HALF; i++) gated[i] = sums[i] / (1.0f + exponential(-sums[i])) * sums[HALF + i];
    int64_t count = least(HALF, op->columns - panel * HALF);
    if (count == HALF) memcpy(output, gated, sizeof gated);
    else memcpy(output, gated, (size_t)count * sizeof(float));
}

/* Each block's chain starts at zero, so it comes out the same on whichever rank holds the block. */
INLINE void multiply_exactly(const matmul_t *op, tile_t tile, int64_t panel, int64_t row, int64_t rows) {
    double totals[TILE_ROWS * PANEL];
    for (int64_t i = 0; i < rows * PANEL; i++) totals[i] = 0;
    for (int64_t start = 0; start < op->depth; start += op->block) {
        tile.depth = least(op->block, op->depth - start);
        multiply(&tile, rows, op->type);
        for (int64_t i = 0; i < rows * PANEL; i++) totals[i] += (double)__builtin_rintf(tile.sums[i] * GRID);
        tile.rows += tile.depth;
        tile.panel += tile.depth * PANEL * element_bytes(op->type);
        tile.ahead += tile.depth * tile.ahead_step;
    }
    size_t size = (size_t)least(PANEL, op->columns - panel * PANEL) * sizeof(double);
    for (int64_t r = 0; r < rows; r++)
        memcpy((double *)op->output + (row + r) * op->columns + panel * PANEL, totals + r * PANEL, size);
}

TARGET static void matmul_task(const void *argument, int64_t task, int thread) {
    (void)thread;
    const matmul_job_t *job = argument;
    const matmul_t *op = job->op;
    int64_t panel = task % job->panels, first = task / job->panels * job->band_rows;
    int64_t band = least(job->band_rows, job->rows - first), tiles = divide_up(band, TILE_ROWS);
    int64_t line = PANEL * element_bytes(op->type);
    const char *weights = op->panels + panel * op->depth * line;

    _Alignas(64) float sums[TILE_ROWS * PANEL];
    /* One tile streams the weights. Several take turns to fetch the next panel. */
    tile_t tile = {.stride = op->depth, .panel = weights, .depth = op->depth, .sums = sums,
                   .sums_stride = PANEL, .ahead_step = divide_up(line / 2, tiles) * 2,
                   .ahead = weights + (band <= TILE_ROWS / 2 ? LOOKAHEAD_BYTES : op->depth * line)};
    for (int64_t index = 0, row = first; index < tiles; index++) {
        int64_t rows = band / tiles + (index < band % tiles);
        tile.rows = op->input + row * op->depth;
        if (job->kind == EXACT_LINEAR) {
            multiply_exactly(op, tile, panel, row, rows);
        } else {
            multiply(&tile, rows, op->type);
            for (int64_t r = 0; r < rows; r++) {
                float *own = sums + r * PANEL;
                if (op->bias)
                    for (int i = 0; i < PANEL; i++) own[i] += op->bias[panel * PANEL + i];
                if (job->kind == GELU) apply_gelu(own);
                if (job->kind == GATED) finish_gated(op, panel, row + r, own);
                else finish_linear(op, panel, row + r, own);
            }
        }
        row += rows, tile.ahead += op->depth * tile.ahead_step;
    }
}

TARGET static void run_matmul(pool_t *pool, const op_t *op, int64_t rows) {
    const matmul_t *matmul = &op->matmul;
    int64_t most = BAND_BYTES / (int64_t)sizeof(float) / (matmul->depth + 1);
    int64_t bands = divide_up(rows, most < LEAST_BAND_ROWS ? LEAST_BAND_ROWS : most);
    int64_t band_rows = divide_up(divide_up(rows, bands), TILE_ROWS) * TILE_ROWS;
    matmul_job_t job = {matmul, op->kind, rows,
                        divide_up(matmul->columns, op->kind == GATED ? PANEL / 2 : PANEL), band_rows};
    pool_run(pool, matmul_task, &job, divide_up(rows, band_rows) * job.panels);
}
