#include "module.h"

#include <signal.h>
#include <sys/prctl.h>

#include "ring.h"

FASTCALL(py_memory_at) {
    if (!has_arity(nargs, 2)) return NULL;
    char *address = PyLong_AsVoidPtr(args[0]);
    Py_ssize_t size = PyLong_AsSsize_t(args[1]);
    if (PyErr_Occurred()) return NULL;
    if (size == 0) address = (char *)"";
    if (!address) return PyErr_Format(PyExc_ValueError, "the tensor has no memory of its own");
    return PyMemoryView_FromMemory(address, size, PyBUF_WRITE);
}

FASTCALL(py_die_with_parent) {
    (void)args;
    if (!has_arity(nargs, 0)) return NULL;
    if (prctl(PR_SET_PDEATHSIG, SIGKILL)) return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

#define METHOD(name) {#name, (PyCFunction)(void (*)(void))py_##name, METH_FASTCALL, NULL},

static PyMethodDef methods[] = {FOR_EACH_FUNCTION(METHOD){NULL, NULL, 0, NULL}};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native",
                                        .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntMacro(module, RING_HEADER_BYTES) || add_collectives(module) ||
                   add_channels(module) || add_driver(module)))
        Py_CLEAR(module);
    return module;
}
