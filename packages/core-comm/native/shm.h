/* Collectives among the processes that map one piece of memory.
 *
 * They advance in rounds. In a round each rank fills a slot of its own, raises the slot's counter
 * and waits for everyone else's; then it may read all slots. A rank alternates between two slots,
 * so it refills one only after every peer has entered the next round, and is done reading it. */
#pragma once
#include "collective.h"

enum { GROUP_HEADER_BYTES = 128, SLOT_HEADER_BYTES = 128, MAX_LOCAL_RANKS = 512 };
/* A slot, its source and its destination fit the second-level cache together. */
enum { SLOT_BYTES = 128 * 1024 };

/* The call shares a cache line with the counter, so comparing calls costs no extra transfer. */
typedef struct {
    counter_t round;
    call_t call;
    _Alignas(SLOT_HEADER_BYTES) char data[SLOT_BYTES];
} slot_t;

typedef struct {
    char *memory;     /* starts with a byte that any rank sets once the group is broken */
    const int *ranks; /* each member's rank in the world */
    int rank, size;
    uint64_t round;
} shm_group_t;

static inline slot_t *shm_slot(const shm_group_t *group, int rank, uint64_t round) {
    return (slot_t *)(group->memory + GROUP_HEADER_BYTES) + 2 * (size_t)rank + round % 2;
}

outcome_t shm_run(shm_group_t *group, const operation_t *op, waiter_t *waiter);
