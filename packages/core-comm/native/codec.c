#include "codec.h"

#include <string.h>

/* An atom is one frame: a tag, and then its bytes. codec.py's tags are other letters. */
enum { NONE = 'n', BOOL = '?', INT = 'i', FLOAT = 'f', STR = 's', BYTES = 'b' };

static PyObject *encode_object, *decode_object;

FASTCALL(py_set_codec) {
    if (!has_arity(nargs, 2)) return NULL;
    encode_object = Py_NewRef(args[0]), decode_object = Py_NewRef(args[1]);
    Py_RETURN_NONE;
}

static PyObject *atom(char tag, const void *data, Py_ssize_t size) {
    PyObject *frame = PyBytes_FromStringAndSize(NULL, 1 + size), *frames = frame ? PyList_New(1) : NULL;
    if (!frames) {
        Py_XDECREF(frame);
        return NULL;
    }
    char *bytes = PyBytes_AsString(frame);
    bytes[0] = tag;
    memcpy(bytes + 1, data, (size_t)size);
    PyList_SetItem(frames, 0, frame);
    return frames;
}

bool is_atom(PyObject *value) {
    return value == Py_None || PyBool_Check(value) || PyBytes_CheckExact(value) || PyFloat_CheckExact(value) ||
           PyLong_CheckExact(value) || PyUnicode_CheckExact(value);
}

bool holds_atom(PyObject *frames) {
    PyObject *head = PyList_Size(frames) == 1 ? PyList_GetItem(frames, 0) : NULL;
    static const char tags[] = {NONE, BOOL, INT, FLOAT, STR, BYTES};
    return head && PyByteArray_CheckExact(head) && memchr(tags, PyByteArray_AsString(head)[0], sizeof tags);
}

PyObject *encode(PyObject *value) {
    if (value == Py_None) return atom(NONE, "", 0);
    if (PyBool_Check(value)) return atom(BOOL, &(char){value == Py_True}, 1);
    if (PyBytes_CheckExact(value)) return atom(BYTES, PyBytes_AsString(value), PyBytes_Size(value));
    if (PyFloat_CheckExact(value)) return atom(FLOAT, &(double){PyFloat_AsDouble(value)}, sizeof(double));
    if (PyLong_CheckExact(value)) {
        int overflows;
        long long number = PyLong_AsLongLongAndOverflow(value, &overflows);
        if (!overflows) return atom(INT, &number, sizeof number);
    } else if (PyUnicode_CheckExact(value)) {
        Py_ssize_t size;
        const char *text = PyUnicode_AsUTF8AndSize(value, &size);
        if (text) return atom(STR, text, size);
        PyErr_Clear(); /* it has a lone surrogate, which pickle can carry */
    }
    return PyObject_CallFunctionObjArgs(encode_object, value, NULL);
}

PyObject *decode(PyObject *frames) {
    PyObject *head = PySequence_GetItem(frames, 0), *value;
    Py_buffer view;
    bool is_buffer = head && !PyObject_GetBuffer(head, &view, PyBUF_SIMPLE);
    Py_XDECREF(head);
    if (!is_buffer) return NULL;

    char tag = view.len ? *(char *)view.buf : 0, *data = (char *)view.buf + 1;
    Py_ssize_t size = view.len - 1;
    union { long long integer; double real; } number = {0};
    if (size == sizeof number) memcpy(&number, data, sizeof number);
    if (tag == BYTES) value = PyBytes_FromStringAndSize(data, size);
    else if (tag == STR) value = PyUnicode_FromStringAndSize(data, size);
    else if (tag == INT && size == sizeof number) value = PyLong_FromLongLong(number.integer);
    else if (tag == FLOAT && size == sizeof number) value = PyFloat_FromDouble(number.real);
    else if (tag == BOOL && size == 1) value = PyBool_FromLong(*data);
    else if (tag == NONE) value = Py_NewRef(Py_None);
    else value = PyObject_CallFunctionObjArgs(decode_object, frames, NULL);
    PyBuffer_Release(&view);
    return value;
}

FASTCALL(py_encode) { return has_arity(nargs, 1) ? encode(args[0]) : NULL; }
FASTCALL(py_decode) { return has_arity(nargs, 1) ? decode(args[0]) : NULL; }
