#include "module.h"

#include <string.h>

#include "ring.h"

/* Copies shorter than this take less time than handing over the GIL. */
enum { LONG_COPY = 32 * 1024, FEW_FRAMES = 8, SPILL_PIECE = 256 * 1024 };

typedef struct {
    Py_buffer memory;
    ring_header_t *header;
    char *data;
    uint64_t capacity;
} ring_t;

static bool ring_borrow(ring_t *ring, PyObject *memory) {
    if (PyObject_GetBuffer(memory, &ring->memory, PyBUF_WRITABLE)) return false;
    if (ring->memory.len <= RING_HEADER_BYTES) {
        PyBuffer_Release(&ring->memory);
        PyErr_SetString(PyExc_ValueError, "the memory is too small for a ring");
        return false;
    }
    ring->header = ring->memory.buf;
    ring->data = (char *)ring->memory.buf + RING_HEADER_BYTES;
    ring->capacity = (uint64_t)ring->memory.len - RING_HEADER_BYTES;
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

FASTCALL(py_ring_has_room) {
    if (!has_arity(nargs, 3)) return NULL;
    size_t size = PyLong_AsSize_t(args[1]);
    double seconds = PyFloat_AsDouble(args[2]);
    ring_t ring;
    if (PyErr_Occurred() || !ring_borrow(&ring, args[0])) return NULL;
    bool answer = has_room(&ring, size, seconds);
    PyBuffer_Release(&ring.memory);
    return PyBool_FromLong(answer);
}

/* A list of Python's buffers, held for as long as they are read. */
typedef struct {
    Py_buffer few[FEW_FRAMES], *items;
    uint64_t count, message_bytes;
} frames_t;

static void frames_release(frames_t *frames) {
    while (frames->count) PyBuffer_Release(&frames->items[--frames->count]);
    if (frames->items != frames->few) PyMem_Free(frames->items);
}

static bool frames_borrow(frames_t *frames, PyObject *list) {
    Py_ssize_t wanted = PyList_Size(list);
    if (wanted < 0) return false;
    frames->items = wanted <= FEW_FRAMES ? frames->few : PyMem_Calloc((size_t)wanted, sizeof(Py_buffer));
    if (!frames->items) return PyErr_NoMemory() != NULL;
    frames->message_bytes = sizeof(uint64_t);
    for (frames->count = 0; frames->count < (uint64_t)wanted; frames->count++) {
        Py_buffer *item = &frames->items[frames->count];
        if (PyObject_GetBuffer(PyList_GetItem(list, (Py_ssize_t)frames->count), item, PyBUF_SIMPLE)) {
            frames_release(frames);
            return false;
        }
        frames->message_bytes += sizeof(uint64_t) + (uint64_t)item->len;
    }
    return true;
}

/* The ring must have room. What is copied so far is published after each `piece` of a frame. */
static void write_frames(ring_t *ring, frames_t *frames, uint64_t piece) {
    uint64_t position = counter_value(&ring->header->written);
    transfer(ring, &position, &frames->count, sizeof frames->count, true);
    for (uint64_t i = 0; i < frames->count; i++) {
        char *cursor = frames->items[i].buf;
        uint64_t length = (uint64_t)frames->items[i].len;
        transfer(ring, &position, &length, sizeof length, true);
        for (; length > piece; length -= piece, cursor += piece) {
            transfer(ring, &position, cursor, piece, true);
            counter_raise(&ring->header->written, position);
        }
        transfer(ring, &position, cursor, length, true);
    }
    counter_raise(&ring->header->written, position);
}

FASTCALL(py_ring_write) {
    if (!has_arity(nargs, 3)) return NULL;
    double seconds = PyFloat_AsDouble(args[2]);
    ring_t ring;
    if (PyErr_Occurred() || !ring_borrow(&ring, args[0])) return NULL;

    frames_t frames;
    PyObject *result = NULL;
    if (frames_borrow(&frames, args[1])) {
        bool fits = frames.message_bytes <= ring.capacity;
        bool is_written = fits && has_room(&ring, frames.message_bytes, seconds);
        if (is_written) write_frames(&ring, &frames, UINT64_MAX);
        result = fits ? PyBool_FromLong(is_written) : PyLong_FromUnsignedLongLong(frames.message_bytes);
        frames_release(&frames);
    }
    PyBuffer_Release(&ring.memory);
    return result;
}

/* One call, so that no exception can come between a marker and its message. */
FASTCALL(py_ring_spill) {
    if (!has_arity(nargs, 6)) return NULL;
    uint64_t marker[4] = {PyLong_AsSize_t(args[3]), PyLong_AsSize_t(args[4])};
    double seconds = PyFloat_AsDouble(args[5]);
    ring_t ring, spill;
    if (PyErr_Occurred() || !ring_borrow(&ring, args[0])) return NULL;

    frames_t frames;
    PyObject *result = NULL;
    if (ring_borrow(&spill, args[1])) {
        if (frames_borrow(&frames, args[2])) {
            marker[2] = counter_value(&spill.header->written), marker[3] = frames.count;
            frames_t mark = {.few = {{.buf = marker}, {.buf = marker, .len = sizeof marker}}, .count = 2};
            mark.items = mark.few;
            bool can = frames.message_bytes <= spill.capacity &&
                       has_room(&ring, 3 * sizeof(uint64_t) + sizeof marker, seconds) &&
                       has_room(&spill, frames.message_bytes, seconds);
            if (can) write_frames(&ring, &mark, UINT64_MAX), write_frames(&spill, &frames, SPILL_PIECE);
            result = PyBool_FromLong(can);
            frames_release(&frames);
        }
        PyBuffer_Release(&spill.memory);
    }
    PyBuffer_Release(&ring.memory);
    return result;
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

FASTCALL(py_ring_read_spilled) {
    if (!has_arity(nargs, 5)) return NULL;
    uint64_t position = PyLong_AsSize_t(args[2]);
    Py_ssize_t count = PyLong_AsSsize_t(args[3]);
    double seconds = PyFloat_AsDouble(args[4]);
    ring_t ring;
    if (PyErr_Occurred() || PyList_Size(args[1]) < 0 || !ring_borrow(&ring, args[0])) return NULL;
    bool is_whole = read_spilled(&ring, args[1], position, count, seconds);
    PyBuffer_Release(&ring.memory);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(is_whole);
}

static bool has_message(ring_t *ring, double seconds) {
    return reached(&ring->header->written, counter_value(&ring->header->consumed) + 1, seconds);
}

FASTCALL(py_ring_has_message) {
    if (!has_arity(nargs, 2)) return NULL;
    double seconds = PyFloat_AsDouble(args[1]);
    ring_t ring;
    if (PyErr_Occurred() || !ring_borrow(&ring, args[0])) return NULL;
    bool answer = has_message(&ring, seconds);
    PyBuffer_Release(&ring.memory);
    return PyBool_FromLong(answer);
}

static PyObject *read_frames(ring_t *ring, double seconds, PyObject *into, Py_buffer *target) {
    if (!has_message(ring, seconds)) Py_RETURN_NONE;

    uint64_t position = counter_value(&ring->header->consumed), count, length;
    transfer(ring, &position, &count, sizeof count, false);
    PyObject *frames = PyList_New((Py_ssize_t)count);
    for (uint64_t i = 0; frames && i < count; i++) {
        transfer(ring, &position, &length, sizeof length, false);
        bool in_place = target && i + 1 == count && length == (uint64_t)target->len;
        PyObject *frame = in_place ? Py_NewRef(into)
                                   : PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)length);
        if (!frame) {
            Py_DECREF(frames);
            return NULL;
        }
        transfer(ring, &position, in_place ? target->buf : PyByteArray_AsString(frame), length, false);
        PyList_SetItem(frames, (Py_ssize_t)i, frame);
    }
    if (frames) counter_raise(&ring->header->consumed, position);
    return frames;
}

FASTCALL(py_ring_read) {
    if (!has_arity(nargs, 3)) return NULL;
    double seconds = PyFloat_AsDouble(args[1]);
    ring_t ring;
    if (PyErr_Occurred() || !ring_borrow(&ring, args[0])) return NULL;

    PyObject *frames = NULL;
    Py_buffer target;
    if (args[2] == Py_None) {
        frames = read_frames(&ring, seconds, NULL, NULL);
    } else if (!PyObject_GetBuffer(args[2], &target, PyBUF_WRITABLE)) {
        frames = read_frames(&ring, seconds, args[2], &target);
        PyBuffer_Release(&target);
    }
    PyBuffer_Release(&ring.memory);
    return frames;
}

/* One call, so that no exception can come between reading a message and keeping it. */
FASTCALL(py_ring_read_onto) {
    if (!has_arity(nargs, 3)) return NULL;
    double seconds = PyFloat_AsDouble(args[1]);
    ring_t ring;
    if (PyErr_Occurred() || PyList_Size(args[2]) < 0 || !ring_borrow(&ring, args[0])) return NULL;
    PyObject *frames = read_frames(&ring, seconds, NULL, NULL);
    PyBuffer_Release(&ring.memory);
    if (frames && frames != Py_None && PyList_Append(args[2], frames)) Py_CLEAR(frames);
    return frames;
}

FASTCALL(py_ring_wake) {
    ring_t ring;
    if (!has_arity(nargs, 1) || !ring_borrow(&ring, args[0])) return NULL;
    counter_wake(&ring.header->written);
    counter_wake(&ring.header->consumed);
    PyBuffer_Release(&ring.memory);
    Py_RETURN_NONE;
}
