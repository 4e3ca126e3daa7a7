/* Collectives over shared memory inside each node, and TCP between the nodes' first ranks.
 *
 * Each piece of a collective takes three steps: up to the leader, among the leaders, and down again.
 * A rank that has seen a disagreement vetoes the later steps, so in the third every rank learns of it. */
#pragma once
#include "shm.h"
#include "tcp.h"

enum { HIERARCHY_SCRATCH_BYTES = 4 * 1024 * 1024 };

typedef struct {
    shm_group_t *local;
    tcp_group_t *world, leaders;
    const int *node_of, *index_in_node; /* by rank */
    int largest_node;
    char *scratch;
} hierarchy_t;

outcome_t hierarchy_run(hierarchy_t *hierarchy, const operation_t *op, waiter_t *waiter);
