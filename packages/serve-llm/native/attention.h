/* Rotary embedding, cache writes and causal attention over the paged cache.
 *
 * Every key and value is read back from the cache, this step's too, and in order of position. */
#pragma once
#include "rowwise.h"
#include "tile.h"

INLINE int64_t padded_head(const attention_t *op) { return divide_up(op->head_size, PANEL) * PANEL; }

INLINE char *keys_of(const attention_t *op, int64_t block, int64_t kv_head) {
    return op->keys + (block * op->kv_heads + kv_head) * op->head_size * PANEL * element_bytes(op->type);
}

INLINE char *values_of(const attention_t *op, int64_t block, int64_t kv_head) {
    return op->values + (block * op->kv_heads + kv_head) * padded_head(op) * PANEL * element_bytes(op->type);
}

INLINE const int32_t *blocks_of(const attention_t *op, const batch_t *batch, const chunk_t *chunk) {
    return batch->blocks + (op->has_window_blocks ? chunk->first_window_block : chunk->first_block);
}

INLINE void rotate(float *restrict head, const float *restrict rotation, int64_t half) {
    for (int64_t i = 0; i < half; i++) {
        float a = head[i], b = head[half + i], cosine = rotation[i], sine = rotation[half + i];
        head[i] = __builtin_fmaf(a, cosine, -(b * sine));
        head[half + i] = __builtin_fmaf(b, cosine, a * sine);
    }
}

/* `type` is a constant here, so the conversions vectorise. */
INLINE void write_cache(const attention_t *op, const float *key, const float *value, int64_t block,
                        int64_t kv_head, int64_t slot, const int type) {
    char *keys = keys_of(op, block, kv_head), *values = values_of(op, block, kv_head);
    for (int64_t start = 0, size = op->head_size; start < size; start += PANEL) {
        int64_t count = least(PANEL, size - start), bytes = element_bytes(type);
        _Alignas(64) char narrowed[PANEL * sizeof(float)];
        for (int64_t i = 0; i < count; i++) store_element(narrowed, i, type, key[start + i]);
        for (int64_t i = 0; i < count; i++)
            memcpy(keys + ((start + i) * PANEL + slot) * bytes, narrowed + i * bytes, (size_t)bytes);
        for (int64_t i = 0; i < count; i++)
            store_element(values, (start + slot) * PANEL + i, type, value[start + i]);
    }
}

TARGET static void rotary_task(const void *argument, int64_t task, int thread) {
    (void)thread;
    const job_t *job = argument;
    const attention_t *op = &job->op->attention;
    int64_t size = op->head_size, end = least(job->batch->rows, (task + 1) * ROWS_PER_TASK);
    for (int64_t row = task * ROWS_PER_TASK; row < end; row++) {
        const chunk_t *chunk = chunk_of(job->batch, row);
        int64_t position = chunk->first_position + row - chunk->first_row, slot = position % PANEL;
        int64_t block = blocks_of(op, job->batch, chunk)[position / PANEL];
        const float *rotations = chunk->is_long && op->long_rotations ? op->long_rotations : op->rotations;
        float *heads = op->qkv + row * (op->heads + 2 * op->kv_heads) * size;
        for (int64_t head = 0; head < op->heads + op->kv_heads; head++) {
            const float *norm = head < op->heads ? op->query_norm : op->key_norm;
            if (norm) normalise(heads + head * size, heads + head * size, norm, size, op->epsilon);
            if (rotations) rotate(heads + head * size, rotations + position * op->rotated, op->rotated / 2);
        }
        for (int64_t head = 0; head < op->kv_heads; head++) {
            const float *key = heads + (op->heads + head) * size, *value = key + op->kv_heads * size;
            if (op->type == F32) write_cache(op, key, value, block, head, slot, F32);
            else if (op->type == F16) write_cache(op, key, value, block, head, slot, F16);
            else write_cache(op, key, value, block, head, slot, BF16);
        }
    }
}

/* Turns scores into unnormalised weights, and returns their total. The first `hidden` get none. */
INLINE float exponentiate(float *scores, int64_t hidden, int64_t length) {
    int64_t padded = divide_up(length, STRANDS) * STRANDS;
    for (int64_t i = 0; i < hidden; i++) scores[i] = -__builtin_inff();
    for (int64_t i = length; i < padded; i++) scores[i] = -__builtin_inff();
    float peaks[STRANDS], totals[STRANDS] = {0};
    memcpy(peaks, scores, sizeof peaks);
    for (int64_t start = STRANDS; start < padded; start += STRANDS)
        for (int i = 0; i < STRANDS; i++)
            peaks[i] = scores[start + i] > peaks[i] ? scores[start + i] : peaks[i];
    for (int width = STRANDS / 2; width; width /= 2)
        for (int i = 0; i < width; i++) peaks[i] = peaks[i + width] > peaks[i] ? peaks[i + width] : peaks[i];
    float peak = peaks[0];
    for (int64_t start = 0; start < padded; start += STRANDS)
        for (int i = 0; i < STRANDS; i++) {
            scores[start + i] = exponential(scores[start + i] - peak);
            totals[i] += scores[start + i];
        }
    return total_of(totals);
}

/* Some (token, head) pairs of one sequence that read one KV head, in order of position.
 * Positions count from the start of `blocks`, the first block that any of the pairs sees. */
typedef struct {
    const attention_t *op;
    const int32_t *blocks;
    int64_t kv_head, count, score_stride;
    int64_t lengths[ATTENTION_ROWS]; /* the positions that each sees */
    float *queries, *scores, *mixed;
} pairs_t;

INLINE void score(const pairs_t *pairs) {
    const attention_t *op = pairs->op;
    int64_t blocks = divide_up(pairs->lengths[pairs->count - 1], PANEL);
    int64_t line = PANEL * element_bytes(op->type);
    for (int64_t block = 0; block < blocks; block++) {
        tile_t tile = {.stride = op->head_size, .depth = op->head_size, .sums_stride = pairs->score_stride,
                       .panel = keys_of(op, pairs->blocks[block], pairs->kv_head), .ahead_step = line,
                       .ahead = block + 1 < blocks ? keys_of(op, pairs->blocks[block + 1], pairs->kv_head)
                                                   : values_of(op, pairs->blocks[0], pairs->kv_head)};
        for (int64_t row = 0; row < pairs->count; row += TILE_ROWS, tile.ahead_step = 0) {
            tile.rows = pairs->queries + row * op->head_size;
            tile.sums = pairs->scores + row * pairs->score_stride + block * PANEL;
            multiply(&tile, least(TILE_ROWS, pairs->count - row), op->type);
        }
    }
}

/* Adds the values at positions `from` to `to`, by their weights, for `count` pairs from `first`. */
INLINE void mix(const pairs_t *pairs, int64_t first, int64_t count, int64_t from, int64_t to) {
    const attention_t *op = pairs->op;
    int64_t line = PANEL * element_bytes(op->type), width = padded_head(op);
    for (int64_t position = from, depth; position < to; position += depth) {
        depth = least(to - position, PANEL - position % PANEL);
        const char *values = values_of(op, pairs->blocks[position / PANEL], pairs->kv_head);
        const char *next = values_of(op, pairs->blocks[least(position + depth, to - 1) / PANEL], pairs->kv_head);
        for (int64_t column = 0; column < width; column += PANEL) {
            tile_t tile = {.stride = pairs->score_stride, .depth = depth, .sums_stride = width,
                           .panel = values + (column + position % PANEL) * line, .continues = true,
                           .ahead = next + column * line, .ahead_step = line};
            for (int64_t row = first; row < first + count; row += TILE_ROWS, tile.ahead_step = 0) {
                tile.rows = pairs->scores + row * pairs->score_stride + position;
                tile.sums = pairs->mixed + row * width + column;
                multiply(&tile, least(TILE_ROWS, first + count - row), op->type);
            }
        }
    }
}

/* No pair reads past its own position, even with a zero weight: what lies there may be anything. */
INLINE void mix_causally(const pairs_t *pairs) {
    const int64_t *lengths = pairs->lengths;
    memset(pairs->mixed, 0, (size_t)(pairs->count * padded_head(pairs->op)) * sizeof(float));
    for (int64_t first = 0, done = 0; first < pairs->count; done = lengths[first++])
        mix(pairs, first, pairs->count - first, done, lengths[first]);
}

INLINE int64_t tasks_per_kv_head(const attention_t *op, const chunk_t *chunk) {
    return divide_up(chunk->rows * least(op->group, op->heads), ATTENTION_ROWS);
}

TARGET static void attention_task(const void *argument, int64_t task, int thread) {
    const job_t *job = argument;
    const attention_t *op = &job->op->attention;
    const chunk_t *chunk = job->batch->chunks;
    for (; task >= op->kv_heads * tasks_per_kv_head(op, chunk); chunk++)
        task -= op->kv_heads * tasks_per_kv_head(op, chunk);
    int64_t kv_head = task / tasks_per_kv_head(op, chunk), size = op->head_size;
    int64_t first_head = kv_head ? kv_head * op->group - op->skipped : 0;
    int64_t heads = least(op->heads, (kv_head + 1) * op->group - op->skipped) - first_head;
    int64_t first_pair = task % tasks_per_kv_head(op, chunk) * ATTENTION_ROWS;
    int64_t unseen = chunk->first_position + first_pair / heads + 1 - op->window;
    int64_t unseen_blocks = unseen > 0 ? unseen / PANEL : 0;

    pairs_t pairs = {op, blocks_of(op, job->batch, chunk) + unseen_blocks, kv_head,
                     .count = least(ATTENTION_ROWS, chunk->rows * heads - first_pair),
                     .queries = op->scratch + thread * op->scratch_floats};
    if (pairs.count <= 0) return;
    pairs.mixed = pairs.queries + ATTENTION_ROWS * padded_head(op);
    pairs.scores = pairs.mixed + ATTENTION_ROWS * padded_head(op);
    /* An odd number of cache lines, so that the rows fall in different cache sets. */
    pairs.score_stride = divide_up(chunk->first_position + chunk->rows, PANEL) * PANEL + 16;

    float scale = (float)op->scale, *outputs[ATTENTION_ROWS], totals[ATTENTION_ROWS];
    for (int64_t pair = 0; pair < pairs.count; pair++) {
        int64_t token = (first_pair + pair) / heads, head = first_head + (first_pair + pair) % heads;
        int64_t row = chunk->first_row + token;
        const float *query = op->qkv + (row * (op->heads + 2 * op->kv_heads) + head) * size;
        for (int64_t i = 0; i < size; i++) pairs.queries[pair * size + i] = query[i] * scale;
        pairs.lengths[pair] = chunk->first_position + token + 1 - unseen_blocks * PANEL;
        outputs[pair] = op->output + (row * op->heads + head) * size;
    }
    score(&pairs);
    for (int64_t pair = 0; pair < pairs.count; pair++) {
        float *scores = pairs.scores + pair * pairs.score_stride;
        if (op->cap) cap_softly(scores, pairs.lengths[pair], (float)op->cap);
        totals[pair] = exponentiate(scores, pairs.lengths[pair] - op->window, pairs.lengths[pair]);
    }
    mix_causally(&pairs);
    for (int64_t pair = 0; pair < pairs.count; pair++)
        for (int64_t i = 0; i < size; i++)
            outputs[pair][i] = pairs.mixed[pair * padded_head(op) + i] / totals[pair];
}

TARGET static void run_attention(pool_t *pool, const job_t *job) {
    const attention_t *op = &job->op->attention;
    int64_t tasks = 0;
    for (int64_t index = 0; index < job->batch->chunk_count; index++)
        tasks += op->kv_heads * tasks_per_kv_head(op, &job->batch->chunks[index]);
    pool_run(pool, attention_task, job, tasks);
}
