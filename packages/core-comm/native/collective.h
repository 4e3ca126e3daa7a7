/* What the backends share: a call, its buffers, and the way in which a wait ends. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "counter.h"

/* Mirrors the kinds of call in `_collectives/calls.py`. */
enum {
    ALLREDUCE, REDUCESCATTER, REDUCE, ALLGATHER, BROADCAST, ALLTOALL, BARRIER, ALLTOALL_SIZES, SPLIT,
    GRAPH_NODE, SEND, RECV,
    /* Stands in for the call of a rank that already knows of a disagreement. It matches nothing. */
    VETO = UINT16_MAX
};

enum { CACHE_LINE = 64 };

/* `count` is the elements that one rank gives another. Calls that all have a `digest` may differ
 * without breaking the group. */
typedef struct {
    uint64_t count, digest;
    uint32_t root;
    uint16_t kind;
    uint8_t type, op;
} call_t;

static inline bool calls_match(const call_t *a, const call_t *b) {
    return a->kind != VETO && memcmp(a, b, sizeof *a) == 0;
}

/* Where one peer's slice of an all-to-all lies, in bytes. */
typedef struct {
    uint64_t send_offset, send_size, recv_offset, recv_size;
} peer_slice_t;

/* `signature` is what the ranks compare. It differs from `call` in a step of a larger collective. */
typedef struct {
    call_t call, signature;
    size_t element_bytes;
    const char *send;
    char *recv;
    const peer_slice_t *slices; /* NULL if they are all of one size */
} operation_t;

static inline size_t operation_bytes(const operation_t *op) { return op->call.count * op->element_bytes; }

static inline peer_slice_t slice_for(const operation_t *op, int rank) {
    size_t size = operation_bytes(op), offset = (size_t)rank * size;
    return op->slices ? op->slices[rank] : (peer_slice_t){offset, size, offset, size};
}

/* After DISAGREED, which all ranks get, no buffer has changed and the ranks are still in step. */
typedef enum { DONE, DISAGREED, GAVE_UP } outcome_t;

/* Why an operation pauses. Mirrors `Pause` in `_collectives/backends/native/engine.py`. */
typedef enum { ADVANCING, STALLED, UNCONNECTED, HUNG_UP } pause_t;

typedef struct waiter {
    /* Checks deadlines, signals and the peers' health. Returns false to end the operation. */
    bool (*pause)(struct waiter *, pause_t reason, int peer);
    double pause_seconds, next_pause; /* a busy operation pauses too, at `next_pause` if it is not 0 */
    bool has_advanced;                /* since the last pause */
    unsigned steps;
} waiter_t;

/* Call after each step in shared memory, so that a long operation can be interrupted even if no wait
 * in it is long. A short one never reads the clock. Returns whether to go on. */
static inline bool note_step(waiter_t *waiter) {
    waiter->has_advanced = true;
    if (++waiter->steps % 8) return true;
    double now = monotonic_seconds();
    bool is_due = waiter->next_pause && now >= waiter->next_pause;
    if (is_due || !waiter->next_pause) waiter->next_pause = now + waiter->pause_seconds;
    return !is_due || waiter->pause(waiter, ADVANCING, -1);
}

static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }

/* How much of `total` lies in the `step` bytes from `start`. */
static inline size_t portion(size_t total, size_t start, size_t step) {
    return start < total ? least(total - start, step) : 0;
}

/* The size of each of `count` parts that hold `total`, in whole `units`. */
static inline size_t share_of(size_t total, size_t count, size_t unit) {
    return (total + count * unit - 1) / (count * unit) * unit;
}

static inline void copy(char *to, const char *from, size_t size) {
    if (size && to != from) memcpy(to, from, size);
}
