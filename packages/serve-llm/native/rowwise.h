/* Ops that treat each token's row by itself. */
#pragma once
#include "scalars.h"

/* Fewer rows than this aren't worth another thread's attention. */
enum { ROWS_PER_TASK = 16 };

typedef struct {
    const op_t *op;
    const batch_t *batch;
} job_t;

/* A token of another rank's gives zeros, so that summing over the ranks gives its row. */
INLINE void embed_row(const matmul_t *op, int64_t row, int64_t token) {
    float *output = (float *)op->output + row * op->depth;
    int64_t column = token - op->block;
    if (column < 0 || column >= op->columns) {
        memset(output, 0, (size_t)op->depth * sizeof(float));
        return;
    }
    int64_t start = column / PANEL * op->depth * PANEL + column % PANEL;
    /* Adding zero turns -0 into 0, as that sum would. */
    for (int64_t i = 0; i < op->depth; i++)
        output[i] = load_element(op->panels, start + i * PANEL, op->type) + 0.0f;
}

INLINE void normalise_row(const rowwise_t *op, int64_t row) {
    const float *input = (const float *)op->input + row * op->width;
    float *output = op->output + row * op->width, squares[STRANDS] = {0};
    int64_t whole = op->width / STRANDS * STRANDS;
    for (int64_t start = 0; start < whole; start += STRANDS)
        for (int i = 0; i < STRANDS; i++)
            squares[i] = __builtin_fmaf(input[start + i], input[start + i], squares[i]);
    for (int64_t i = whole; i < op->width; i++)
        squares[i - whole] = __builtin_fmaf(input[i], input[i], squares[i - whole]);
    float scale = 1.0f / __builtin_sqrtf(total_of(squares) / (float)op->width + (float)op->epsilon);
    for (int64_t i = 0; i < op->width; i++) output[i] = input[i] * scale * op->weight[i];
}

INLINE void add_exact_row(const rowwise_t *op, int64_t row) {
    const double *steps = (const double *)op->input + row * op->width;
    float *output = op->output + row * op->width;
    for (int64_t i = 0; i < op->width; i++) output[i] += (float)(steps[i] * (1.0 / GRID));
    if (op->weight)
        for (int64_t i = 0; i < op->width; i++) output[i] += op->weight[i];
}

TARGET static void rowwise_task(const void *argument, int64_t task, int thread) {
    (void)thread;
    const job_t *job = argument;
    int64_t end = least(job->batch->rows, (task + 1) * ROWS_PER_TASK);
    for (int64_t row = task * ROWS_PER_TASK; row < end; row++) {
        if (job->op->kind == EMBED) embed_row(&job->op->matmul, row, job->batch->tokens[row]);
        else if (job->op->kind == NORM) normalise_row(&job->op->rowwise, row);
        else add_exact_row(&job->op->rowwise, row);
    }
}
