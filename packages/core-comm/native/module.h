/* The functions that Python sees. `_native.pyi` documents them. */
#pragma once
#include <Python.h>
#include <stdbool.h>

#define FASTCALL(name) PyObject *name(PyObject *module, PyObject *const *args, Py_ssize_t nargs)

FASTCALL(py_ring_write);
FASTCALL(py_ring_read);
FASTCALL(py_ring_read_onto);
FASTCALL(py_ring_spill);
FASTCALL(py_ring_read_spilled);
FASTCALL(py_ring_has_room);
FASTCALL(py_ring_has_message);
FASTCALL(py_ring_wake);
FASTCALL(py_group_open);
FASTCALL(py_group_wake);
FASTCALL(py_group_calls);
FASTCALL(py_collective);
FASTCALL(py_reduce);
FASTCALL(py_now);

static inline bool has_arity(Py_ssize_t given, Py_ssize_t wanted) {
    if (given != wanted) PyErr_Format(PyExc_TypeError, "expected %zd arguments", wanted);
    return given == wanted;
}
