#include "shm.h"

#include "reduce.h"

/* With more bytes than this and over two ranks, reduce-scatter plus all-gather beats one round. */
enum { SHARED_REDUCTION_BYTES = 16 * 1024 };

/* One operation under way. */
typedef struct {
    shm_group_t *group;
    const operation_t *op;
    waiter_t *waiter;
    size_t me, ranks;
    outcome_t outcome;
} run_t;

static char *outbox(run_t *run) { return shm_slot(run->group, (int)run->me, run->group->round + 1)->data; }
static char *inbox(run_t *run, size_t rank) { return shm_slot(run->group, (int)rank, run->group->round)->data; }

/* The bytes of a slot for each peer, when each peer gets different data. */
static size_t room_per_peer(run_t *run) { return SLOT_BYTES / run->ranks / CACHE_LINE * CACHE_LINE; }

/* Publishes the outbox and waits for every inbox. Returns whether the operation goes on. */
static bool sync_round(run_t *run) {
    shm_group_t *group = run->group;
    waiter_t *waiter = run->waiter;
    const call_t *signature = &run->op->signature;
    uint64_t round = ++group->round;
    slot_t *mine = shm_slot(group, group->rank, round);
    mine->call = *signature;
    counter_raise(&mine->round, round);
    if (signature->kind == VETO) run->outcome = DISAGREED;
    for (int rank = 0; rank < group->size; rank++) {
        if (rank == group->rank) continue;
        slot_t *theirs = shm_slot(group, rank, round);
        while (!counter_wait(&theirs->round, round, waiter->pause_seconds))
            if (!waiter->pause(waiter, STALLED, group->ranks[rank])) return run->outcome = GAVE_UP, false;
        if (!calls_match(&theirs->call, signature)) run->outcome = DISAGREED;
    }
    if (!note_step(waiter)) run->outcome = GAVE_UP;
    return run->outcome == DONE;
}

/* Reduces the inboxes at `offset` in rank order, so that every rank gets the same bits. */
static void reduce_inboxes(run_t *run, char *result, const char *own, size_t offset, size_t size) {
    const void *sources[MAX_LOCAL_RANKS];
    for (size_t rank = 0; rank < run->ranks; rank++)
        sources[rank] = rank == run->me ? own : inbox(run, rank) + offset;
    const operation_t *op = run->op;
    reduce(result, sources, (int)run->ranks, size / op->element_bytes, op->call.type, op->call.op);
}

/* Each loop below makes at least one round, so that empty calls are compared too. */

static void reduce_whole(run_t *run, const char *send, char *recv, size_t total, bool gives, bool takes) {
    size_t start = 0;
    do {
        size_t size = portion(total, start, SLOT_BYTES);
        if (gives) copy(outbox(run), send + start, size);
        if (!sync_round(run)) return;
        if (takes) reduce_inboxes(run, recv + start, send + start, 0, size);
    } while ((start += SLOT_BYTES) < total);
}

static void allreduce_in_parts(run_t *run, const char *send, char *recv, size_t total) {
    size_t ranks = run->ranks, me = run->me, step = room_per_peer(run) * ranks;
    for (size_t start = 0; start < total; start += step) {
        size_t size = portion(total, start, step), part = share_of(size, ranks, CACHE_LINE);
        for (size_t rank = 0; rank < ranks; rank++)
            if (rank != me)
                copy(outbox(run) + rank * part, send + start + rank * part, portion(size, rank * part, part));
        if (!sync_round(run)) return;

        size_t mine = start + me * part, my_size = portion(size, me * part, part);
        reduce_inboxes(run, recv + mine, send + mine, me * part, my_size);
        copy(outbox(run) + me * part, recv + mine, my_size);
        if (!sync_round(run)) return;

        for (size_t rank = 0; rank < ranks; rank++)
            if (rank != me)
                copy(recv + start + rank * part, inbox(run, rank) + rank * part, portion(size, rank * part, part));
    }
}

static void reducescatter(run_t *run, const char *send, char *recv, size_t each) {
    size_t room = room_per_peer(run), me = run->me, start = 0;
    do {
        size_t size = portion(each, start, room);
        for (size_t rank = 0; rank < run->ranks; rank++)
            if (rank != me) copy(outbox(run) + rank * room, send + rank * each + start, size);
        if (!sync_round(run)) return;
        reduce_inboxes(run, recv + start, send + me * each + start, me * room, size);
    } while ((start += room) < each);
}

static void allgather(run_t *run, const char *send, char *recv, size_t each) {
    size_t start = 0;
    do {
        size_t size = portion(each, start, SLOT_BYTES);
        copy(outbox(run), send + start, size);
        if (!sync_round(run)) return;
        for (size_t rank = 0; rank < run->ranks; rank++)
            copy(recv + rank * each + start, rank == run->me ? send + start : inbox(run, rank), size);
    } while ((start += SLOT_BYTES) < each);
}

static void broadcast(run_t *run, char *buffer, size_t total) {
    size_t root = run->op->call.root, start = 0;
    do {
        size_t size = portion(total, start, SLOT_BYTES);
        if (run->me == root) copy(outbox(run), buffer + start, size);
        if (!sync_round(run)) return;
        if (run->me != root) copy(buffer + start, inbox(run, root), size);
    } while ((start += SLOT_BYTES) < total);
}

/* `longest` is the largest slice between any two ranks, so all ranks make the same rounds. */
static void alltoall(run_t *run, const char *send, char *recv, size_t longest) {
    size_t room = room_per_peer(run), me = run->me, start = 0;
    do {
        for (size_t rank = 0; rank < run->ranks; rank++) {
            peer_slice_t slice = slice_for(run->op, (int)rank);
            if (rank != me)
                copy(outbox(run) + rank * room, send + slice.send_offset + start, portion(slice.send_size, start, room));
        }
        if (!sync_round(run)) return;
        for (size_t rank = 0; rank < run->ranks; rank++) {
            peer_slice_t slice = slice_for(run->op, (int)rank);
            copy(recv + slice.recv_offset + start,
                 rank == me ? send + slice.send_offset + start : inbox(run, rank) + me * room,
                 portion(slice.recv_size, start, room));
        }
    } while ((start += room) < longest);
}

outcome_t shm_run(shm_group_t *group, const operation_t *op, waiter_t *waiter) {
    run_t run = {group, op, waiter, (size_t)group->rank, (size_t)group->size, DONE};
    size_t size = operation_bytes(op);
    bool is_root = op->call.root == run.me;
    switch (op->call.kind) {
    case ALLREDUCE:
        if (group->size > 2 && size > SHARED_REDUCTION_BYTES) allreduce_in_parts(&run, op->send, op->recv, size);
        else reduce_whole(&run, op->send, op->recv, size, true, true);
        break;
    case REDUCE: reduce_whole(&run, op->send, op->recv, size, !is_root, is_root); break;
    case REDUCESCATTER: reducescatter(&run, op->send, op->recv, size); break;
    case ALLGATHER: allgather(&run, op->send, op->recv, size); break;
    case BROADCAST: broadcast(&run, op->recv, size); break;
    case ALLTOALL: alltoall(&run, op->send, op->recv, size); break;
    default: sync_round(&run);
    }
    return run.outcome;
}
