/* Ops that treat each token's row by itself. */
#pragma once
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

INLINE float sum_of_squares(const float *input, int64_t width) {
    float squares[STRANDS] = {0};
    int64_t whole = width / STRANDS * STRANDS;
    for (int64_t start = 0; start < whole; start += STRANDS)
        for (int i = 0; i < STRANDS; i++)
            squares[i] = __builtin_fmaf(input[start + i], input[start + i], squares[i]);
    for (int64_t i = whole; i < width; i++)
        squares[i - whole] = __builtin_fmaf(input[i], input[i], squares[i - whole]);
    return total_of(squares);
}

INLINE float inverse_rms(float squares, int64_t width, double epsilon) {
    return 1.0f / __builtin_sqrtf(squares / (float)width + (float)epsilon);
}

/* `output` may be `input`. */
INLINE void normalise(const float *input, float *output, const float *weight, int64_t width, double epsilon) {
    float scale = inverse_rms(sum_of_squares(input, width), width, epsilon);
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

INLINE void add_exact_row(const rowwise_t *op, int64_t row, int thread) {
    const double *steps = (const double *)op->input + row * op->stride;
    float *output = op->output + row * op->width, *branch = op->scratch + thread * op->width;
    for (int64_t i = 0; i < op->width; i++) branch[i] = (float)(steps[i] * (1.0 / GRID));
    add_bias(op, branch);
    if (op->weight) normalise(branch, branch, op->weight, op->width, op->epsilon);
    for (int64_t i = 0; i < op->width; i++) output[i] = __builtin_fmaf(branch[i], (float)op->multiplier, output[i]);
}

INLINE void cap_softly(float *values, int64_t count, float cap) {
    for (int64_t i = 0; i < count; i++) values[i] = soft_cap(values[i], cap);
}

INLINE void scale_row(const rowwise_t *op, int64_t row) {
    float *values = op->output + row * op->width;
    for (int64_t i = 0; i < op->width; i++) values[i] *= (float)op->multiplier;
    if (op->cap) cap_softly(values, op->width, (float)op->cap);
}

INLINE void activate_row(const activate_t *op, int64_t row) {
    const float *input = op->input + row * op->width * (1 + op->is_gated);
    float *output = op->output + row * op->width;
    apply_activation(input, output, op->width, op->activation);
    if (op->is_gated)
        for (int64_t i = 0; i < op->width; i++) output[i] *= input[op->width + i];
}

INLINE float *heads_of_row(const across_heads_t *op, int64_t row) {
    return op->qkv + row * (op->heads + 2 * op->kv_heads) * op->head_size;
}

INLINE void square_heads(const across_heads_t *op, int64_t row) {
    int64_t size = op->head_size, width = op->total + op->total / op->group;
    const float *queries = heads_of_row(op, row), *keys = queries + op->heads * size;
    float *squares = op->squares + row * width;
    memset(squares, 0, (size_t)width * sizeof(float));
    for (int64_t head = 0; head < op->heads; head++) squares[op->first + head] = sum_of_squares(queries + head * size, size);
    /* Of the ranks that hold one KV head, the first counts it. */
    for (int64_t head = op->first % op->group != 0; head < op->kv_heads; head++)
        squares[op->total + op->first / op->group + head] = sum_of_squares(keys + head * size, size);
}

INLINE void norm_across_heads(const across_heads_t *op, int64_t row) {
    const float *squares = op->squares + row * (op->total + op->total / op->group);
    float *values = heads_of_row(op, row);
    for (int is_key = 0; is_key < 2; is_key++) {
        int64_t all = is_key ? op->total / op->group : op->total, own = (is_key ? op->kv_heads : op->heads) * op->head_size;
        const float *weight = is_key ? op->key_norm : op->query_norm;
        float total = 0;
        for (int64_t head = 0; head < all; head++) total += squares[head];
        float scale = inverse_rms(total, all * op->head_size, op->epsilon);
        for (int64_t i = 0; i < own; i++) values[i] = values[i] * scale * weight[i];
        squares += all, values += own;
    }
}

TARGET static void rowwise_task(const void *argument, int64_t task, int thread) {
    const job_t *job = argument;
    const op_t *op = job->op;
    int64_t end = least(job->batch->rows, (task + 1) * ROWS_PER_TASK);
    for (int64_t row = task * ROWS_PER_TASK; row < end; row++)
        switch (op->kind) {
        case EMBED: embed_row(&op->matmul, row, job->batch->tokens[row]); break;
        case ADD_POSITIONS: add_position(&op->rowwise, chunk_of(job->batch, row), row); break;
        case ADD_EXACT: add_exact_row(&op->rowwise, row, thread); break;
        case SCALE: scale_row(&op->rowwise, row); break;
        case ACTIVATE: activate_row(&op->activate, row); break;
        case SQUARE_HEADS: square_heads(&op->across_heads, row); break;
        case NORM_ACROSS_HEADS: norm_across_heads(&op->across_heads, row); break;
        default: normalise_row(&op->rowwise, row, op->kind == LAYER_NORM);
        }
}
