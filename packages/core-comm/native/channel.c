#include "channel.h"

#include <string.h>

PyTypeObject *channel_type;

static void frames_release(frames_t *frames) {
    while (frames->count) PyBuffer_Release(&frames->items[--frames->count]);
    if (frames->items != frames->few) PyMem_Free(frames->items);
}

static bool frames_borrow(frames_t *frames, PyObject *list, uint64_t *number) {
    Py_ssize_t wanted = PyList_Size(list);
    if (wanted < 0) return false;
    frames->items = wanted <= FEW_FRAMES ? frames->few : PyMem_Calloc((size_t)wanted, sizeof(Py_buffer));
    if (!frames->items) return PyErr_NoMemory() != NULL;
    for (frames->count = 0; frames->count < (uint64_t)wanted; frames->count++) {
        PyObject *frame = PyList_GetItem(list, (Py_ssize_t)frames->count);
        if (!frame || PyObject_GetBuffer(frame, &frames->items[frames->count], PyBUF_SIMPLE)) {
            frames_release(frames);
            return false;
        }
    }
    frames->number = number;
    return true;
}

static PyObject *take(channel_t *channel, double seconds, bool is_urgent) {
    if (!channel->ops) return channel_raise(channel, "_closed"), NULL;
    if (!channel->ops->take) return PyErr_Format(PyExc_TypeError, "this end of the channel writes");
    PyObject *frames = channel->ops->take(channel, seconds, is_urgent);
    channel->count += frames && frames != Py_None;
    return frames;
}

PyObject *channel_take(channel_t *channel, uint64_t number, double seconds) {
    PyObject *frames = take(channel, seconds, true);
    if (!frames || frames == Py_None) return frames;
    PyObject *last = PyList_GetItem(frames, PyList_Size(frames) - 1);
    Py_ssize_t size = PyByteArray_Size(last) - (Py_ssize_t)sizeof number;
    if (size < 0 || memcmp(PyByteArray_AsString(last) + size, &number, sizeof number)) {
        Py_DECREF(frames);
        Py_RETURN_FALSE;
    }
    if (PyByteArray_Resize(last, size)) Py_CLEAR(frames);
    return frames;
}

int channel_put(channel_t *channel, PyObject *list, uint64_t *number, double seconds) {
    frames_t frames;
    if (!frames_borrow(&frames, list, number)) return -1;
    int outcome = -1;
    if (!channel->ops) channel_raise(channel, "_closed");
    else if (!channel->ops->put) PyErr_SetString(PyExc_TypeError, "this end of the channel reads");
    else if (!frames.count || !frames.items[0].len) /* which is how a marker or a goodbye starts */
        PyErr_SetString(PyExc_ValueError, "a message must start with a frame that is not empty");
    else outcome = channel->ops->put(channel, &frames, seconds);
    frames_release(&frames);
    channel->count += outcome > 0;
    return outcome;
}

static PyObject *py_take(channel_t *channel, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arity(nargs, 1)) return NULL;
    double seconds = PyFloat_AsDouble(args[0]);
    PyObject *frames = PyErr_Occurred() ? NULL : take(channel, seconds, false);
    if (frames == Py_None && PyErr_CheckSignals()) Py_CLEAR(frames);
    return frames;
}

static PyObject *py_put(channel_t *channel, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arity(nargs, 2)) return NULL;
    double seconds = PyFloat_AsDouble(args[1]);
    int outcome = PyErr_Occurred() ? -1 : channel_put(channel, args[0], NULL, seconds);
    return outcome < 0 ? NULL : PyBool_FromLong(outcome);
}

static PyObject *py_detach(channel_t *channel, PyObject *Py_UNUSED(none)) {
    if (channel->ops) channel->ops->detach(channel);
    Py_RETURN_NONE;
}

DEFINE_GC(channel, maybe_writer)

int add_channels(PyObject *module) {
    static PyMethodDef methods[] = {
        FAST_METHOD("take", py_take), FAST_METHOD("put", py_put),
        FAST_METHOD("_attach_ring", attach_ring), FAST_METHOD("_attach_socket", attach_socket),
        {"_detach", (PyCFunction)py_detach, METH_NOARGS, NULL}, {0}};
    static PyMemberDef members[] = {MEMBER(channel, count, T_ULONGLONG, "count"), {0}};
    PyType_Slot slots[] = {GC_SLOTS(channel), {Py_tp_methods, methods}, {Py_tp_members, members}, {0}};
    channel_type = add_class(module, "rankwise.comm._native.Channel", sizeof(channel_t), slots);
    return !channel_type;
}
