/* What the extension's classes share. Each is a base class: it holds the state that C changes, and
 * calls the methods of its Python subclass for whatever is rare. */
#pragma once
#include "module.h"

#include <stddef.h>
#include <structmember.h>

/* For `name_t`, whose references are the fields from its header up to and including `last`. */
#define DEFINE_GC(name, last)                                                           \
    static int name##_traverse(PyObject *self, visitproc visit, void *arg) {            \
        for (PyObject **field = (PyObject **)(self + 1); field <= &((name##_t *)self)->last; field++) \
            Py_VISIT(*field);                                                           \
        Py_VISIT(Py_TYPE(self));                                                        \
        return 0;                                                                       \
    }                                                                                   \
    static int name##_clear(PyObject *self) {                                           \
        for (PyObject **field = (PyObject **)(self + 1); field <= &((name##_t *)self)->last; field++) \
            Py_CLEAR(*field);                                                           \
        return 0;                                                                       \
    }                                                                                   \
    static void name##_dealloc(PyObject *self) {                                        \
        PyTypeObject *type = Py_TYPE(self);                                             \
        PyObject_GC_UnTrack(self);                                                      \
        name##_clear(self);                                                             \
        PyObject_GC_Del(self);                                                          \
        Py_DECREF(type);                                                                \
    }

#define GC_SLOTS(name) \
    {Py_tp_traverse, name##_traverse}, {Py_tp_clear, name##_clear}, {Py_tp_dealloc, name##_dealloc}

#define MEMBER(name, field, type, python_name) {python_name, type, offsetof(name##_t, field), 0, NULL}
#define FAST_METHOD(python_name, function) \
    {python_name, (PyCFunction)(void (*)(void))function, METH_FASTCALL, NULL}

/* `name` is a literal with the module's name in front. Returns NULL on an error. */
static inline PyTypeObject *add_class(PyObject *module, const char *name, size_t size, PyType_Slot *slots) {
    PyType_Spec spec = {name, (int)size, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots};
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(&spec);
    return type && !PyModule_AddType(module, type) ? type : NULL;
}

static inline bool is_a(PyObject *object, PyTypeObject *type) {
    if (object && PyObject_TypeCheck(object, type)) return true;
    PyErr_Format(PyExc_TypeError, "expected an instance of %R", type);
    return false;
}

/* Drops a call's result, and returns whether there was one. */
static inline bool succeeded(PyObject *result) {
    Py_XDECREF(result);
    return result != NULL;
}

/* Raises and drops `error`, which is NULL if making it raised. */
static inline void raise_error(PyObject *error) {
    if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
}

/* The exception being raised, with its traceback, as `except` would give it. */
static inline PyObject *catch_error(void) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return error;
}

/* Calls a lock's `release`, and leaves any exception that is being raised as it is. */
static inline void release_lock(PyObject *release) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    Py_XDECREF(PyObject_CallNoArgs(release));
    PyErr_Restore(type, error, traceback);
}
