/* The functions that Python sees. `_native.pyi` documents them. */
#pragma once
#include <Python.h>
#include <stdbool.h>

#define FASTCALL(name) \
    PyObject *name(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t nargs)

/* Function `name` is defined as `FASTCALL(py_name)`, and module.c exports it. */
#define FOR_EACH_FUNCTION(X)                                                                  \
    X(load_zeromq) X(set_codec) X(encode) X(decode) X(run_steps)                              \
    X(reduce) X(memory_at) X(copy_uncached) X(die_with_parent) X(now)

#define DECLARE(name) FASTCALL(py_##name);
FOR_EACH_FUNCTION(DECLARE)

/* Adds what the communicators use. Returns nonzero on an error. */
int add_collectives(PyObject *module);
/* Likewise for the classes of the channels, and of a graph's driver. */
int add_channels(PyObject *module);
int add_driver(PyObject *module);

static inline bool has_arity(Py_ssize_t given, Py_ssize_t wanted) {
    if (given != wanted) PyErr_Format(PyExc_TypeError, "expected %zd arguments", wanted);
    return given == wanted;
}
