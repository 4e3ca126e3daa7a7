#include "module.h"

#include <string.h>

#include "ring.h"

/* Copies shorter than this take less time than handing over the GIL. */
enum { LONG_COPY = 32 * 1024, FEW_FRAMES = 8 };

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
    (void)module;
    if (!has_arity(nargs, 3)) return NULL;
    size_t size = PyLong_AsSize_t(args[1]);
    double seconds = PyFloat_AsDouble(args[2]);
    ring_t ring;
    if (PyErr_Occurred() || !ring_borrow(&ring, args[0])) return NULL;
    bool answer = has_room(&ring, size, seconds);
    PyBuffer_Release(&ring.memory);
    return PyBool_FromLong(answer);
}

static PyObject *write_frames(ring_t *ring, Py_buffer *frames, uint64_t count, double seconds) {
    uint64_t size = sizeof(uint64_t) * (1 + count);
    for (uint64_t i = 0; i < count; i++) size += (uint64_t)frames[i].len;
    if (size > ring->capacity) return PyLong_FromUnsignedLongLong(size);
    if (!has_room(ring, size, seconds)) Py_RETURN_FALSE;

    uint64_t position = counter_value(&ring->header->written);
    transfer(ring, &position, &count, sizeof count, true);
    for (uint64_t i = 0; i < count; i++) {
        uint64_t length = (uint64_t)frames[i].len;
        transfer(ring, &position, &length, sizeof length, true);
        transfer(ring, &position, frames[i].buf, length, true);
    }
    counter_raise(&ring->header->written, position);
    Py_RETURN_TRUE;
}

FASTCALL(py_ring_write) {
    (void)module;
    if (!has_arity(nargs, 3)) return NULL;
    Py_ssize_t count = PyList_Size(args[1]), held = 0;
    double seconds = PyFloat_AsDouble(args[2]);
    ring_t ring;
    if (PyErr_Occurred() || !ring_borrow(&ring, args[0])) return NULL;

    Py_buffer few[FEW_FRAMES];
    Py_buffer *frames = count <= FEW_FRAMES ? few : PyMem_Calloc((size_t)count, sizeof *frames);
    PyObject *result = frames ? NULL : PyErr_NoMemory();
    while (frames && held < count &&
           !PyObject_GetBuffer(PyList_GetItem(args[1], held), &frames[held], PyBUF_SIMPLE))
        held++;
    if (frames && held == count) result = write_frames(&ring, frames, (uint64_t)count, seconds);

    while (held--) PyBuffer_Release(&frames[held]);
    if (frames != few) PyMem_Free(frames);
    PyBuffer_Release(&ring.memory);
    return result;
}

static bool has_message(ring_t *ring, double seconds) {
    return reached(&ring->header->written, counter_value(&ring->header->consumed) + 1, seconds);
}

FASTCALL(py_ring_has_message) {
    (void)module;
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
    (void)module;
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

FASTCALL(py_ring_wake) {
    (void)module;
    ring_t ring;
    if (!has_arity(nargs, 1) || !ring_borrow(&ring, args[0])) return NULL;
    counter_wake(&ring.header->written);
    counter_wake(&ring.header->consumed);
    PyBuffer_Release(&ring.memory);
    Py_RETURN_NONE;
}
