/* LoRA. Neighbouring rows of one adapter share a pass over it, and a row with none is not touched. */
#pragma once
#include "bands.h"
#include "matmul.h"

enum { STRIP_COLUMNS = 16 * PANEL };

typedef struct {
    const adapters_t *op;
    int64_t tasks_per_band;
} adapters_job_t;

TARGET static void shrink_task(const void *argument, int64_t task, int thread) {
    (void)thread;
    const adapters_job_t *job = argument;
    const adapters_t *op = job->op;
    const band_t band = op->bands[task / job->tasks_per_band];
    const adapter_t *adapter = op->slots + band.matrix;
    const int64_t panel = task % job->tasks_per_band;
    if (panel * PANEL >= adapter->ranks) return;
    matmul_t first = {op->input, op->shrunk, adapter->panels, .type = op->type, .depth = op->depth,
                      .columns = adapter->ranks, .stride = op->shrunk_stride, .block = op->block};
    if (op->block) first.output = (double *)op->output + op->columns, first.stride = op->stride;
    multiply_float_band(&first, op->block ? EXACT_LINEAR : LINEAR, panel, band.first, band.rows, NULL);
}

INLINE void add_expanded(const adapters_t *op, int64_t at, const float *restrict sums, int64_t count, float scale) {
    if (op->block)
        for (int64_t i = 0; i < count; i++) ((double *)op->output)[at + i] += (double)__builtin_rintf(sums[i] * (scale * GRID));
    else
        for (int64_t i = 0; i < count; i++) ((float *)op->output)[at + i] += sums[i] * scale;
}

/* Some panels of one part, for at most a tile of rows. */
INLINE void expand(const adapters_t *op, const expansion_t *part, int64_t row, int64_t rows, int64_t first, int64_t end) {
    _Alignas(64) float sums[TILE_ROWS * PANEL], summed[TILE_ROWS * MOST_RANK];
    const int64_t line = PANEL * element_bytes(op->type);
    tile_t tile = {op->shrunk + row * op->shrunk_stride + part->first_rank, op->shrunk_stride, .depth = part->rank,
                   .sums = sums, .sums_stride = PANEL, .ahead_step = line};
    if (op->block) {
        const double *steps = (const double *)op->output + row * op->stride + op->columns;
        for (int64_t r = 0; r < rows; r++)
            for (int64_t i = 0; i < part->rank; i++) summed[r * part->rank + i] = (float)(steps[r * op->stride + i] * (1.0 / GRID));
        tile.rows = summed, tile.stride = part->rank;
    }
    for (int64_t panel = first; panel < end; panel++) {
        tile.panel = part->panels + panel * part->rank * line, tile.ahead = tile.panel + FAR_BYTES / 2;
        multiply(&tile, rows, op->type);
        for (int64_t r = 0; r < rows; r++)
            add_expanded(op, (row + r) * op->stride + part->first_output + panel * PANEL, sums + r * PANEL,
                         least(PANEL, part->outputs - panel * PANEL), (float)part->scale);
    }
}

TARGET static void expand_task(const void *argument, int64_t task, int thread) {
    (void)thread;
    const adapters_job_t *job = argument;
    const int64_t strips = job->tasks_per_band, strip = task % strips;
    const band_t band = job->op->bands[task / strips];
    const expansion_t *parts = job->op->slots[band.matrix].parts;
    for (const expansion_t *part = parts; part < parts + MOST_PARTS && part->rank; part++) {
        const int64_t panels = divide_up(part->outputs, PANEL), end = band.first + band.rows;
        for (int64_t row = band.first; row < end; row += TILE_ROWS)
            expand(job->op, part, row, least(TILE_ROWS, end - row), strip * panels / strips, (strip + 1) * panels / strips);
    }
}

TARGET static void run_adapters(pool_t *pool, const op_t *whole, const batch_t *batch) {
    const adapters_t *op = &whole->adapters;
    band_t *end = op->bands;
    int64_t most_ranks = 0;
    for (const chunk_t *chunk = batch->chunks, *last = chunk + batch->chunk_count - 1; chunk <= last; chunk++) {
        const int64_t slot = chunk->adapter, first = chunk->first_row;
        while (chunk < last && chunk[1].adapter == slot) chunk++;
        if (slot < 0 || !op->slots[slot].ranks) continue;
        end = add_bands(end, slot, first, chunk->first_row + chunk->rows - first);
        most_ranks = op->slots[slot].ranks > most_ranks ? op->slots[slot].ranks : most_ranks;
    }
    adapters_job_t job = {op, whole->kind == SHRINK ? divide_up(most_ranks, PANEL) : divide_up(op->columns, STRIP_COLUMNS)};
    /* Or what is left there would be summed over the ranks again at every layer, until it overflowed. */
    for (int64_t row = 0; whole->kind == SHRINK && op->block && row < batch->rows; row++)
        memset((double *)op->output + row * op->stride + op->columns, 0, (size_t)(op->stride - op->columns) * sizeof(double));
    pool_run(pool, whole->kind == SHRINK ? shrink_task : expand_task, &job, (end - op->bands) * job.tasks_per_band);
}
