/* Linear layers of floats. A task is one panel against a band of rows that fits the second-level cache. */
#pragma once
#include "finish.h"
#include "prefetch.h"
#include "tile.h"

enum { BAND_BYTES = 256 * 1024, LEAST_BAND_ROWS = 8 * TILE_ROWS };

typedef struct {
    const matmul_t *op;
    int64_t kind, rows, panels, band_rows;
} matmul_job_t;

INLINE void multiply_part(const matmul_t *op, tile_t tile, int64_t rows, int64_t from, int64_t to) {
    tile.depth = to - from;
    tile.rows += from;
    tile.panel += from * PANEL * element_bytes(op->type);
    tile.ahead += from * tile.ahead_step;
    multiply(&tile, rows, op->type);
}

/* The sums over the inputs `from` to `to`. In F8 each span is a chain of its own, which is then scaled. */
INLINE void multiply_inputs(const matmul_t *op, tile_t tile, int64_t panel, int64_t rows, int64_t from, int64_t to) {
    if (op->type != F8) return multiply_part(op, tile, rows, from, to);
    _Alignas(64) float unscaled[TILE_ROWS * PANEL];
    float *restrict sums = tile.sums;
    for (int64_t i = 0; i < rows * PANEL; i++) sums[i] = 0;
    tile.sums = unscaled;
    for (int64_t end; from < to; from = end) {
        end = least(to, from + op->span - (op->first + from) % op->span);
        multiply_part(op, tile, rows, from, end);
        const float *scales = scales_at(op, panel, op->first + from);
        for (int64_t row = 0; row < rows * PANEL; row += PANEL)
            for (int i = 0; i < PANEL; i++) sums[row + i] = __builtin_fmaf(unscaled[row + i], scales[i], sums[row + i]);
    }
}

INLINE void multiply_exactly(const matmul_t *op, tile_t tile, int64_t panel, const route_t *routes, int64_t row, int64_t rows) {
    double totals[TILE_ROWS * PANEL];
    for (int64_t i = 0; i < rows * PANEL; i++) totals[i] = 0;
    for (int64_t start = 0; start < op->depth; start += op->block) {
        multiply_inputs(op, tile, panel, rows, start, least(start + op->block, op->depth));
        add_block(totals, tile.sums, routes, row, rows);
    }
    finish_exact(op, panel, routes, row, rows, totals);
}

/* One panel against the `band` rows from `first`. */
TARGET static void multiply_float_band(const matmul_t *op, int64_t kind, int64_t panel, int64_t first, int64_t band,
                                       const route_t *routes) {
    int64_t tiles = divide_up(band, TILE_ROWS);
    int64_t line = PANEL * element_bytes(op->type);
    const char *weights = op->panels + panel * op->depth * line;

    _Alignas(64) float sums[TILE_ROWS * PANEL];
    /* One tile streams the weights. Several take turns to fetch the next panel. */
    tile_t tile = {.stride = op->depth, .panel = weights, .sums = sums,
                   .sums_stride = PANEL, .ahead_step = divide_up(line / 2, tiles) * 2,
                   .ahead = weights + (band == 1 ? lone_row_bytes : band <= TILE_ROWS / 2 ? FAR_BYTES : op->depth * line)};
    if (direct_float_bytes && tiles == 1) tile.is_direct = true, tile.ahead = weights + direct_float_bytes;
    for (int64_t index = 0, row = first; index < tiles; index++) {
        int64_t rows = band / tiles + (index < band % tiles);
        tile.rows = op->input + row * op->depth;
        if (kind == EXACT_LINEAR) {
            multiply_exactly(op, tile, panel, routes, row, rows);
        } else {
            multiply_inputs(op, tile, panel, rows, 0, op->depth);
            for (int64_t r = 0; r < rows; r++) finish(op, kind, panel, row + r, sums + r * PANEL);
        }
        row += rows, tile.ahead += op->depth * tile.ahead_step;
    }
}

TARGET static void matmul_task(const void *argument, int64_t task, int thread) {
    (void)thread;
    const matmul_job_t *job = argument;
    int64_t first = task / job->panels * job->band_rows;
    multiply_float_band(job->op, job->kind, task % job->panels, first, least(job->band_rows, job->rows - first), NULL);
}

/* In a gated matrix of floats, a panel has half as many outputs. */
INLINE int64_t panels_of(const op_t *op) {
    return divide_up(op->matmul.columns, op->kind == GATED && op->matmul.type != INTEGER ? PANEL / 2 : PANEL);
}

TARGET static void run_matmul(pool_t *pool, const op_t *op, int64_t rows) {
    const matmul_t *matmul = &op->matmul;
    int64_t most = BAND_BYTES / (int64_t)sizeof(float) / (matmul->depth + 1);
    int64_t bands = divide_up(rows, most < LEAST_BAND_ROWS ? LEAST_BAND_ROWS : most);
    int64_t band_rows = divide_up(divide_up(rows, bands), TILE_ROWS) * TILE_ROWS;
    matmul_job_t job = {matmul, op->kind, rows, panels_of(op), band_rows};
    pool_run(pool, matmul_task, &job, divide_up(rows, band_rows) * job.panels);
}
