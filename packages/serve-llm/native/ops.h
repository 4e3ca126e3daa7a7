/* A forward pass is a list of ops over fixed buffers, recorded once and replayed for each batch.
 * `_kernels/cpu/ops.py` writes these structs: every field is eight bytes.
 *
 * Results must not depend on the batch, the thread count or the layout. So each output element is
 * one FMA chain in an order fixed by the model and the token's position. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#include "pool.h"

enum { F32, F16, BF16 };
enum { EMBED, ADD_POSITIONS, NORM, LAYER_NORM, LINEAR, GATED, GELU, EXACT_LINEAR, ADD_EXACT, ROTARY, ATTENTION };

enum {
    PANEL = 32,          /* a matrix is [columns / PANEL][depth][PANEL]; a KV block has PANEL tokens */
    TILE_ROWS = 6,       /* rows that share one pass over a panel */
    ATTENTION_ROWS = 24, /* (token, head) pairs that share one pass over the cache */
};

/* Partial sums are rounded to multiples of 1 / GRID. Doubles add those exactly, in any order, while
 * their magnitudes total under 2^53 / GRID. Past that they round; they never wrap. */
#define GRID 0x1p26f

typedef struct {
    const float *input; /* [rows][depth] */
    void *output;       /* [rows][columns]: float, or double in grid steps from EXACT_LINEAR */
    const char *panels; /* for GATED, each holds 16 gate columns and then the 16 up columns */
    const float *bias;  /* in the panels' order; may be NULL */
    int64_t type, depth, columns;
    int64_t block;      /* EXACT_LINEAR: the depth of one partial sum. EMBED: the first token's id */
} matmul_t;

typedef struct {
    const void *input;
    float *output;
    const float *weight; /* ADD_POSITIONS: [position][width] */
    const float *bias;   /* may be NULL */
    int64_t width;
    double epsilon;
} rowwise_t;

typedef struct {
    float *qkv;    /* [rows][heads + 2 * kv_heads][head_size] */
    float *output; /* [rows][heads][head_size] */
    char *keys;    /* [block][kv_heads][head_size][PANEL tokens] */
    char *values;  /* [block][kv_heads][head_size / PANEL][PANEL tokens][PANEL] */
    const float *rotations; /* [position][head_size]: cosines, then sines; may be NULL */
    float *scratch;         /* [thread][scratch_floats] */
    int64_t scratch_floats, type, heads, kv_heads, head_size;
    int64_t group, skipped; /* local head h reads KV head (h + skipped) / group */
    int64_t window;         /* how many positions a token sees, its own among them */
    const float *query_norm, *key_norm; /* [head_size]; may be NULL */
    double epsilon;
} attention_t;

typedef struct {
    int64_t kind;
    union {
        matmul_t matmul;
        rowwise_t rowwise;
        attention_t attention;
    };
} op_t;

/* One sequence's consecutive tokens in a batch. */
typedef struct {
    int32_t first_row, rows, first_position, first_block;
} chunk_t;

typedef struct {
    int64_t rows, chunk_count;
    const int32_t *tokens, *blocks;
    const chunk_t *chunks;
} batch_t;

typedef void (*runner_t)(pool_t *, const op_t *, const batch_t *);

void run_op_portable(pool_t *, const op_t *, const batch_t *);
void run_op_avx2(pool_t *, const op_t *, const batch_t *);
void run_op_avx512(pool_t *, const op_t *, const batch_t *);
