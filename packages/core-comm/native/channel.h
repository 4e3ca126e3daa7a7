/* One end of a channel, over a ring (ring.c) or a ZeroMQ socket (zeromq.c).
 *
 * A message is taken or put in one step, as far as a signal handler can tell: a handler runs only
 * inside the Python methods that are called from here, and those change nothing that counts. */
#pragma once
#include "object.h"

#include <pthread.h>

/* Copies shorter than LONG_COPY take less time than handing over the GIL. */
enum { LONG_COPY = 32 * 1024, FEW_FRAMES = 8 };

/* A message's buffers, held for as long as they are read. */
typedef struct {
    Py_buffer few[FEW_FRAMES], *items;
    uint64_t count;
    uint64_t *number; /* if there is one, it is sent as the end of the last frame */
} frames_t;

static inline uint64_t trailer_bytes(frames_t *frames, uint64_t index) {
    return frames->number && index + 1 == frames->count ? sizeof *frames->number : 0;
}

/* With the count and the sizes, as a ring holds it. */
static inline uint64_t message_bytes(frames_t *frames) {
    uint64_t size = (1 + frames->count) * sizeof(uint64_t);
    for (uint64_t i = 0; i < frames->count; i++) size += (uint64_t)frames->items[i].len + trailer_bytes(frames, i);
    return size;
}

typedef struct channel channel_t;

/* A reader has `take` and a writer `put`. Either may give up before `seconds` have passed. */
typedef struct {
    /* A list of bytearrays, None, or NULL on an error. `is_urgent` says to spin before sleeping. */
    PyObject *(*take)(channel_t *, double seconds, bool is_urgent);
    /* 1 if the message was written, 0 if there was no room, and -1 on an error. */
    int (*put)(channel_t *, frames_t *, double seconds);
    void (*detach)(channel_t *);
} channel_ops_t;

typedef struct {
    char *start;
    uint64_t size;
    uint64_t consumed; /* as the writer last saw it: reading the counter is a cache miss */
    uint64_t marker[4];
} ring_end_t;

typedef struct { _Alignas(void *) unsigned char opaque[64]; } part_t; /* libzmq's `zmq_msg_t` */

typedef struct {
    part_t part;
    bool holds_part; /* there was no memory for its frame, so the next `take` goes on from it */
    void *socket, *events;
    pthread_mutex_t in_use; /* the end may be closed from another thread */
    bool is_lost, has_left;
} socket_end_t;

struct channel {
    PyObject_HEAD
    PyObject *memory;       /* keeps a ring mapped */
    PyObject *spilled;      /* the frames read so far of a message that is not yet whole */
    PyObject *connections;  /* the descriptors that a socket has accepted */
    PyObject *maybe_writer; /* those that were open at the last good handshake */
    const channel_ops_t *ops; /* NULL once closed */
    unsigned long long count; /* of the messages taken or put */
    union {
        ring_end_t ring;
        socket_end_t socket;
    };
};

extern PyTypeObject *channel_type;

/* Raises the error that the end's Python method of this name returns. */
static inline void channel_raise(channel_t *channel, const char *method) {
    raise_error(PyObject_CallMethod((PyObject *)channel, method, NULL));
}

/* In a graph, a message ends with the number of its execution, which as a frame of its own would
 * be encrypted on its own. `channel_take` removes it, and returns False if it is not `number`. */
PyObject *channel_take(channel_t *channel, uint64_t number, double seconds);
int channel_put(channel_t *channel, PyObject *frames, uint64_t *number, double seconds);

PyObject *attach_ring(channel_t *channel, PyObject *const *args, Py_ssize_t nargs);
PyObject *attach_socket(channel_t *channel, PyObject *const *args, Py_ssize_t nargs);
