#include "engine.h"

#include <stdlib.h>
#include <unistd.h>

bool engine_init(engine_t *engine, int rank, int size, const int *node_of, char *memory, bool uses_tcp) {
    size_t count = (size_t)size;
    *engine = (engine_t){.rank = rank, .size = size, .numbers = calloc(6 * count, sizeof(int)),
                         .calls = calloc(count, sizeof(call_t)), .lanes = {calloc(LANES * count, sizeof(link_t))}};
    if (!engine->numbers || !engine->calls || !engine->lanes[0]) return false;
    for (int lane = 1; lane < LANES; lane++) engine->lanes[lane] = engine->lanes[lane - 1] + count;

    int *everyone = engine->numbers, *local = everyone + count, *leaders = local + count;
    int *nodes = leaders + count, *index_in_node = nodes + count, *node_sizes = index_in_node + count;
    int node = node_of[rank], node_count = 0, largest = 0;
    for (int each = 0; each < size; each++) {
        everyone[each] = each, nodes[each] = node_of[each];
        int index = index_in_node[each] = node_sizes[nodes[each]]++;
        if (!index) leaders[node_count++] = each;
        if (index == largest) largest++;
        if (nodes[each] == node) local[index] = each;
    }
    engine->local = (shm_group_t){memory, local, index_in_node[rank], node_sizes[node], 0};
    if (!uses_tcp) return true;

    char *scratch = calloc(1, tcp_scratch_bytes(size)); /* zeroed, since padding is sent too */
    engine->world = (tcp_group_t){engine->lanes[COLLECTIVES], everyone, rank, size, scratch};
    if (!scratch || !memory) return scratch;
    tcp_group_t among_leaders = {engine->lanes[COLLECTIVES], leaders, node, node_count, scratch};
    engine->hierarchy = (hierarchy_t){&engine->local, &engine->world, among_leaders, nodes, index_in_node, largest,
                                      calloc(1, HIERARCHY_SCRATCH_BYTES)};
    return engine->hierarchy.scratch;
}

void engine_close_sockets(engine_t *engine) {
    link_t *links = engine->lanes[0];
    for (int index = 0; links && index < LANES * engine->size; index++)
        if (atomic_exchange(&links[index].is_attached, false) && !links[index].ring) close(links[index].socket);
}

void engine_free(engine_t *engine) {
    engine_close_sockets(engine);
    free(engine->lanes[0]), free(engine->calls), free(engine->numbers);
    free(engine->world.scratch), free(engine->hierarchy.scratch);
    *engine = (engine_t){0};
}

static bool may_start(engine_t *engine, waiter_t *waiter) {
    bool is_alarmed = engine->is_alarmed || (engine->local.memory && *(volatile char *)engine->local.memory);
    return !is_alarmed || waiter->pause(waiter, ADVANCING, -1);
}

/* Over TCP a rank has seen only some of the calls, so all ranks now gather them. */
static outcome_t collect_calls(engine_t *engine, const call_t *own, waiter_t *waiter) {
    if (!engine->world.scratch) {
        for (int rank = 0; rank < engine->size; rank++)
            engine->calls[rank] = shm_slot(&engine->local, rank, engine->local.round)->call;
        return DISAGREED;
    }
    call_t call = {.kind = ALLGATHER, .count = 1};
    operation_t gather = {call, call, sizeof *own, (const char *)own, (char *)engine->calls, NULL};
    return tcp_run(&engine->world, &gather, waiter) == GAVE_UP ? GAVE_UP : DISAGREED;
}

outcome_t engine_collective(engine_t *engine, const operation_t *op, waiter_t *waiter) {
    if (!may_start(engine, waiter)) return GAVE_UP;
    outcome_t outcome = engine->hierarchy.scratch ? hierarchy_run(&engine->hierarchy, op, waiter)
                        : engine->world.scratch   ? tcp_run(&engine->world, op, waiter)
                                                  : shm_run(&engine->local, op, waiter);
    return outcome == DISAGREED ? collect_calls(engine, &op->signature, waiter) : outcome;
}

outcome_t engine_message(engine_t *engine, int peer, const operation_t *op, call_t *sent, waiter_t *waiter) {
    return op->call.kind == SEND ? link_send(engine->lanes[OUTGOING], peer, op, waiter)
                                 : link_recv(engine->lanes[INCOMING], peer, op, sent, waiter);
}
