/* Ops that treat each token's row by itself. */
#pragma once
#include <stdbool.h>

#include "embedding.h"
#include "scalars.h"

/* Fewer rows than this aren't worth another thread's attention. */
enum { ROWS_PER_TASK = 16 };

typedef struct {
    const op_t *op;
    const batch_t *batch;
} job_t;

INLINE const chunk_t *chunk_of(const batch_t *batch, int64_t row) {
    const chunk_t *chunk = batch->chunks;
    while (row >= chunk->first_row + chunk->rows) chunk++;
    return chunk;
}

INLINE void add_position(const rowwise_t *op, const chunk_t *chunk, int64_t row) {
    const float *added = op->weight + (chunk->first_position + row - chunk->first_row) * op->width;
    for (int64_t i = 0; i < op->width; i++) op->output[row * op->width + i] += added[i];
}

/* `output` may be `input`. */
INLINE void normalise(const float *input, float *output, const float *weight, int64_t width, double epsilon) {
    float squares[STRANDS] = {0};
    int64_t whole = width / STRANDS * STRANDS;
    for (int64_t start = 0; start < whole; start += STRANDS)
        for (int i = 0; i < STRANDS; i++)
            squares[i] = __builtin_fmaf(input[start + i], input[start + i], squares[i]);
    for (int64_t i = whole; i < width; i++)
        squares[i - whole] = __builtin_fmaf(input[i], input[i], squares[i - whole]);
    float scale = 1.0f / __builtin_sqrtf(total_of(squares) / (float)width + (float)epsilon);
    for (int64_t i = 0; i < width; i++) output[i] = input[i] * scale * weight[i];
}

INLINE void centre(const float *input, float *output, int64_t width) {
    float totals[STRANDS] = {0};
    for (int64_t start = 0; start < width; start += STRANDS)
        for (int64_t i = 0; i < least(STRANDS, width - start); i++) totals[i] += input[start + i];
    float mean = total_of(totals) / (float)width;
    for (int64_t i = 0; i < width; i++) output[i] = input[i] - mean;
}

INLINE void add_bias(const rowwise_t *op, float *output) {
    if (op->bias)
        for (int64_t i = 0; i < op->width; i++) output[i] += op->bias[i];
}

INLINE void normalise_row(const rowwise_t *op, int64_t row, bool centres) {
    const float *input = (const float *)op->input + row * op->width;
    float *output = op->output + row * op->width;
    if (centres) centre(input, output, op->width);
    normalise(centres ? output : input, output, op->weight, op->width, op->epsilon);
    add_bias(op, output);
}

INLINE void add_exact_row(const rowwise_t *op, int64_t row) {
    const double *steps = (const double *)op->input + row * op->width;
    float *output = op->output + row * op->width;
    for (int64_t i = 0; i < op->width; i++) output[i] += (float)(steps[i] * (1.0 / GRID));
    add_bias(op, output);
}

TARGET static void rowwise_task(const void *argument, int64_t task, int thread) {
    (void)thread;
    const job_t *job = argument;
    int64_t end = least(job->batch->rows, (task + 1) * ROWS_PER_TASK);
    for (int64_t row = task * ROWS_PER_TASK; row < end; row++) {
        const op_t *op = job->op;
        if (op->kind == EMBED) embed_row(&op->matmul, row, job->batch->tokens[row]);
        else if (op->kind == ADD_POSITIONS) add_position(&op->rowwise, chunk_of(job->batch, row), row);
        else if (op->kind == ADD_EXACT) add_exact_row(&op->rowwise, row);
        else normalise_row(&op->rowwise, row, op->kind == LAYER_NORM);
    }
}
