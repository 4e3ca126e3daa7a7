#include "channel.h"

#include <string.h>

#include "ring.h"

/* A channel's segment starts with the two ends' states, as ring.py lays them out. */
enum { READER_CLOSED, WRITER_CLOSED, RING_OFFSET = 128, SPILL_PIECE = 256 * 1024 };
/* A marker is an empty frame, and then these numbers. */
enum { SPILL_OFFSET, SPILL_SIZE, SPILL_POSITION, SPILL_FRAMES };

typedef struct {
    ring_header_t *header;
    char *data;
    uint64_t capacity;
} ring_t;

static ring_t ring_at(char *start, uint64_t size) {
    return (ring_t){(ring_header_t *)start, start + RING_HEADER_BYTES, size - RING_HEADER_BYTES};
}

static bool borrow(Py_buffer *view, PyObject *memory, Py_ssize_t offset) {
    if (PyObject_GetBuffer(memory, view, PyBUF_WRITABLE)) return false;
    if (view->len > offset + RING_HEADER_BYTES) return true;
    PyBuffer_Release(view);
    PyErr_SetString(PyExc_ValueError, "the memory is too small for a ring");
    return false;
}

static bool ring_borrow(ring_t *ring, Py_buffer *view, PyObject *memory) {
    if (!borrow(view, memory, 0)) return false;
    *ring = ring_at(view->buf, (uint64_t)view->len);
    return true;
}

/* Copies between the ring at *position and `outside`, and advances *position. */
static void transfer(ring_t *ring, uint64_t *position, void *outside, uint64_t size, bool inwards) {
    PyThreadState *thread = size >= LONG_COPY ? PyEval_SaveThread() : NULL;
    for (char *cursor = outside; size;) {
        uint64_t offset = *position % ring->capacity;
        uint64_t run = size < ring->capacity - offset ? size : ring->capacity - offset;
        if (inwards) memcpy(ring->data + offset, cursor, run);
        else memcpy(cursor, ring->data + offset, run);
        cursor += run, *position += run, size -= run;
    }
    if (thread) PyEval_RestoreThread(thread);
}

static bool reached(counter_t *counter, uint64_t target, double seconds) {
    if (counter_value(counter) >= target) return true;
    if (seconds <= 0) return false;
    PyThreadState *thread = PyEval_SaveThread();
    bool success = counter_wait(counter, target, seconds);
    PyEval_RestoreThread(thread);
    return success;
}

static bool has_room(ring_t *ring, uint64_t size, double seconds) {
    uint64_t end = counter_value(&ring->header->written) + size;
    return end <= ring->capacity || reached(&ring->header->consumed, end - ring->capacity, seconds);
}

static bool has_message(ring_t *ring, double seconds) {
    return reached(&ring->header->written, counter_value(&ring->header->consumed) + 1, seconds);
}

/* The ring must have room. What is copied so far is published after each `piece` of a frame. */
static void write_frames(ring_t *ring, frames_t *frames, uint64_t piece) {
    uint64_t position = counter_value(&ring->header->written);
    transfer(ring, &position, &frames->count, sizeof frames->count, true);
    for (uint64_t i = 0; i < frames->count; i++) {
        char *cursor = frames->items[i].buf;
        uint64_t length = (uint64_t)frames->items[i].len, size = length + trailer_bytes(frames, i);
        transfer(ring, &position, &size, sizeof size, true);
        for (; length > piece; length -= piece, cursor += piece) {
            transfer(ring, &position, cursor, piece, true);
            counter_raise(&ring->header->written, position);
        }
        transfer(ring, &position, cursor, length, true);
        transfer(ring, &position, frames->number, trailer_bytes(frames, i), true);
    }
    counter_raise(&ring->header->written, position);
}

/* The ring must hold a message. */
static PyObject *read_frames(ring_t *ring) {
    uint64_t position = counter_value(&ring->header->consumed), count, length;
    transfer(ring, &position, &count, sizeof count, false);
    PyObject *frames = PyList_New((Py_ssize_t)count);
    for (uint64_t i = 0; frames && i < count; i++) {
        transfer(ring, &position, &length, sizeof length, false);
        PyObject *frame = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)length);
        if (!frame) {
            Py_DECREF(frames);
            return NULL;
        }
        transfer(ring, &position, PyByteArray_AsString(frame), length, false);
        PyList_SetItem(frames, (Py_ssize_t)i, frame);
    }
    if (frames) counter_raise(&ring->header->consumed, position);
    return frames;
}

/* Resumes where an earlier call stopped, which `frames` and the ring's counter record. */
static bool read_spilled(ring_t *ring, PyObject *frames, uint64_t position, Py_ssize_t count, double seconds) {
    counter_t *written = &ring->header->written, *consumed = &ring->header->consumed;
    position += sizeof(uint64_t);
    for (Py_ssize_t i = 0; i < count; i++) {
        if (i == PyList_Size(frames)) {
            uint64_t length, cursor = position;
            if (!reached(written, position + sizeof length, seconds)) return false;
            transfer(ring, &cursor, &length, sizeof length, false);
            PyObject *frame = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)length);
            bool is_kept = frame && !PyList_Append(frames, frame);
            Py_XDECREF(frame);
            if (!is_kept) return false;
            counter_raise(consumed, cursor);
        }
        PyObject *frame = PyList_GetItem(frames, i);
        uint64_t start = position + sizeof(uint64_t);
        position = start + (uint64_t)PyByteArray_Size(frame);
        for (uint64_t cursor = counter_value(consumed); cursor < position; counter_raise(consumed, cursor)) {
            if (!reached(written, cursor + 1, seconds)) return false;
            uint64_t end = counter_value(written);
            transfer(ring, &cursor, PyByteArray_AsString(frame) + (cursor - start),
                     (end < position ? end : position) - cursor, false);
        }
    }
    return true;
}

static ring_t ring_of(channel_t *channel) {
    return ring_at(channel->ring.start + RING_OFFSET, channel->ring.size - RING_OFFSET);
}

static bool is_set(channel_t *channel, int state) {
    return atomic_load((_Atomic char *)channel->ring.start + state);
}

/* The error for a peer that has closed or died, None for one that lives, or NULL. */
static PyObject *peer_error(channel_t *channel) {
    return PyObject_CallMethod((PyObject *)channel, "_peer_error", NULL);
}

static PyObject *take_spilled(channel_t *channel, double seconds) {
    unsigned long long offset = channel->ring.marker[SPILL_OFFSET], size = channel->ring.marker[SPILL_SIZE];
    uint64_t position = channel->ring.marker[SPILL_POSITION];
    Py_ssize_t count = (Py_ssize_t)channel->ring.marker[SPILL_FRAMES];
    PyObject *frames = Py_NewRef(channel->spilled), *result = NULL;
    PyObject *memory = PyObject_CallMethod((PyObject *)channel, "_spill_at", "KK", offset, size);
    ring_t spill;
    Py_buffer view;
    if (memory && ring_borrow(&spill, &view, memory)) {
        bool is_whole = read_spilled(&spill, frames, position, count, seconds);
        PyObject *error = is_whole || PyErr_Occurred() ? NULL : peer_error(channel);
        /* The writer may have written the rest before it ended. */
        if (is_whole || (error && read_spilled(&spill, frames, position, count, 0))) {
            Py_CLEAR(channel->spilled);
            result = Py_NewRef(frames);
        } else if (!PyErr_Occurred()) {
            if (error == Py_None) result = Py_NewRef(Py_None);
            else raise_error(Py_NewRef(error));
        }
        Py_XDECREF(error);
        PyBuffer_Release(&view);
    }
    Py_XDECREF(memory);
    Py_DECREF(frames);
    return result;
}

static PyObject *take_mapped(channel_t *channel, double seconds) {
    if (channel->spilled) return take_spilled(channel, seconds);
    ring_t ring = ring_of(channel);
    if (!has_message(&ring, is_set(channel, WRITER_CLOSED) ? 0 : seconds)) {
        PyObject *error = peer_error(channel);
        if (!error || error == Py_None) return error;
        if (!has_message(&ring, 0)) return raise_error(error), NULL;
        Py_DECREF(error); /* it wrote before it ended */
    }
    PyObject *frames = read_frames(&ring), *first = frames ? PyList_GetItem(frames, 0) : NULL;
    if (first && PyByteArray_Size(first)) return frames;

    PyObject *marker = first ? PyList_GetItem(frames, 1) : NULL;
    if (marker && PyByteArray_Size(marker) != sizeof channel->ring.marker)
        PyErr_SetString(PyExc_ValueError, "the ring holds neither a message nor a marker");
    else if (marker) {
        memcpy(channel->ring.marker, PyByteArray_AsString(marker), sizeof channel->ring.marker);
        channel->spilled = PyList_New(0);
    }
    Py_XDECREF(frames);
    return channel->spilled ? take_spilled(channel, seconds) : NULL;
}

/* Writes a marker to the ring and the message to the spill ring, or nothing if either is full. */
static int put_spilled(channel_t *channel, frames_t *frames, uint64_t size, double seconds) {
    PyObject *memory, *place = PyObject_CallMethod((PyObject *)channel, "_spill_for", "K", (unsigned long long)size);
    unsigned long long marker[4];
    ring_t ring = ring_of(channel), spill;
    Py_buffer view;
    int outcome = -1;
    if (place && PyArg_ParseTuple(place, "KKO", &marker[SPILL_OFFSET], &marker[SPILL_SIZE], &memory) &&
        ring_borrow(&spill, &view, memory)) {
        marker[SPILL_POSITION] = counter_value(&spill.header->written), marker[SPILL_FRAMES] = frames->count;
        frames_t mark = {.few = {{.buf = marker}, {.buf = marker, .len = sizeof marker}}, .count = 2};
        mark.items = mark.few;
        outcome = has_room(&ring, message_bytes(&mark), seconds) && has_room(&spill, size, seconds);
        if (outcome) write_frames(&ring, &mark, UINT64_MAX), write_frames(&spill, frames, SPILL_PIECE);
        PyBuffer_Release(&view);
    }
    Py_XDECREF(place);
    return outcome;
}

static int put_mapped(channel_t *channel, frames_t *frames, double seconds) {
    if (is_set(channel, READER_CLOSED)) return channel_raise(channel, "_left"), -1;
    ring_t ring = ring_of(channel);
    uint64_t size = message_bytes(frames);
    int outcome;
    if (size > ring.capacity) {
        outcome = put_spilled(channel, frames, size, seconds);
    } else {
        outcome = counter_value(&ring.header->written) + size <= channel->ring.consumed + ring.capacity;
        if (!outcome) {
            outcome = has_room(&ring, size, seconds);
            channel->ring.consumed = counter_value(&ring.header->consumed);
        }
        if (outcome) write_frames(&ring, frames, UINT64_MAX);
    }
    if (outcome) return outcome;
    PyObject *error = peer_error(channel);
    if (error != Py_None) return raise_error(error), -1;
    Py_DECREF(error);
    return 0;
}

/* These two keep the memory mapped while they wait, since another thread may close the end. */
static PyObject *take(channel_t *channel, double seconds, bool Py_UNUSED(is_urgent)) {
    PyObject *memory = Py_NewRef(channel->memory), *frames = take_mapped(channel, seconds);
    Py_DECREF(memory);
    return frames;
}

static int put(channel_t *channel, frames_t *frames, double seconds) {
    PyObject *memory = Py_NewRef(channel->memory);
    int outcome = put_mapped(channel, frames, seconds);
    Py_DECREF(memory);
    return outcome;
}

static void detach(channel_t *channel) {
    atomic_store((_Atomic char *)channel->ring.start + (channel->ops->put ? WRITER_CLOSED : READER_CLOSED), 1);
    channel->ops = NULL;
    counter_wake(&ring_of(channel).header->written);
    counter_wake(&ring_of(channel).header->consumed);
    Py_CLEAR(channel->spilled);
    Py_CLEAR(channel->memory);
}

PyObject *attach_ring(channel_t *channel, PyObject *const *args, Py_ssize_t nargs) {
    static const channel_ops_t reader = {take, NULL, detach}, writer = {NULL, put, detach};
    Py_buffer view;
    if (!has_arity(nargs, 2) || !borrow(&view, args[0], RING_OFFSET)) return NULL;
    channel->ring = (ring_end_t){.start = view.buf, .size = (uint64_t)view.len};
    PyBuffer_Release(&view);
    if (!(channel->memory = PyMemoryView_FromObject(args[0]))) return NULL;
    channel->ops = args[1] == Py_True ? &writer : &reader;
    Py_RETURN_NONE;
}
