/* Collectives over TCP. Sums are taken in rank order by one rank, so the bits are shared memory's.
 *
 * Every collective starts with the same ceil(log2(size)) rounds, whatever the call: at distance 1,
 * 2, 4 and so on, each rank sends to the rank that far below it. Each message has the sender's call
 * as its header, or a veto, so after these rounds all ranks know whether all calls match. A small
 * collective's data rides in the same messages. A large one's then goes straight from rank to rank. */
#pragma once
#include "links.h"

typedef struct {
    link_t *lane;
    const int *ranks; /* each member's rank in the world */
    int rank, size;
    char *scratch;
} tcp_group_t;

size_t tcp_scratch_bytes(int size);

outcome_t tcp_run(tcp_group_t *group, const operation_t *op, waiter_t *waiter);
