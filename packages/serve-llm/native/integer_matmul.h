/* Linear layers of integers. The inputs are rounded to int8 first, with a scale for each row and group.
 *
 * A block that ends inside a group rounds only its own inputs there, and takes the others as zero. So a
 * head of any size gives the same sums on whichever rank holds it. */
#pragma once
#include "finish.h"
#include "integer_tile.h"

/* The sums of a band stay in the first-level cache. */
enum { MOST_BAND_ROWS = 64, ROUNDED_ROWS = 8 };

typedef struct {
    const matmul_t *op;
    int64_t kind, rows, panels, band_rows, block;
    int64_t pieces; /* the groups of all blocks; the activations are [band][piece][the band's rows] */
} integer_job_t;

INLINE int64_t groups_of_block(const integer_job_t *job, int64_t start) {
    int64_t first = job->op->first + start, end = job->op->first + least(start + job->block, job->op->depth);
    return divide_up(end, GROUP) - first / GROUP;
}

INLINE void round_group(const integer_job_t *job, const float *restrict x, activations_t *restrict rounded) {
    /* Compared as integers, so that a NaN wins and reaches the output. */
    int32_t largest = 0, sums[2] = {0};
#pragma GCC unroll 1
    for (int i = 0; i < GROUP; i++) {
        int32_t magnitude = (int32_t)(to_bits(x[i]) & 0x7fffffff);
        largest = magnitude > largest ? magnitude : largest;
    }
    float peak = from_bits((uint32_t)largest), inverse = peak > 0x1p-100f ? 127.0f / peak : 0.0f;
    int32_t codes[GROUP];
    /* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
#pragma GCC unroll 1
    for (int i = 0; i < GROUP; i++) codes[i] = (int32_t)(to_bits(__builtin_fmaf(x[i], inverse, 0x1.8p23f)) << 24) >> 24;
#pragma GCC unroll 1
    for (int i = 0; i < GROUP; i++) rounded->codes[i] = (int8_t)codes[i];
#pragma GCC unroll 1
    for (int i = 0; i < GROUP / 2; i++) sums[0] += codes[i], sums[1] += codes[GROUP / 2 + i];
    rounded->scale = peak / 127.0f;
    rounded->sum = (float)(sums[0] + sums[1]);
    for (int which = 0; which <= (job->kind == GATED); which++) {
        const integers_t *matrix = &job->op->integers[which];
        rounded->starts[which][0] = -unpacked_zero(matrix) * (sums[0] + (matrix->coding == INT6 ? 0 : sums[1]));
        rounded->starts[which][1] = -unpacked_zero(matrix) * sums[1];
    }
}

/* A row's pieces are `stride` apart. */
TARGET static void round_row(const integer_job_t *job, const float *input, activations_t *rounded, int64_t stride) {
    const matmul_t *op = job->op;
    for (int64_t start = 0; start < op->depth; start += job->block)
        for (int64_t from = start, end = least(start + job->block, op->depth); from < end; rounded += stride) {
            int64_t skipped = (op->first + from) % GROUP, count = least(GROUP - skipped, end - from);
            const float *group = input + from;
            float padded[GROUP];
            if (count < GROUP) {
                memset(padded, 0, sizeof padded);
                memcpy(padded + skipped, group, (size_t)count * sizeof(float));
                group = padded;
            }
            round_group(job, group, rounded);
            from += count;
        }
}

TARGET static void round_task(const void *argument, int64_t task, int thread) {
    (void)thread;
    const integer_job_t *job = argument;
    const matmul_t *op = job->op;
    for (int64_t row = task * ROUNDED_ROWS; row < least(job->rows, (task + 1) * ROUNDED_ROWS); row++) {
        int64_t first = row / job->band_rows * job->band_rows, band = least(job->band_rows, job->rows - first);
        round_row(job, op->input + row * op->depth, op->activations + first * job->pieces + row - first, band);
    }
}

/* The sums of a band over the block at `start`. Returns the activations of the next block. */
INLINE const activations_t *multiply_block(const integer_job_t *job, const cursor_t *at, int64_t start,
                                           const activations_t *x, int64_t band, float *sums) {
    int64_t groups = groups_of_block(job, start);
    /* Not memset, which becomes a string instruction that is slow to start. */
    for (int64_t row = 0; row < band; row++)
        for (int column = 0; column < PANEL; column += LANES) vector_store(sums + row * PANEL + column, vector_repeat(0));
    kernel_for(at->matrix)(at, groups, x, band, sums);
    return x + groups * band;
}

/* One panel against the `band` rows from `first`, which are rounded already. */
TARGET static void multiply_integer_band(const integer_job_t *job, int64_t panel, int64_t first, int64_t band,
                                         const route_t *routes) {
    const matmul_t *op = job->op;
    const activations_t *x = op->activations + first * job->pieces;
    _Alignas(64) float sums[2][MOST_BAND_ROWS * PANEL];
    cursor_t at = start_of_panel(op, 0, panel);

    if (job->kind == EXACT_LINEAR) {
        _Alignas(64) double totals[MOST_BAND_ROWS * PANEL];
        for (int64_t i = 0; i < band * PANEL; i++) totals[i] = 0;
        for (int64_t start = 0, group = op->first / GROUP; start < op->depth; start += job->block) {
            for (; group < (op->first + start) / GROUP; group++) advance(&at);
            x = multiply_block(job, &at, start, x, band, sums[0]);
            add_block(totals, sums[0], routes, first, band);
        }
        return finish_exact(op, panel, routes, first, band, totals);
    }
    multiply_block(job, &at, 0, x, band, sums[0]);
    if (job->kind != GATED) {
        for (int64_t row = 0; row < band; row++) finish(op, job->kind, panel, first + row, sums[0] + row * PANEL);
        return;
    }
    at = start_of_panel(op, 1, panel);
    multiply_block(job, &at, 0, x, band, sums[1]);
    /* `finish` takes half a panel of gates and half a panel of ups, as a matrix of floats has them. */
    enum { HALF = PANEL / 2 };
    for (int64_t row = 0; row < band; row++)
        for (int half = 0; half < 2 && panel * PANEL + half * HALF < op->columns; half++) {
            _Alignas(64) float pair[2][HALF];
            for (int which = 0; which < 2; which++)
                memcpy(pair[which], sums[which] + row * PANEL + half * HALF, sizeof pair[which]);
            finish(op, GATED, 2 * panel + half, first + row, (float *)pair);
        }
}

TARGET static void integer_task(const void *argument, int64_t task, int thread) {
    (void)thread;
    const integer_job_t *job = argument;
    int64_t first = task / job->panels * job->band_rows;
    multiply_integer_band(job, task % job->panels, first, least(job->band_rows, job->rows - first), NULL);
}

/* With no rows yet. */
INLINE integer_job_t integer_job(const op_t *op) {
    const matmul_t *matmul = &op->matmul;
    integer_job_t job = {matmul, op->kind, .panels = divide_up(matmul->columns, PANEL),
                         .block = op->kind == EXACT_LINEAR ? matmul->block : matmul->depth};
    for (int64_t start = 0; start < matmul->depth; start += job.block) job.pieces += groups_of_block(&job, start);
    return job;
}

TARGET static void run_integer_matmul(pool_t *pool, const op_t *op, int64_t rows) {
    integer_job_t job = integer_job(op);
    job.rows = rows, job.band_rows = divide_up(rows, divide_up(rows, MOST_BAND_ROWS));
    pool_run(pool, round_task, &job, divide_up(rows, ROUNDED_ROWS));
    pool_run(pool, integer_task, &job, divide_up(rows, job.band_rows) * job.panels);
}
