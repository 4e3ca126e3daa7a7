/* The functions that Python sees. `_native.pyi` documents them. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <string.h>

#include "ops.h"

typedef struct {
    pool_t *pool;
    runner_t run_op;
} machine_t;

static runner_t runner_named(const char *name) {
#if defined(__x86_64__)
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (!strcmp(name, "avx512")) return avx2 && __builtin_cpu_supports("avx512f") ? run_op_avx512 : NULL;
    if (!strcmp(name, "avx2")) return avx2 ? run_op_avx2 : NULL;
#endif
    return strcmp(name, "portable") ? NULL : run_op_portable;
}

static PyObject *can_run(PyObject *module, PyObject *args) {
    (void)module;
    const char *name;
    return PyArg_ParseTuple(args, "s", &name) ? PyBool_FromLong(runner_named(name) != NULL) : NULL;
}

static void close_machine(PyObject *capsule) {
    machine_t *machine = PyCapsule_GetPointer(capsule, NULL);
    if (machine->pool) pool_destroy(machine->pool);
    PyMem_Free(machine);
}

static PyObject *open_machine(PyObject *module, PyObject *args) {
    (void)module;
    const char *name;
    int threads;
    if (!PyArg_ParseTuple(args, "si", &name, &threads)) return NULL;
    if (threads < 1 || !runner_named(name))
        return PyErr_Format(PyExc_ValueError, "can't run %s on %d threads here", name, threads);
    machine_t *machine = PyMem_Calloc(1, sizeof *machine);
    if (!machine) return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(machine, NULL, close_machine);
    if (!capsule) {
        PyMem_Free(machine);
        return NULL;
    }
    machine->run_op = runner_named(name);
    if (!(machine->pool = pool_create(threads))) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_CLEAR(capsule);
    }
    return capsule;
}

static PyObject *run(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *capsule;
    const char *ops, *tokens, *chunks, *blocks;
    Py_ssize_t ops_size, rows, chunks_size, unused;
    if (!PyArg_ParseTuple(args, "Oy#(ny#y#y#)", &capsule, &ops, &ops_size, &rows, &tokens, &unused,
                          &chunks, &chunks_size, &blocks, &unused))
        return NULL;
    machine_t *machine = PyCapsule_GetPointer(capsule, NULL);
    if (!machine) return NULL;
    batch_t batch = {rows, chunks_size / (Py_ssize_t)sizeof(chunk_t), (const int32_t *)tokens,
                     (const int32_t *)blocks, (const chunk_t *)chunks};
    Py_BEGIN_ALLOW_THREADS
    for (size_t index = 0; rows > 0 && index < (size_t)ops_size / sizeof(op_t); index++)
        machine->run_op(machine->pool, (const op_t *)ops + index, &batch);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"can_run", can_run, METH_VARARGS, NULL},
    {"open_machine", open_machine, METH_VARARGS, NULL},
    {"run", run, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native",
                                        .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntMacro(module, PANEL) || PyModule_AddIntMacro(module, ATTENTION_ROWS) ||
                   PyModule_AddIntConstant(module, "OP_BYTES", sizeof(op_t))))
        Py_CLEAR(module);
    return module;
}
