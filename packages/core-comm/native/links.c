#include "links.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sched.h>
#include <sys/socket.h>

enum { PARTS = sizeof ((transfer_t *)0)->parts / sizeof(struct iovec) };

static bool is_complete(const transfer_t *transfer) {
    for (int part = 0; part < PARTS; part++)
        if (transfer->parts[part].iov_len) return false;
    return true;
}

/* Moves what the socket can take or give now. Returns the bytes moved, or -1 if the link is gone. */
static ssize_t advance(int socket, transfer_t *transfer) {
    struct iovec parts[PARTS];
    for (size_t part = 0, room = STEP_BYTES + CACHE_LINE /* for a header */; part < PARTS; room -= parts[part++].iov_len)
        parts[part] = (struct iovec){transfer->parts[part].iov_base, least(room, transfer->parts[part].iov_len)};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = PARTS};
    ssize_t moved = transfer->is_send ? sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL)
                                      : recvmsg(socket, &message, MSG_DONTWAIT);
    if (moved <= 0) return moved < 0 && (errno == EAGAIN || errno == EINTR) ? 0 : -1;
    size_t left = (size_t)moved;
    for (struct iovec *part = transfer->parts; left; part++) {
        size_t step = least(left, part->iov_len);
        part->iov_base = (char *)part->iov_base + step;
        part->iov_len -= step, left -= step;
    }
    return moved;
}

size_t link_capacity(const link_t *link) {
    enum { BYTES_PER_MICROSECOND = 12500 }; /* 100 Gbit/s */
    struct tcp_info info = {0};
    if (link->is_attached) getsockopt(link->socket, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return (size_t)info.tcpi_rtt / 2 * BYTES_PER_MICROSECOND;
}

void await_diagnosis(int peer, waiter_t *waiter) {
    while (waiter->pause(waiter, HUNG_UP, peer)) continue;
}

/* Asks for every missing link before it waits for any, so that they connect at the same time. */
static bool await_links(link_t *lane, const transfer_t *transfers, int count, waiter_t *waiter) {
    for (bool is_missing = true; is_missing;) {
        is_missing = false;
        for (const transfer_t *each = transfers; each < transfers + count; each++)
            if (!lane[each->peer].is_attached && !is_complete(each)) {
                if (!waiter->pause(waiter, UNCONNECTED, each->peer)) return false;
                is_missing = true;
            }
    }
    return true;
}

bool transfer_until(link_t *lane, transfer_t *transfers, int count, int needed, waiter_t *waiter) {
    if (!count) return true;
    if (!await_links(lane, transfers, count, waiter)) return false;
    struct pollfd sockets[count];
    for (int i = 0; i < count; i++) {
        short event = transfers[i].is_send ? POLLOUT : POLLIN;
        sockets[i] = (struct pollfd){is_complete(transfers + i) ? -1 : lane[transfers[i].peer].socket, event, event};
    }
    for (double moved_at = monotonic_seconds();;) {
        bool has_moved = false;
        int awaited = -1;
        /* Backwards, since callers list their sends last, and the peers wait for those. */
        for (int i = count; i--;) {
            if (sockets[i].fd < 0) continue;
            ssize_t moved = sockets[i].revents ? advance(sockets[i].fd, transfers + i) : 0;
            if (moved < 0) return await_diagnosis(transfers[i].peer, waiter), false;
            has_moved |= moved > 0;
            if (moved && is_complete(transfers + i)) sockets[i].fd = -1;
            else if (i < needed) awaited = transfers[i].peer;
        }
        double now = monotonic_seconds();
        if (has_moved) moved_at = now, waiter->has_advanced = true;
        if (!waiter->next_pause) waiter->next_pause = now + waiter->pause_seconds;
        if (now >= waiter->next_pause) {
            bool is_stalled = awaited >= 0 && !waiter->has_advanced;
            if (!waiter->pause(waiter, is_stalled ? STALLED : ADVANCING, awaited)) return false;
            waiter->next_pause = monotonic_seconds() + waiter->pause_seconds;
        }
        if (awaited < 0) return true;

        bool sleeps = now - moved_at >= YIELD_SECONDS;
        int milliseconds = sleeps ? 1 + (int)((waiter->next_pause - now) * 1e3) : 0;
        if (poll(sockets, (nfds_t)count, milliseconds) <= 0 && !sleeps) sched_yield();
    }
}

/* In a ring a message starts on a cache line of its own, and is published in pieces, so that both
 * ranks copy at once. */

static size_t ring_piece(const link_t *link) { return least(link->capacity / 4, 32 * 1024); }

static uint64_t next_line(uint64_t position) { return (position + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE; }

static void ring_copy(link_t *link, uint64_t position, char *outside, size_t size, bool inwards) {
    char *data = (char *)link->ring + RING_HEADER_BYTES;
    size_t offset = position % link->capacity, first = least(size, link->capacity - offset);
    if (inwards) copy(data + offset, outside, first), copy(data, outside + first, size - first);
    else copy(outside, data + offset, first), copy(outside + first, data, size - first);
}

static bool await_counter(counter_t *counter, uint64_t target, int peer, waiter_t *waiter) {
    while (!counter_wait(counter, target, waiter->pause_seconds))
        if (!waiter->pause(waiter, STALLED, peer)) return false;
    return note_step(waiter);
}

static outcome_t ring_send(link_t *link, int peer, const operation_t *op, waiter_t *waiter) {
    size_t total = operation_bytes(op), start = 0;
    uint64_t head = counter_value(&link->ring->written), body = head + CACHE_LINE;
    do {
        size_t size = portion(total, start, ring_piece(link));
        uint64_t end = next_line(body + start + size);
        if (end > link->capacity && !await_counter(&link->ring->consumed, end - link->capacity, peer, waiter))
            return GAVE_UP;
        if (!start) ring_copy(link, head, (char *)&op->signature, sizeof(call_t), true);
        ring_copy(link, body + start, (char *)op->send + start, size, true);
        counter_raise(&link->ring->written, end);
    } while ((start += ring_piece(link)) < total);
    return DONE;
}

static bool is_expected(const call_t *sent, const operation_t *op) {
    return sent->count == op->call.count && sent->type == op->call.type;
}

static outcome_t ring_recv(link_t *link, int peer, const operation_t *op, call_t *sent, waiter_t *waiter) {
    size_t total = operation_bytes(op), start = 0;
    uint64_t head = counter_value(&link->ring->consumed), body = head + CACHE_LINE;
    if (!await_counter(&link->ring->written, body, peer, waiter)) return GAVE_UP;
    ring_copy(link, head, (char *)sent, sizeof *sent, false);
    if (!is_expected(sent, op)) return DISAGREED;
    do {
        size_t size = portion(total, start, ring_piece(link));
        uint64_t end = next_line(body + start + size);
        if (!await_counter(&link->ring->written, end, peer, waiter)) return GAVE_UP;
        ring_copy(link, body + start, op->recv + start, size, false);
        counter_raise(&link->ring->consumed, end);
    } while ((start += ring_piece(link)) < total);
    return DONE;
}

static outcome_t socket_send(link_t *lane, int peer, const operation_t *op, waiter_t *waiter) {
    transfer_t message = sending(peer, &op->signature, sizeof(call_t));
    message.parts[1] = (struct iovec){(void *)op->send, operation_bytes(op)};
    return transfer_until(lane, &message, 1, 1, waiter) ? DONE : GAVE_UP;
}

static outcome_t socket_recv(link_t *lane, int peer, const operation_t *op, call_t *sent, waiter_t *waiter) {
    transfer_t head = receiving(peer, sent, sizeof *sent), body = receiving(peer, op->recv, operation_bytes(op));
    if (!transfer_until(lane, &head, 1, 1, waiter)) return GAVE_UP;
    if (!is_expected(sent, op)) return DISAGREED;
    return transfer_until(lane, &body, 1, 1, waiter) ? DONE : GAVE_UP;
}

/* Threads take turns at a link, so that each message stays whole. */
static bool acquire(link_t *link, int peer, waiter_t *waiter) {
    while (!link->is_attached)
        if (!waiter->pause(waiter, UNCONNECTED, peer)) return false;
    while (atomic_exchange(&link->is_in_use, true)) {
        poll(NULL, 0, 1);
        if (!waiter->pause(waiter, STALLED, peer)) return false;
    }
    return true;
}

outcome_t link_send(link_t *lane, int peer, const operation_t *op, waiter_t *waiter) {
    link_t *link = lane + peer;
    if (!acquire(link, peer, waiter)) return GAVE_UP;
    outcome_t outcome = link->ring ? ring_send(link, peer, op, waiter) : socket_send(lane, peer, op, waiter);
    /* After a failure the link is in the middle of a message, and stays taken. */
    if (outcome == DONE) atomic_store_explicit(&link->is_in_use, false, memory_order_release);
    return outcome;
}

outcome_t link_recv(link_t *lane, int peer, const operation_t *op, call_t *sent, waiter_t *waiter) {
    link_t *link = lane + peer;
    if (!acquire(link, peer, waiter)) return GAVE_UP;
    outcome_t outcome = link->ring ? ring_recv(link, peer, op, sent, waiter) : socket_recv(lane, peer, op, sent, waiter);
    if (outcome == DONE) atomic_store_explicit(&link->is_in_use, false, memory_order_release);
    return outcome;
}

link_state_t link_state(link_t *link, double seconds) {
    ring_header_t *ring = link->ring;
    if (ring) return counter_wait(&ring->written, counter_value(&ring->consumed) + 1, seconds) ? LINK_READABLE : LINK_EMPTY;
    char byte;
    poll(&(struct pollfd){link->socket, POLLIN, 0}, 1, (int)(seconds * 1e3));
    ssize_t size = recv(link->socket, &byte, 1, MSG_PEEK | MSG_DONTWAIT);
    return size > 0 ? LINK_READABLE : size < 0 && errno == EAGAIN ? LINK_EMPTY : LINK_ENDED;
}
