/* A channel's end over a ZeroMQ socket that pyzmq has set up.
 *
 * pyzmq runs signal handlers inside each call, where one could cut a message short or lose it. So
 * the messages go straight through the libzmq that pyzmq loaded, whose ABI these declarations copy. */
#include "channel.h"

#include <dlfcn.h>
#include <errno.h>
#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "counter.h"

enum { DONTWAIT = 1, SNDMORE = 2, READABLE = 1, WRITABLE = 2 };
enum { ACCEPTED = 0x20, DISCONNECTED = 0x200, HANDSHAKE_SUCCEEDED = 0x1000 };
/* Unread events would in the end block ZeroMQ's thread, so even a reader that never waits looks. */
enum { MESSAGES_PER_LOOK = 64 };
/* An earlier release ends a message with this frame if an interrupt has cut it short. */
static const char VOID[16] = "\x9d\x3f\x6c\x0e\x5b\x7a\x41\xc2\xa8\xe4\xd1\xf0\x7b\x2c\x6e\x95";

typedef struct { void *socket; int descriptor; short events, ready; } poll_item_t;

#define FOR_EACH_SYMBOL(X)                                                          \
    X(int, msg_init, (part_t *)) X(int, msg_init_size, (part_t *, size_t))          \
    X(int, msg_close, (part_t *)) X(void *, msg_data, (part_t *))                   \
    X(size_t, msg_size, (part_t *)) X(int, msg_more, (part_t *))                    \
    X(int, msg_send, (part_t *, void *, int)) X(int, msg_recv, (part_t *, void *, int)) \
    X(int, poll, (poll_item_t *, int, long))

#define FIELD(result, name, parameters) result(*name) parameters;
static struct { FOR_EACH_SYMBOL(FIELD) } zmq;

FASTCALL(py_load_zeromq) {
    const char *path = has_arity(nargs, 1) ? PyBytes_AsString(args[0]) : NULL;
    if (!path) return NULL;
    void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
#define FIND(result, name, parameters) && (*(void **)&zmq.name = dlsym(library, "zmq_" #name))
    return PyBool_FromLong(library FOR_EACH_SYMBOL(FIND));
}

static bool receive_now(void *socket, part_t *part) {
    while (zmq.msg_recv(part, socket, DONTWAIT) < 0)
        if (errno != EINTR) return false;
    return true;
}

static bool send_now(void *socket, part_t *part, bool has_more) {
    while (zmq.msg_send(part, socket, DONTWAIT | (has_more ? SNDMORE : 0)) < 0)
        if (errno != EINTR) return false;
    return true;
}

/* Also ends at an event of the connection, or a POSIX signal. */
static void sleep_until(socket_end_t *end, short state, double seconds) {
    poll_item_t items[] = {{.socket = end->socket, .events = state}, {.socket = end->events, .events = READABLE}};
    zmq.poll(items, 2, (long)ceil(fmin(seconds, 3600) * 1000));
}

static bool await_part(socket_end_t *end, part_t *part, double seconds, bool is_urgent) {
    for (double until = monotonic_seconds() + fmin(seconds, is_urgent * YIELD_SECONDS);
         monotonic_seconds() < until;) {
        sched_yield();
        if (receive_now(end->socket, part)) return true;
    }
    sleep_until(end, READABLE, seconds);
    return receive_now(end->socket, part);
}

static bool next_event(socket_end_t *end, uint16_t *event, uint32_t *descriptor) {
    part_t part;
    zmq.msg_init(&part);
    bool has_one = receive_now(end->events, &part);
    if (has_one) {
        memcpy(event, zmq.msg_data(&part), sizeof *event);
        memcpy(descriptor, (char *)zmq.msg_data(&part) + sizeof *event, sizeof *descriptor);
        while (zmq.msg_more(&part) && receive_now(end->events, &part)) {}
    }
    zmq.msg_close(&part);
    return has_one;
}

/* Anyone may connect. The writer is among the connections that are open at a good handshake. */
static bool follow_connections(channel_t *channel) {
    uint16_t event;
    uint32_t number;
    while (!PyErr_Occurred() && next_event(&channel->socket, &event, &number)) {
        PyObject *descriptor = PyLong_FromUnsignedLong(number);
        if (!descriptor) break;
        if (event == ACCEPTED) {
            PySet_Add(channel->connections, descriptor);
        } else if (event == HANDSHAKE_SUCCEEDED) {
            Py_CLEAR(channel->maybe_writer);
            channel->maybe_writer = PySet_New(channel->connections);
        } else if (event == DISCONNECTED) {
            PySet_Discard(channel->connections, descriptor);
            if (channel->maybe_writer && PySet_Discard(channel->maybe_writer, descriptor) >= 0)
                channel->socket.is_lost = !PySet_Size(channel->maybe_writer);
        }
        Py_DECREF(descriptor);
    }
    return !PyErr_Occurred();
}

static PyObject *frame_of(part_t *part) {
    size_t size = zmq.msg_size(part);
    PyObject *frame = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)size);
    if (!frame) return NULL;
    char *target = PyByteArray_AsString(frame);
    PyThreadState *thread = size >= LONG_COPY ? PyEval_SaveThread() : NULL;
    memcpy(target, zmq.msg_data(part), size);
    if (thread) PyEval_RestoreThread(thread);
    return frame;
}

/* The message of the end's part, which has arrived whole. None if it is a goodbye or void. */
static PyObject *read_message(channel_t *channel) {
    socket_end_t *end = &channel->socket;
    part_t *part = &end->part;
    if (!end->holds_part) end->has_left = !zmq.msg_size(part);
    end->holds_part = true;
    if (!channel->spilled && !(channel->spilled = PyList_New(0))) return NULL;
    do {
        PyObject *frame = frame_of(part);
        bool is_kept = frame && !PyList_Append(channel->spilled, frame);
        Py_XDECREF(frame);
        if (!is_kept) return NULL;
    } while (zmq.msg_more(part) && receive_now(end->socket, part));
    PyObject *frames = channel->spilled;
    channel->spilled = NULL, end->holds_part = false;
    bool is_void = zmq.msg_size(part) == sizeof VOID && !memcmp(zmq.msg_data(part), VOID, sizeof VOID);
    if (!(is_void || end->has_left)) return frames;
    Py_DECREF(frames);
    Py_RETURN_NONE;
}

static void lock(socket_end_t *end) {
    if (!pthread_mutex_trylock(&end->in_use)) return;
    PyThreadState *thread = PyEval_SaveThread();
    pthread_mutex_lock(&end->in_use);
    PyEval_RestoreThread(thread);
}

static PyObject *take_locked(channel_t *channel, double seconds, bool is_urgent) {
    socket_end_t *end = &channel->socket;
    part_t *part = &end->part;
    if (!end->holds_part) zmq.msg_init(part);
    bool has_part = end->holds_part || receive_now(end->socket, part);
    if (!has_part && !end->is_lost) {
        /* Even with no time to wait: a caller that polls must let the writer's thread run. */
        PyThreadState *thread = PyEval_SaveThread();
        has_part = seconds > 0 && await_part(end, part, seconds, is_urgent);
        PyEval_RestoreThread(thread);
    }
    /* The writer may have written before it was lost, so the events are read first. */
    if (!has_part && follow_connections(channel) && end->is_lost) has_part = receive_now(end->socket, part);
    PyObject *frames = has_part ? read_message(channel) : PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    if (!end->holds_part) zmq.msg_close(part);
    if (frames && has_part && channel->count % MESSAGES_PER_LOOK == MESSAGES_PER_LOOK - 1 &&
        !follow_connections(channel))
        Py_CLEAR(frames);
    return frames;
}

static PyObject *take(channel_t *channel, double seconds, bool is_urgent) {
    socket_end_t *end = &channel->socket;
    lock(end);
    bool is_open = channel->ops && !end->has_left;
    PyObject *frames = is_open ? take_locked(channel, seconds, is_urgent) : Py_NewRef(Py_None);
    pthread_mutex_unlock(&end->in_use);
    if (frames != Py_None || !(end->has_left || end->is_lost)) return frames;
    Py_DECREF(frames);
    return channel_raise(channel, end->has_left ? "_left" : "_lost"), NULL;
}

static bool make_part(part_t *part, frames_t *frames, uint64_t index) {
    size_t size = (size_t)frames->items[index].len, trailer = trailer_bytes(frames, index);
    if (zmq.msg_init_size(part, size + trailer)) return false;
    memcpy(zmq.msg_data(part), frames->items[index].buf, size);
    if (trailer) memcpy((char *)zmq.msg_data(part) + size, frames->number, trailer);
    return true;
}

/* Every part is made before any is sent, since ZeroMQ can't recall one. -1 if memory runs out. */
static int send_message(void *socket, frames_t *frames) {
    part_t few[FEW_FRAMES], *parts = frames->count <= FEW_FRAMES ? few : calloc(frames->count, sizeof *parts);
    uint64_t made = 0, sent = 0;
    while (parts && made < frames->count && make_part(&parts[made], frames, made)) made++;
    int outcome = -1;
    if (made == frames->count) {
        /* Only the first part can be refused for lack of room. */
        while (sent < made && send_now(socket, &parts[sent], sent + 1 < made)) sent++;
        outcome = sent == made;
    }
    while (sent < made) zmq.msg_close(&parts[sent++]);
    if (parts != few) free(parts);
    return outcome;
}

static int put_locked(socket_end_t *end, frames_t *frames, double seconds) {
    poll_item_t room = {.socket = end->socket, .events = WRITABLE};
    /* A long message is copied only once there is room for it. */
    bool may_fit = message_bytes(frames) < LONG_COPY || zmq.poll(&room, 1, 0);
    int outcome = may_fit ? send_message(end->socket, frames) : 0;
    if (!outcome) {
        if (seconds > 0) sleep_until(end, WRITABLE, seconds);
        /* A send looks for new room only once a millisecond, and a poll always does. */
        if (zmq.poll(&room, 1, 0)) outcome = send_message(end->socket, frames);
    }
    uint16_t event;
    uint32_t descriptor;
    if (!outcome) end->is_lost = next_event(end, &event, &descriptor); /* any, after the handshake */
    return outcome;
}

static int put(channel_t *channel, frames_t *frames, double seconds) {
    socket_end_t *end = &channel->socket;
    int outcome = 0;
    lock(end);
    if (channel->ops && !end->is_lost) {
        PyThreadState *thread = PyEval_SaveThread();
        outcome = put_locked(end, frames, seconds);
        PyEval_RestoreThread(thread);
    }
    pthread_mutex_unlock(&end->in_use);
    if (outcome < 0) PyErr_NoMemory();
    if (!outcome && end->is_lost) return channel_raise(channel, "_lost"), -1;
    return outcome;
}

/* Returns once no thread is using the sockets, and none will. */
static void detach(channel_t *channel) {
    channel->ops = NULL; /* first, or a thread that waits again and again would keep the lock */
    lock(&channel->socket);
    if (channel->socket.holds_part) zmq.msg_close(&channel->socket.part);
    channel->socket.holds_part = false;
    pthread_mutex_unlock(&channel->socket.in_use);
}

PyObject *attach_socket(channel_t *channel, PyObject *const *args, Py_ssize_t nargs) {
    static const channel_ops_t reader = {take, NULL, detach}, writer = {NULL, put, detach};
    if (!has_arity(nargs, 3)) return NULL;
    channel->socket = (socket_end_t){.socket = PyLong_AsVoidPtr(args[0]), .events = PyLong_AsVoidPtr(args[1]),
                                     .in_use = PTHREAD_MUTEX_INITIALIZER};
    if (PyErr_Occurred() || !(channel->connections = PySet_New(NULL))) return NULL;
    channel->ops = args[2] == Py_True ? &writer : &reader;
    Py_RETURN_NONE;
}
