/* Collectives among the processes that map one piece of memory.
 *
 * They advance in rounds. In a round each rank fills a slot of its own, raises the slot's counter
 * and waits for everyone else's; then it may read all slots. A rank alternates between two slots,
 * so it refills one only after every peer has entered the next round, and is done reading it. */
#pragma once
#include <stddef.h>

#include "counter.h"

enum { GROUP_HEADER_BYTES = 128, SLOT_HEADER_BYTES = 128, MAX_RANKS = 512 };

/* Mirrors the kinds of call in `_collectives/calls.py`. */
enum {
    ALLREDUCE, REDUCESCATTER, REDUCE, ALLGATHER, BROADCAST, ALLTOALL, BARRIER, ALLTOALL_SIZES, SPLIT,
    GRAPH_NODE, KIND_COUNT
};

/* The signature that ranks compare. `count` is the elements that one rank gives another. */
typedef struct {
    uint64_t count;
    uint32_t root;
    uint16_t kind;
    uint8_t type, op;
} call_t;

/* The call shares a cache line with the counter, so comparing calls costs no extra transfer. */
typedef struct {
    counter_t round;
    call_t call;
    _Alignas(SLOT_HEADER_BYTES) char data[];
} slot_t;

typedef struct group {
    char *memory; /* starts with a byte that any rank sets once the group is broken */
    int rank, size;
    size_t slot_bytes;
    uint64_t round;
    call_t call;
    bool mismatched;
    /* Called after each pause of a wait. Returns false to end the operation. */
    bool (*keep_waiting)(struct group *);
    double pause_seconds;
} group_t;

/* Where one peer's slice of an all-to-all lies, in bytes. */
typedef struct {
    uint64_t send_offset, send_size, recv_offset, recv_size;
} peer_slice_t;

static inline slot_t *group_slot(const group_t *group, int rank, uint64_t round) {
    size_t index = 2 * (size_t)rank + round % 2;
    return (slot_t *)(group->memory + GROUP_HEADER_BYTES +
                      index * (SLOT_HEADER_BYTES + group->slot_bytes));
}

/* Carries out `group->call`. Returns false if calls differ or a wait was given up. */
bool group_run(group_t *group, const char *send, char *recv, size_t element_bytes,
               const peer_slice_t *slices);
