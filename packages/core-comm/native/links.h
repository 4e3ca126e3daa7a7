/* Ordered bytes between two ranks: a TCP socket, or a ring in shared memory.
 *
 * Python makes a link when an operation first needs it, and attaches it here. */
#pragma once
#include <sys/uio.h>

#include "collective.h"
#include "ring.h"

/* Each pair of ranks has a link for each lane, so that messages and collectives never mix. Mirrors
 * `Lane` in `_collectives/backends/native/engine.py`. */
enum { COLLECTIVES, OUTGOING, INCOMING, LANES };

typedef struct {
    _Atomic bool is_attached, is_in_use;
    int socket;
    ring_header_t *ring; /* if it has no socket */
    size_t capacity;
} link_t;

/* A lane is an array of links, by the peer's rank. */

/* Sends and receives alternate in steps of this size, so that the kernel's buffers stay in cache.
 * It just fits four of the kernel's bursts; 256 KiB would need a fifth for its last bytes. */
enum { STEP_BYTES = 254 * 1024 };

/* Bytes to move on one socket. The parts shrink as they are moved. */
typedef struct {
    int peer;
    bool is_send;
    struct iovec parts[3];
} transfer_t;

static inline transfer_t sending(int peer, const void *data, size_t size) {
    return (transfer_t){peer, true, {{(void *)data, size}}};
}

static inline transfer_t receiving(int peer, void *data, size_t size) {
    return (transfer_t){peer, false, {{data, size}}};
}

/* Advances all `count` transfers until the first `needed` are complete. False if it gave up. */
bool transfer_until(link_t *lane, transfer_t *transfers, int count, int needed, waiter_t *waiter);

/* About how many bytes are on their way when a fast link with this socket's delay is busy. */
size_t link_capacity(const link_t *link);

/* Waits for ever on a link that can't be used, so that the waiter can find out why. */
void await_diagnosis(int peer, waiter_t *waiter);

/* A message is its call, then its bytes. `link_recv` stores the sender's call in `sent`. */
outcome_t link_send(link_t *lane, int peer, const operation_t *op, waiter_t *waiter);
outcome_t link_recv(link_t *lane, int peer, const operation_t *op, call_t *sent, waiter_t *waiter);

typedef enum { LINK_EMPTY, LINK_READABLE, LINK_ENDED } link_state_t;

/* Waits for at most `seconds` while the link, which must be attached, is empty. */
link_state_t link_state(link_t *link, double seconds);
