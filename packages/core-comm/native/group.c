#include "group.h"

#include <string.h>

#include "reduce.h"

/* With more bytes than this and over two ranks, reduce-scatter plus all-gather beats one round. */
enum { SHARED_REDUCTION_BYTES = 16 * 1024, CACHE_LINE = 64 };

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

/* How much of `total` lies in the `step` bytes from `start`. */
static size_t portion(size_t total, size_t start, size_t step) {
    return start < total ? least(total - start, step) : 0;
}

static void copy(char *to, const char *from, size_t size) {
    if (size && to != from) memcpy(to, from, size);
}

static char *outbox(group_t *group) { return group_slot(group, group->rank, group->round + 1)->data; }
static char *inbox(group_t *group, int rank) { return group_slot(group, rank, group->round)->data; }

/* The bytes of a slot for each peer, when each peer gets different data. */
static size_t room_per_peer(group_t *group) {
    return group->slot_bytes / (size_t)group->size / CACHE_LINE * CACHE_LINE;
}

/* Publishes the outbox and waits for every inbox. */
static bool sync_round(group_t *group) {
    uint64_t round = ++group->round;
    slot_t *mine = group_slot(group, group->rank, round);
    mine->call = group->call;
    counter_raise(&mine->round, round);
    for (int rank = 0; rank < group->size; rank++) {
        if (rank == group->rank) continue;
        slot_t *theirs = group_slot(group, rank, round);
        while (!counter_wait(&theirs->round, round, group->pause_seconds))
            if (!group->keep_waiting(group)) return false;
        group->mismatched |= memcmp(&theirs->call, &group->call, sizeof(call_t)) != 0;
    }
    return !group->mismatched;
}

/* Reduces the inboxes at `offset` in rank order, so that every rank gets the same bits. */
static void reduce_inboxes(group_t *group, char *result, const char *own, size_t offset, size_t count) {
    const void *sources[MAX_RANKS];
    for (int rank = 0; rank < group->size; rank++)
        sources[rank] = rank == group->rank ? own : inbox(group, rank) + offset;
    reduce(result, sources, group->size, count, group->call.type, group->call.op);
}

/* Each loop below makes at least one round, so that empty calls are compared too. */

static bool reduce_whole(group_t *group, const char *send, char *recv, size_t total, size_t element,
                         bool gives, bool takes) {
    size_t start = 0;
    do {
        size_t size = portion(total, start, group->slot_bytes);
        if (gives) copy(outbox(group), send + start, size);
        if (!sync_round(group)) return false;
        if (takes) reduce_inboxes(group, recv + start, send + start, 0, size / element);
    } while ((start += group->slot_bytes) < total);
    return true;
}

static bool allreduce_in_parts(group_t *group, const char *send, char *recv, size_t total,
                               size_t element) {
    size_t ranks = (size_t)group->size, me = (size_t)group->rank, step = room_per_peer(group) * ranks;
    for (size_t start = 0; start < total; start += step) {
        size_t size = portion(total, start, step);
        size_t part = (size + ranks * CACHE_LINE - 1) / (ranks * CACHE_LINE) * CACHE_LINE;
        for (size_t rank = 0; rank < ranks; rank++)
            if (rank != me)
                copy(outbox(group) + rank * part, send + start + rank * part,
                     portion(size, rank * part, part));
        if (!sync_round(group)) return false;

        size_t mine = start + me * part, my_size = portion(size, me * part, part);
        reduce_inboxes(group, recv + mine, send + mine, me * part, my_size / element);
        copy(outbox(group) + me * part, recv + mine, my_size);
        if (!sync_round(group)) return false;

        for (size_t rank = 0; rank < ranks; rank++)
            if (rank != me)
                copy(recv + start + rank * part, inbox(group, (int)rank) + rank * part,
                     portion(size, rank * part, part));
    }
    return true;
}

static bool reducescatter(group_t *group, const char *send, char *recv, size_t each, size_t element) {
    size_t room = room_per_peer(group), me = (size_t)group->rank, start = 0;
    do {
        size_t size = portion(each, start, room);
        for (size_t rank = 0; rank < (size_t)group->size; rank++)
            if (rank != me) copy(outbox(group) + rank * room, send + rank * each + start, size);
        if (!sync_round(group)) return false;
        reduce_inboxes(group, recv + start, send + me * each + start, me * room, size / element);
    } while ((start += room) < each);
    return true;
}

static bool allgather(group_t *group, const char *send, char *recv, size_t each) {
    size_t start = 0;
    do {
        size_t size = portion(each, start, group->slot_bytes);
        copy(outbox(group), send + start, size);
        if (!sync_round(group)) return false;
        for (int rank = 0; rank < group->size; rank++)
            copy(recv + (size_t)rank * each + start,
                 rank == group->rank ? send + start : inbox(group, rank), size);
    } while ((start += group->slot_bytes) < each);
    return true;
}

static bool broadcast(group_t *group, char *buffer, size_t total) {
    int root = (int)group->call.root;
    size_t start = 0;
    do {
        size_t size = portion(total, start, group->slot_bytes);
        if (group->rank == root) copy(outbox(group), buffer + start, size);
        if (!sync_round(group)) return false;
        if (group->rank != root) copy(buffer + start, inbox(group, root), size);
    } while ((start += group->slot_bytes) < total);
    return true;
}

/* `longest` is the largest slice between any two ranks, so all ranks make the same rounds. */
static bool alltoall(group_t *group, const char *send, char *recv, size_t longest, const peer_slice_t *slices) {
    size_t room = room_per_peer(group), me = (size_t)group->rank, start = 0;
    do {
        for (size_t rank = 0; rank < (size_t)group->size; rank++)
            if (rank != me)
                copy(outbox(group) + rank * room, send + slices[rank].send_offset + start,
                     portion(slices[rank].send_size, start, room));
        if (!sync_round(group)) return false;
        for (size_t rank = 0; rank < (size_t)group->size; rank++)
            copy(recv + slices[rank].recv_offset + start,
                 rank == me ? send + slices[me].send_offset + start : inbox(group, (int)rank) + me * room,
                 portion(slices[rank].recv_size, start, room));
    } while ((start += room) < longest);
    return true;
}

bool group_run(group_t *group, const char *send, char *recv, size_t element, const peer_slice_t *slices) {
    if (*(volatile char *)group->memory && !group->keep_waiting(group)) return false;
    size_t size = group->call.count * element;
    bool is_root = (int)group->call.root == group->rank;
    switch (group->call.kind) {
    case ALLREDUCE:
        if (group->size > 2 && size > SHARED_REDUCTION_BYTES)
            return allreduce_in_parts(group, send, recv, size, element);
        return reduce_whole(group, send, recv, size, element, true, true);
    case REDUCE: return reduce_whole(group, send, recv, size, element, !is_root, is_root);
    case REDUCESCATTER: return reducescatter(group, send, recv, size, element);
    case ALLTOALL_SIZES:
    case SPLIT:
    case GRAPH_NODE:
    case ALLGATHER: return allgather(group, send, recv, size);
    case BROADCAST: return broadcast(group, recv, size);
    case ALLTOALL: return alltoall(group, send, recv, size, slices);
    default: return sync_round(group);
    }
}
