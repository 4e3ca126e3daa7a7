#include "hierarchy.h"

#include "half.h"
#include "reduce.h"

/* One operation under way. */
typedef struct {
    hierarchy_t *hierarchy;
    const operation_t *op;
    waiter_t *waiter;
    size_t me, ranks;
    bool is_leader;
    outcome_t outcome;
} run_t;

enum { IN_NODE, AMONG_LEADERS };

static void step(run_t *run, int level, call_t call, size_t element_bytes, const char *send, char *recv) {
    if (run->outcome == GAVE_UP || (level == AMONG_LEADERS && !run->is_leader)) return;
    operation_t op = {call, run->op->signature, element_bytes, send, recv, NULL};
    if (run->outcome == DISAGREED) op.call.kind = op.signature.kind = VETO;
    run->outcome = level == IN_NODE ? shm_run(run->hierarchy->local, &op, run->waiter)
                                    : tcp_run(&run->hierarchy->leaders, &op, run->waiter);
}

static void move(run_t *run, int level, int kind, size_t size, int root, const char *send, char *recv) {
    step(run, level, (call_t){.kind = (uint16_t)kind, .count = size, .root = (uint32_t)root}, 1, send, recv);
}

static void widen(float *wide, const uint16_t *halves, size_t count, int type) {
    if (type == F16) for (size_t i = 0; i < count; i++) wide[i] = from_f16(halves[i]);
    else for (size_t i = 0; i < count; i++) wide[i] = from_bf16(halves[i]);
}

static void narrow(uint16_t *halves, const float *wide, size_t count, int type) {
    if (type == F16) for (size_t i = 0; i < count; i++) halves[i] = to_f16(wide[i]);
    else for (size_t i = 0; i < count; i++) halves[i] = to_bf16(wide[i]);
}

static void divide(char *sums, size_t count, int type, size_t divisor) {
    if (type == F64) for (size_t i = 0; i < count; i++) ((double *)sums)[i] /= (double)divisor;
    else for (size_t i = 0; i < count; i++) ((float *)sums)[i] /= (float)divisor;
}

/* Half types travel as float32 and an average as a sum, so that the result is rounded only once. A
 * reduce-scatter has a row for each rank, and reduces the same piece of each. */
static void reduction(run_t *run) {
    const operation_t *op = run->op;
    char *scratch = run->hierarchy->scratch;
    int type = op->call.type;
    bool is_half = type == F16 || type == BF16, is_average = op->call.op == OP_AVG;
    bool takes = op->call.kind != REDUCE || op->call.root == run->me;
    size_t rows = op->call.kind == REDUCESCATTER ? run->ranks : 1, total = op->call.count;
    size_t element = op->element_bytes, wide = is_half ? sizeof(float) : element;
    size_t piece = HIERARCHY_SCRATCH_BYTES / rows / wide, start = 0;
    bool is_staged = is_half || rows > 1;
    do {
        size_t count = portion(total, start, piece), size = rows * count * wide;
        const char *send = op->send + start * element;
        char *recv = op->recv + start * element, *own = scratch + (rows > 1 ? run->me : 0) * count * wide;
        for (size_t row = 0; is_staged && row < rows; row++) {
            const char *from = send + row * total * element;
            if (is_half) widen((float *)scratch + row * count, (const uint16_t *)from, count, type);
            else copy(scratch + row * count * wide, from, count * wide);
        }
        call_t call = {.kind = REDUCE, .count = rows * count, .type = is_half ? F32 : op->call.type,
                       .op = is_average ? OP_SUM : op->call.op};
        step(run, IN_NODE, call, wide, is_staged ? scratch : send, scratch);
        call.kind = ALLREDUCE;
        step(run, AMONG_LEADERS, call, wide, scratch, scratch);
        if (takes && !is_staged && !run->is_leader) own = recv;
        move(run, IN_NODE, BROADCAST, size, 0, NULL, own == recv ? recv : scratch);
        if (run->outcome != DONE) return;

        if (is_average) divide(own, count, type, run->ranks);
        if (takes && is_half) narrow((uint16_t *)recv, (const float *)own, count, type);
        else if (takes) copy(recv, own, count * element);
    } while ((start += piece) < total);
}

/* Every node's block has room for the largest node's rows, so that the leaders' blocks are alike. */
static void allgather(run_t *run) {
    const operation_t *op = run->op;
    hierarchy_t *hierarchy = run->hierarchy;
    size_t rows = (size_t)hierarchy->largest_node, nodes = (size_t)hierarchy->leaders.size;
    size_t total = operation_bytes(op), piece = HIERARCHY_SCRATCH_BYTES / rows / nodes, start = 0;
    do {
        size_t size = portion(total, start, piece), block = rows * size;
        char *blocks = hierarchy->scratch, *own = blocks + (size_t)hierarchy->leaders.rank * block;
        move(run, IN_NODE, ALLGATHER, size, 0, op->send + start, own);
        move(run, AMONG_LEADERS, ALLGATHER, block, 0, own, blocks);
        move(run, IN_NODE, BROADCAST, nodes * block, 0, NULL, blocks);
        if (run->outcome != DONE) return;
        for (size_t rank = 0; rank < run->ranks; rank++)
            copy(op->recv + rank * total + start,
                 blocks + (size_t)hierarchy->node_of[rank] * block + (size_t)hierarchy->index_in_node[rank] * size, size);
    } while ((start += piece) < total);
}

/* A barrier is a broadcast of nothing. */
static void broadcast(run_t *run, size_t total) {
    const operation_t *op = run->op;
    hierarchy_t *hierarchy = run->hierarchy;
    size_t root = op->call.root, start = 0;
    bool has_root = hierarchy->node_of[root] == hierarchy->leaders.rank;
    do {
        size_t size = portion(total, start, HIERARCHY_SCRATCH_BYTES);
        char *buffer = op->recv + start, *held = root == run->me ? buffer : hierarchy->scratch;
        move(run, IN_NODE, BROADCAST, has_root ? size : 0, has_root ? hierarchy->index_in_node[root] : 0, NULL, held);
        move(run, AMONG_LEADERS, BROADCAST, size, hierarchy->node_of[root], NULL, held);
        if (!has_root && !run->is_leader) held = buffer;
        move(run, IN_NODE, BROADCAST, has_root ? 0 : size, 0, NULL, held);
        if (run->outcome != DONE) return;
        copy(buffer, held, size);
    } while ((start += HIERARCHY_SCRATCH_BYTES) < total);
}

/* No two slices are alike, so going through the leaders would save the network nothing. */
static void alltoall(run_t *run) {
    hierarchy_t *hierarchy = run->hierarchy;
    peer_slice_t near[hierarchy->local->size], far[run->ranks];
    for (size_t rank = 0; rank < run->ranks; rank++) {
        far[rank] = slice_for(run->op, (int)rank);
        if (hierarchy->node_of[rank] == hierarchy->leaders.rank)
            near[hierarchy->index_in_node[rank]] = far[rank], far[rank] = (peer_slice_t){0};
    }
    operation_t op = *run->op;
    broadcast(run, 0);
    op.slices = near;
    if (run->outcome == DONE) run->outcome = shm_run(hierarchy->local, &op, run->waiter);
    op.slices = far;
    if (run->outcome == DONE) run->outcome = tcp_run(hierarchy->world, &op, run->waiter);
}

outcome_t hierarchy_run(hierarchy_t *hierarchy, const operation_t *op, waiter_t *waiter) {
    tcp_group_t *world = hierarchy->world;
    run_t run = {hierarchy, op, waiter, (size_t)world->rank, (size_t)world->size, !hierarchy->local->rank, DONE};
    switch (op->call.kind) {
    case ALLREDUCE:
    case REDUCE:
    case REDUCESCATTER: reduction(&run); break;
    case ALLGATHER: allgather(&run); break;
    case BROADCAST: broadcast(&run, operation_bytes(op)); break;
    case ALLTOALL: alltoall(&run); break;
    default: broadcast(&run, 0);
    }
    return run.outcome;
}
