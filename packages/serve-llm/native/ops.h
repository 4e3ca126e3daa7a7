/* A forward pass is a list of ops over fixed buffers, recorded once and replayed for each batch.
 * `_kernels/cpu/ops.py` writes these structs: every field is eight bytes.
 *
 * Results must not depend on the batch, the thread count or the layout. So each output element is
 * one FMA chain in an order fixed by the model and the token's position. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#include "pool.h"

/* F8 is E4M3, read as a 256th of its value. An INTEGER matrix is described by `integers_t`. */
enum { F32, F16, BF16, F8, INTEGER };
enum { INT4, INT5, INT6, INT8, NONLINEAR4 };
enum {
    EMBED, ADD_POSITIONS, NORM, LAYER_NORM, LINEAR, GATED, ACTIVATED, EXACT_LINEAR, ADD_EXACT, ROTARY, ATTENTION,
    SCALE, ACTIVATE, SQUARE_HEADS, NORM_ACROSS_HEADS, EXPERTS, SHRINK, EXPAND, ALLREDUCE,
};
enum { SILU, GELU };
enum { SOFTMAX, SOFTMAX_OF_CHOSEN, SIGMOID };

enum {
    PANEL = 32,          /* a matrix is [columns / PANEL][depth][PANEL]; a KV block has PANEL tokens */
    TILE_ROWS = 6,       /* rows that share one pass over a panel */
    GROUP = 32,          /* inputs that share one integer dot product */
    ATTENTION_ROWS = 24, /* (token, head) pairs that share one pass over the cache */
    MOST_RANK = 512,     /* of an adapter */
    MOST_PARTS = 3,      /* linear layers in one stack */
};

/* Partial sums are rounded to multiples of 1 / GRID. Doubles add those exactly, in any order, while
 * their magnitudes total under 2^53 / GRID. Past that they round; they never wrap. */
#define GRID 0x1p26f

/* A weight is scale * subscale * (code - zero) - min * submin. A subscale or submin that the matrix
 * lacks is 1. Without mins the scales stand in for them, and with no submins either that term is 0.
 *
 * A panel has all of this in the order of its use, since memory is read fastest in one stream. Each span
 * has its scales and mins, and then its groups. Each group has its codes, subscales and submins. Each of
 * those has an item for every column.
 *
 * The codes are as many lines of [PANEL][4] bytes as a code has bits. Input i is in byte i % 4, and its
 * step is i / 4. With 8 bits each step has a line. With fewer, line s holds step s in its low nibbles
 * and step s + 4 in its high ones, and further lines hold the higher bits, by step from bit 0. */
typedef struct {
    const char *panels;
    int64_t stride; /* in bytes, from one panel to the next */
    int64_t coding, zero, scale_type;
    int64_t span;      /* inputs that share a scale: a multiple of GROUP */
    int64_t subscales; /* in a group: two for INT6, and otherwise at most one. They and submins are int8 */
    int64_t has_mins, has_submins;
} integers_t;

/* One row's inputs for one group, rounded to int8. */
typedef struct {
    int8_t codes[GROUP];
    float scale, sum;     /* `sum` is of the codes */
    int32_t starts[2][2]; /* by matrix and half of the group: what takes its `zero` out of a dot product */
} activations_t;

typedef struct {
    const float *input; /* [rows][depth] */
    void *output;       /* [rows][stride]: float, or double in grid steps from EXACT_LINEAR */
    const char *panels; /* for GATED, each holds 16 gate columns and then the 16 up columns */
    const float *bias;  /* in the panels' order; may be NULL */
    int64_t type, depth, columns, stride;
    int64_t activation; /* GATED and ACTIVATED */
    int64_t block; /* EXACT_LINEAR: the depth of one partial sum. EMBED: the first token's id */
    /* Where this rank's inputs start in the whole matrix. Groups and spans count from that one's start,
     * and the rank holds those that its inputs touch. */
    int64_t first;
    const float *scales; /* F8: [panel][span][PANEL] */
    int64_t span;
    activations_t *activations; /* INTEGER: scratch, for each row and each group of each block */
    integers_t integers[2];     /* INTEGER: the matrix, or for GATED the gate and the up matrix */
} matmul_t;

typedef struct {
    const void *input;
    float *output;
    const float *weight; /* ADD_POSITIONS: [position][width]. ADD_EXACT: of a norm, or NULL */
    const float *bias;   /* may be NULL */
    int64_t width;
    double epsilon;
    double multiplier, cap; /* SCALE and ADD_EXACT; a cap of 0 is none */
    int64_t stride;         /* ADD_EXACT: of the input */
    float *scratch;         /* ADD_EXACT: [thread][width] */
} rowwise_t;

typedef struct {
    const float *input; /* if gated, `width` gates and then `width` ups for each row */
    float *output;
    int64_t width, activation, is_gated;
} activate_t;

/* Each head's sum of squares has a place of its own, and is zero on other ranks. So the all-reduce between
 * the two ops only gathers them, and every rank adds them in the same order. */
typedef struct {
    float *qkv;
    float *squares; /* [rows][all ranks' heads, and then their KV heads] */
    const float *query_norm, *key_norm; /* this rank's part */
    int64_t heads, kv_heads, head_size, group;
    int64_t first, total; /* this rank's first head, and all ranks' heads */
    double epsilon;
} across_heads_t;

typedef struct {
    float *qkv;    /* [rows][heads + 2 * kv_heads][head_size] */
    float *output; /* [rows][heads][head_size] */
    char *keys;    /* [block][kv_heads][head_size][PANEL tokens] */
    char *values;  /* [block][kv_heads][head_size / PANEL][PANEL tokens][PANEL] */
    const float *rotations, *long_rotations; /* [position][rotated]: cosines, then sines; may be NULL */
    int64_t rotated;
    float *scratch;         /* [thread][scratch_floats] */
    int64_t scratch_floats, type, heads, kv_heads, head_size;
    int64_t group, skipped; /* local head h reads KV head (h + skipped) / group */
    int64_t window;         /* how many positions a token sees, its own among them */
    int64_t has_window_blocks;
    double scale, cap;      /* of the scores; a cap of 0 is none */
    const float *query_norm, *key_norm; /* [head_size]; may be NULL */
    double epsilon;
} attention_t;

/* Consecutive rows that meet one matrix: an expert's, or an adapter's. */
typedef struct {
    int32_t matrix, first, rows;
} band_t;

typedef struct {
    int32_t expert;
    float weight;
} choice_t;

/* Where an expert's output for one of its rows goes. */
typedef struct {
    int32_t row;
    float weight;
} route_t;

typedef struct op op_t;

/* The experts' ops have a row for each route, and an expert's routes are neighbours. */
typedef struct {
    const float *input;   /* [rows][width] */
    const float *logits;  /* [rows][count] */
    double *output;       /* [rows][width], in grid steps */
    const op_t *matrices; /* [held][2]: a GATED op, and the EXACT_LINEAR that reads its output */
    int64_t width, count;
    int64_t first, held; /* this rank's experts */
    int64_t per_token, gating;
    int64_t adds; /* to what `output` holds */
    /* Scratch. */
    activations_t *rounded; /* [rows][groups] */
    choice_t *choices;      /* [rows][per_token] */
    route_t *routes;
    band_t *bands;
    int32_t *places; /* [held] */
} experts_t;

/* The second matrix of one layer's adapter. */
typedef struct {
    const char *panels;
    int64_t first_rank, rank, first_output, outputs;
    double scale;
} expansion_t;

typedef struct {
    const char *panels; /* the first matrices of all parts, stacked */
    int64_t ranks;      /* 0 in an empty slot */
    expansion_t parts[MOST_PARTS];
} adapter_t;

/* SHRINK multiplies each row by its adapter's first matrix, and EXPAND adds the product with the second.
 * With a `block` the outputs are grid steps, and so are the inner sums, which follow them in each row. */
typedef struct {
    const float *input; /* [rows][depth] */
    void *output;       /* [rows][stride] */
    const adapter_t *slots;
    int64_t type, depth, columns, stride, block;
    float *shrunk; /* without a block: [rows][shrunk_stride] */
    int64_t shrunk_stride;
    band_t *bands; /* scratch */
} adapters_t;

/* Sums over the tensor group, in place. It is no kernel: `module.c` hands it to the communicator. */
typedef struct {
    void *data; /* [rows][width] */
    int64_t width, type; /* the type as `allreduce.h` has it */
} collective_t;

struct op {
    int64_t kind;
    union {
        matmul_t matmul;
        rowwise_t rowwise;
        activate_t activate;
        across_heads_t across_heads;
        attention_t attention;
        experts_t experts;
        adapters_t adapters;
        collective_t collective;
    };
};

/* One sequence's consecutive tokens in a batch. */
typedef struct {
    int32_t first_row, rows, first_position, first_block, first_window_block;
    int32_t adapter; /* a slot, or -1 */
    int32_t is_long;
} chunk_t;

typedef struct {
    int64_t rows, chunk_count;
    const int32_t *tokens, *blocks;
    const chunk_t *chunks;
} batch_t;

/* Before version 16, Clang has the dot products only if the whole build may use them. */
#if defined(__aarch64__) && (defined(__ARM_FEATURE_DOTPROD) || !defined(__clang__) || __clang_major__ >= 16)
#define HAS_NEON
#endif

typedef struct {
    void (*run_op)(pool_t *, const op_t *, const batch_t *);
    void (*exponentials)(float *values, int64_t count);
} kernels_t;

extern const kernels_t portable_kernels, avx2_kernels, avx512_kernels, avx512_vnni_kernels, neon_kernels;

/* NULL if this CPU can't run that instruction set. */
const kernels_t *kernels_named(const char *name);
