/* One rank's end of a native communicator: its shared memory, its links, and which of them to use. */
#pragma once
#include "hierarchy.h"

typedef struct {
    int rank, size;
    link_t *lanes[LANES];
    shm_group_t local;     /* has no memory on the `tcp` backend */
    tcp_group_t world;     /* has no scratch memory on the `shm` backend */
    hierarchy_t hierarchy; /* has scratch memory only on the `hierarchical` backend */
    call_t *calls;         /* every rank's, after a disagreement */
    _Atomic bool is_alarmed; /* some rank has given up, so operations must pause before they start */
    int *numbers;          /* the memory of all arrays of ranks */
} engine_t;

/* `node_of` has each rank's node; nodes are numbered in order of first appearance. Returns false if
 * memory ran out. Either way, call `engine_free`. */
bool engine_init(engine_t *engine, int rank, int size, const int *node_of, char *memory, bool uses_tcp);
void engine_close_sockets(engine_t *engine);
void engine_free(engine_t *engine);

outcome_t engine_collective(engine_t *engine, const operation_t *op, waiter_t *waiter);

/* A send or a receive. After a disagreement, `sent` is the sender's call. */
outcome_t engine_message(engine_t *engine, int peer, const operation_t *op, call_t *sent, waiter_t *waiter);
