#include "tcp.h"

#include "reduce.h"

enum {
    /* Up to this size a collective takes only the logarithmic rounds. */
    SMALL_BYTES = 256 * 1024,
    /* While a rank receives no more than this, it reduces whole tensors, which halves the rounds. */
    WHOLE_BYTES = 32 * 1024,
    /* A large reduction receives about this much at a time, which stays in the second-level cache. */
    PIECE_BYTES = 256 * 1024,
    SMALLEST_PIECE_BYTES = 16 * 1024,
    /* A rank's share of each stage of a large `reduce`, which it may not keep in its own buffer. */
    SHARE_BYTES = 1024 * 1024,
};

/* One operation under way. */
typedef struct {
    tcp_group_t *group;
    const operation_t *op;
    waiter_t *waiter;
    size_t me, ranks;
    outcome_t outcome;
} run_t;

/* The scratch memory has three areas of this size: blocks, then outgoing and incoming bytes. */
static size_t area_bytes(size_t ranks) { return SHARE_BYTES + ranks * SMALLEST_PIECE_BYTES; }
size_t tcp_scratch_bytes(int size) { return 3 * area_bytes((size_t)size); }
static char *area(run_t *run, size_t index) { return run->group->scratch + index * area_bytes(run->ranks); }

static size_t above(run_t *run, size_t distance) { return (run->me + distance) % run->ranks; }
static size_t below(run_t *run, size_t distance) { return above(run, run->ranks - distance); }
static size_t distance_to(run_t *run, size_t rank) { return (rank + run->ranks - run->me) % run->ranks; }

static bool transfer(run_t *run, transfer_t *transfers, size_t count, size_t needed) {
    if (!transfer_until(run->group->lane, transfers, (int)count, (int)needed, run->waiter)) run->outcome = GAVE_UP;
    return run->outcome != GAVE_UP;
}

/* ---- The logarithmic rounds. Afterwards block j holds what the rank j above has given. ---- */

typedef struct {
    call_t call;
    uint64_t payload_bytes;
} header_t;

/* After a disagreement, reads past a payload while this rank's own goes out, to stay in step. */
static bool discard(run_t *run, transfer_t both[2], size_t total) {
    run->outcome = DISAGREED;
    for (size_t start = 0; start < total; start += SHARE_BYTES) {
        both[0] = receiving(both[0].peer, area(run, 2), portion(total, start, SHARE_BYTES));
        if (!transfer(run, both, 2, 1)) return false;
    }
    return transfer(run, both, 2, 2);
}

/* Sends `first` and `rest` down by `distance`, and receives from as far above, into `incoming`. */
static bool round_at(run_t *run, size_t distance, struct iovec first, struct iovec rest, char *incoming) {
    int from = run->group->ranks[above(run, distance)], to = run->group->ranks[below(run, distance)];
    header_t ours = {run->op->signature, first.iov_len + rest.iov_len}, theirs;
    transfer_t both[] = {receiving(from, &theirs, sizeof theirs), {to, true, {{&ours, sizeof ours}, first, rest}}};
    if (run->outcome == DISAGREED) ours = (header_t){.call.kind = VETO}, both[1] = sending(to, &ours, sizeof ours);
    if (!transfer(run, both, 2, 1)) return false;
    if (!calls_match(&theirs.call, &ours.call)) return discard(run, both, theirs.payload_bytes);
    if (theirs.payload_bytes > SHARE_BYTES) return await_diagnosis(from, run->waiter), run->outcome = GAVE_UP, false;
    both[0] = receiving(from, incoming, theirs.payload_bytes);
    return transfer(run, both, 2, 2);
}

static const struct iovec NOTHING;

/* Bruck's all-gather. Block 0 is not filled in: it is `own`. */
static bool gather_blocks(run_t *run, const char *own, size_t block) {
    char *blocks = area(run, 0);
    for (size_t distance = 1; distance < run->ranks; distance *= 2) {
        size_t count = least(distance, run->ranks - distance);
        struct iovec first = {(void *)own, block}, rest = {blocks + block, (count - 1) * block};
        if (!round_at(run, distance, first, rest, blocks + distance * block)) return false;
    }
    return run->outcome == DONE;
}

static bool agree(run_t *run) { return gather_blocks(run, NULL, 0); }

/* Bruck's all-to-all. Beforehand, block j holds what is meant for the rank j below. */
static bool shuffle_blocks(run_t *run, size_t block) {
    char *blocks = area(run, 0), *outgoing = area(run, 1), *incoming = area(run, 2);
    for (size_t distance = 1; distance < run->ranks; distance *= 2) {
        size_t size = 0;
        for (size_t j = distance; j < run->ranks; j++)
            if (j & distance) copy(outgoing + size, blocks + j * block, block), size += block;
        if (!round_at(run, distance, (struct iovec){outgoing, size}, NOTHING, incoming)) return false;
        for (size_t j = distance, offset = 0; j < run->ranks; j++)
            if (j & distance) copy(blocks + j * block, incoming + offset, block), offset += block;
    }
    return run->outcome == DONE;
}

/* Reduces `own` and the other ranks' blocks, in rank order. */
static void reduce_blocks(run_t *run, char *result, const char *own, size_t block, size_t size) {
    const void *sources[run->ranks];
    for (size_t j = 0; j < run->ranks; j++) sources[above(run, j)] = j ? area(run, 0) + j * block : own;
    const operation_t *op = run->op;
    reduce(result, sources, (int)run->ranks, size / op->element_bytes, op->call.type, op->call.op);
}

/* Lets a send of `total` bytes from `data` go on as far as `end`. Returns how many that leaves to send. */
static size_t send_up_to(struct iovec *unsent, const char *data, size_t total, size_t end) {
    return unsent->iov_len = portion(least(total, end), (size_t)((char *)unsent->iov_base - data), total);
}

/* Two ranks swap whole tensors in their one round, which is no more bytes than parts would be. Each
 * piece is reduced as it arrives, but not before this rank's own has gone out. */
static void allreduce_pair(run_t *run, const char *send, char *recv, size_t total) {
    int peer = run->group->ranks[above(run, 1)];
    header_t ours = {run->op->signature, total}, theirs;
    transfer_t both[] = {receiving(peer, &theirs, sizeof theirs), {peer, true, {{&ours, sizeof ours}, {(void *)send, 0}}}};
    struct iovec *unsent = &both[1].parts[1];
    /* Enough to keep the link busy, and no more, so that a piece is still in cache when it is reduced. */
    size_t ahead = total > STEP_BYTES ? link_capacity(run->group->lane + peer) : 0;

    send_up_to(unsent, send, total, STEP_BYTES + ahead);
    if (!transfer(run, both, 2, 1)) return;
    if (!calls_match(&theirs.call, &ours.call)) {
        send_up_to(unsent, send, total, total);
        discard(run, both, theirs.payload_bytes);
        return;
    }
    for (size_t start = 0; start < total; start += STEP_BYTES) {
        size_t size = portion(total, start, STEP_BYTES);
        both[0] = receiving(peer, area(run, 0) + STEP_BYTES, size);
        send_up_to(unsent, send, total, start + size + ahead);
        if (!transfer(run, both, 2, 1)) return;
        if (send_up_to(unsent, send, total, start + size) && !transfer(run, both, 2, 2)) return;
        reduce_blocks(run, recv + start, send + start, STEP_BYTES, size);
    }
}

/* A buffer of `total` bytes, cut into a part for each rank. The last parts may be short or empty. */
typedef struct {
    size_t total, part;
} parts_t;

static parts_t parts_of(run_t *run, size_t total) {
    return (parts_t){total, share_of(total, run->ranks, run->op->element_bytes)};
}

static size_t part_bytes(parts_t parts, size_t rank) { return portion(parts.total, rank * parts.part, parts.part); }

static bool reducescatter_small(run_t *run, const char *send, char *result, parts_t parts) {
    for (size_t j = 1; j < run->ranks; j++)
        copy(area(run, 0) + j * parts.part, send + below(run, j) * parts.part, part_bytes(parts, below(run, j)));
    if (!shuffle_blocks(run, parts.part)) return false;
    reduce_blocks(run, result, send + run->me * parts.part, parts.part, part_bytes(parts, run->me));
    return true;
}

/* `own` has a whole part's bytes. With no `recv`, this rank only passes the others' on. */
static void allgather_small(run_t *run, const char *own, char *recv, parts_t parts) {
    if (!gather_blocks(run, own, parts.part) || !recv) return;
    for (size_t j = 0; j < run->ranks; j++)
        copy(recv + above(run, j) * parts.part, j ? area(run, 0) + j * parts.part : own, part_bytes(parts, above(run, j)));
}

/* A binomial tree: before the round at `distance`, the ranks less than that below the root have it. */
static void broadcast_small(run_t *run, char *buffer, size_t size) {
    size_t depth = distance_to(run, run->op->call.root);
    char *held = depth ? area(run, 0) : buffer;
    for (size_t distance = 1; distance < run->ranks; distance *= 2) {
        bool passes_on = depth < distance && depth + distance < run->ranks;
        if (!round_at(run, distance, (struct iovec){held, passes_on ? size : 0}, NOTHING, area(run, 0))) return;
    }
    if (run->outcome == DONE) copy(buffer, held, size);
}

static void alltoall_small(run_t *run, size_t longest) {
    const operation_t *op = run->op;
    for (size_t j = 0; j < run->ranks; j++) {
        peer_slice_t slice = slice_for(op, (int)below(run, j));
        copy(area(run, 0) + j * longest, op->send + slice.send_offset, slice.send_size);
    }
    if (!shuffle_blocks(run, longest)) return;
    for (size_t j = 0; j < run->ranks; j++) {
        peer_slice_t slice = slice_for(op, (int)above(run, j));
        copy(op->recv + slice.recv_offset, area(run, 0) + j * longest, slice.recv_size);
    }
}

/* ---- Straight from rank to rank, once the calls are known to match. ---- */

/* The transfers with every peer: first those from the rank j above, then those to it. */
#define TRANSFERS(name, run) transfer_t name[2 * (run)->ranks]

static void set_receive(run_t *run, transfer_t *all, size_t j, char *data, size_t size) {
    all[j - 1] = receiving(run->group->ranks[above(run, j)], data, size);
}

static void set_send(run_t *run, transfer_t *all, size_t j, const char *data, size_t size) {
    all[run->ranks - 1 + j - 1] = sending(run->group->ranks[above(run, j)], data, size);
}

static bool transfer_all(run_t *run, transfer_t *all) {
    return transfer(run, all, 2 * (run->ranks - 1), 2 * (run->ranks - 1));
}

/* The sends run ahead of the pieces that are reduced, so a link's delay is paid only once. */
static bool reducescatter_large(run_t *run, const char *send, char *result, parts_t parts) {
    TRANSFERS(all, run);
    size_t peers = run->ranks - 1, mine = part_bytes(parts, run->me);
    size_t piece = share_of(PIECE_BYTES, peers ? peers : 1, SMALLEST_PIECE_BYTES);
    for (size_t j = 1; j <= peers; j++) {
        set_send(run, all, j, send + above(run, j) * parts.part, part_bytes(parts, above(run, j)));
        set_receive(run, all, j, NULL, 0);
    }
    for (size_t start = 0; start < mine; start += piece) {
        size_t size = portion(mine, start, piece);
        for (size_t j = 1; j <= peers; j++) set_receive(run, all, j, area(run, 0) + j * piece, size);
        if (!transfer(run, all, 2 * peers, peers)) return false;
        reduce_blocks(run, result + start, send + run->me * parts.part + start, piece, size);
    }
    return transfer_all(run, all);
}

enum { EVERYONE = -1, NOBODY = -1 };

/* Gives every rank's part to `only` or to EVERYONE, though not to `skipped`, unless it is NOBODY. */
static bool gather_large(run_t *run, const char *own, char *recv, parts_t parts, long only, long skipped) {
    TRANSFERS(all, run);
    bool takes = (only == EVERYONE || only == (long)run->me) && skipped != (long)run->me;
    for (size_t j = 1; j < run->ranks; j++) {
        size_t peer = above(run, j);
        bool gives = (only == EVERYONE || only == (long)peer) && skipped != (long)peer;
        set_receive(run, all, j, recv + peer * parts.part, takes ? part_bytes(parts, peer) : 0);
        set_send(run, all, j, own, gives ? part_bytes(parts, run->me) : 0);
    }
    if (!transfer_all(run, all)) return false;
    if (takes) copy(recv + run->me * parts.part, own, part_bytes(parts, run->me));
    return true;
}

static void reduce_large(run_t *run, size_t total) {
    const operation_t *op = run->op;
    for (size_t start = 0, step = SHARE_BYTES * run->ranks; start < total; start += step) {
        parts_t parts = parts_of(run, portion(total, start, step));
        if (!reducescatter_large(run, op->send + start, area(run, 1), parts) ||
            !gather_large(run, area(run, 1), op->recv + start, parts, op->call.root, NOBODY))
            return;
    }
}

/* The root gives each rank a part, and they all-gather, so that no rank sends much over the size. */
static void broadcast_large(run_t *run, char *buffer, parts_t parts) {
    TRANSFERS(all, run);
    size_t root = run->op->call.root;
    char *own = buffer + run->me * parts.part;
    for (size_t j = 1; j < run->ranks; j++) {
        size_t peer = above(run, j);
        set_receive(run, all, j, own, peer == root ? part_bytes(parts, run->me) : 0);
        set_send(run, all, j, buffer + peer * parts.part, run->me == root ? part_bytes(parts, peer) : 0);
    }
    if (transfer_all(run, all)) gather_large(run, own, buffer, parts, EVERYONE, (long)root);
}

static void alltoall_large(run_t *run) {
    TRANSFERS(all, run);
    const operation_t *op = run->op;
    for (size_t j = 1; j < run->ranks; j++) {
        peer_slice_t slice = slice_for(op, (int)above(run, j));
        set_receive(run, all, j, op->recv + slice.recv_offset, slice.recv_size);
        set_send(run, all, j, op->send + slice.send_offset, slice.send_size);
    }
    peer_slice_t own = slice_for(op, (int)run->me);
    if (transfer_all(run, all)) copy(op->recv + own.recv_offset, op->send + own.send_offset, own.recv_size);
}

/* ---- Choosing by size and rank count. ---- */

static void reduce_to(run_t *run, char *recv, size_t size) {
    const operation_t *op = run->op;
    parts_t parts = parts_of(run, size);
    if (run->ranks == 2 && size && op->call.kind == ALLREDUCE) {
        allreduce_pair(run, op->send, recv, size);
    } else if (size * (run->ranks - 1) <= WHOLE_BYTES) {
        if (gather_blocks(run, op->send, size) && recv) reduce_blocks(run, recv, op->send, size, size);
    } else if (size <= SMALL_BYTES) {
        if (reducescatter_small(run, op->send, area(run, 1), parts)) allgather_small(run, area(run, 1), recv, parts);
    } else if (op->call.kind == REDUCE) {
        if (agree(run)) reduce_large(run, size);
    } else {
        char *own = recv + run->me * parts.part;
        if (agree(run) && reducescatter_large(run, op->send, own, parts))
            gather_large(run, own, recv, parts, EVERYONE, NOBODY);
    }
}

outcome_t tcp_run(tcp_group_t *group, const operation_t *op, waiter_t *waiter) {
    run_t run = {group, op, waiter, (size_t)group->rank, (size_t)group->size,
                 op->signature.kind == VETO ? DISAGREED : DONE};
    size_t size = operation_bytes(op);
    parts_t by_rank = {size * run.ranks, size};
    bool is_small = by_rank.total <= SMALL_BYTES;
    switch (op->call.kind) {
    case ALLREDUCE: reduce_to(&run, op->recv, size); break;
    case REDUCE: reduce_to(&run, op->call.root == run.me ? op->recv : NULL, size); break;
    case REDUCESCATTER:
        if (is_small) reducescatter_small(&run, op->send, op->recv, by_rank);
        else if (agree(&run)) reducescatter_large(&run, op->send, op->recv, by_rank);
        break;
    case ALLGATHER:
        if (is_small) allgather_small(&run, op->send, op->recv, by_rank);
        else if (agree(&run)) gather_large(&run, op->send, op->recv, by_rank, EVERYONE, NOBODY);
        break;
    case BROADCAST:
        if (size <= SMALL_BYTES) broadcast_small(&run, op->recv, size);
        else if (agree(&run)) broadcast_large(&run, op->recv, parts_of(&run, size));
        break;
    case ALLTOALL:
        if (is_small) alltoall_small(&run, size);
        else if (agree(&run)) alltoall_large(&run);
        break;
    default: agree(&run);
    }
    return run.outcome;
}
