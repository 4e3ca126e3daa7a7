/* The functions that Python sees. `_native.pyi` documents them. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

#include "allreduce.h"
#include "codes.h"
#include "ops.h"

typedef struct {
    pool_t *pool;
    const kernels_t *kernels;
} machine_t;

static PyObject *can_run(PyObject *module, PyObject *args) {
    (void)module;
    const char *name;
    return PyArg_ParseTuple(args, "s", &name) ? PyBool_FromLong(kernels_named(name) != NULL) : NULL;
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
    if (threads < 1 || !kernels_named(name))
        return PyErr_Format(PyExc_ValueError, "can't run %s on %d threads here", name, threads);
    machine_t *machine = PyMem_Calloc(1, sizeof *machine);
    if (!machine) return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(machine, NULL, close_machine);
    if (!capsule) {
        PyMem_Free(machine);
        return NULL;
    }
    machine->kernels = kernels_named(name);
    if (!(machine->pool = pool_create(threads))) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_CLEAR(capsule);
    }
    return capsule;
}

/* False, with an exception set, if an all-reduce failed. */
static bool run_ops(const machine_t *machine, const op_t *ops, size_t count, const batch_t *batch, allreduce_t *group) {
    for (const op_t *op = ops; batch->rows > 0 && op < ops + count; op++) {
        const collective_t *sum = &op->collective;
        if (op->kind != ALLREDUCE) machine->kernels->run_op(machine->pool, op, batch);
        else if (!group->sum(group, sum->data, (size_t)(batch->rows * sum->width), (int)sum->type)) return false;
    }
    return true;
}

static PyObject *run(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *capsule, *group_capsule;
    const char *ops, *tokens, *chunks, *blocks;
    Py_ssize_t ops_size, rows, chunks_size, unused;
    if (!PyArg_ParseTuple(args, "Oy#(ny#y#y#)O", &capsule, &ops, &ops_size, &rows, &tokens, &unused,
                          &chunks, &chunks_size, &blocks, &unused, &group_capsule))
        return NULL;
    machine_t *machine = PyCapsule_GetPointer(capsule, NULL);
    if (!machine) return NULL;
    allreduce_t *group = NULL;
    if (group_capsule != Py_None && !(group = PyCapsule_GetPointer(group_capsule, ALLREDUCE_CAPSULE))) return NULL;
    batch_t batch = {rows, chunks_size / (Py_ssize_t)sizeof(chunk_t), (const int32_t *)tokens,
                     (const int32_t *)blocks, (const chunk_t *)chunks};
    bool finished;
    Py_BEGIN_ALLOW_THREADS
    finished = run_ops(machine, (const op_t *)ops, (size_t)ops_size / sizeof(op_t), &batch, group);
    Py_END_ALLOW_THREADS
    return finished ? Py_NewRef(Py_None) : NULL;
}

static PyObject *exponentiate(PyObject *module, PyObject *args) {
    (void)module;
    const char *name;
    Py_buffer floats;
    if (!PyArg_ParseTuple(args, "sw*", &name, &floats)) return NULL;
    const kernels_t *kernels = kernels_named(name);
    if (kernels) kernels->exponentials(floats.buf, floats.len / (Py_ssize_t)sizeof(float));
    PyBuffer_Release(&floats);
    return kernels ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "can't run %s here", name);
}

static buffer_t buffer_of(const Py_buffer *view) { return (buffer_t){view->buf, view->len}; }

static PyObject *release(Py_buffer *views, int count, bool fits) {
    while (count--) PyBuffer_Release(views + count);
    return fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "the buffers don't fit their format");
}

static PyObject *convert_blocks(PyObject *args, bool (*convert)(int64_t, buffer_t, buffer_t)) {
    long long type;
    Py_buffer views[2];
    if (!PyArg_ParseTuple(args, "Ly*w*", &type, views, views + 1)) return NULL;
    bool fits;
    Py_BEGIN_ALLOW_THREADS
    fits = convert(type, buffer_of(views), buffer_of(views + 1));
    Py_END_ALLOW_THREADS
    return release(views, 2, fits);
}

static PyObject *unpack(PyObject *module, PyObject *args) {
    (void)module;
    return convert_blocks(args, unpack_gguf);
}

static PyObject *quantize(PyObject *module, PyObject *args) {
    (void)module;
    return convert_blocks(args, quantize_gguf);
}

static PyObject *pack(PyObject *module, PyObject *args) {
    (void)module;
    packing_t job;
    Py_buffer views[6];
    if (!PyArg_ParseTuple(args, "w*L(LLLLL)z*z*z*z*z*", views, &job.offset, &job.rows, &job.groups, &job.bits,
                          &job.span_groups, &job.skipped, views + 1, views + 2, views + 3, views + 4, views + 5))
        return NULL;
    buffer_t *buffers[] = {&job.panels, &job.codes, &job.scales, &job.mins, &job.subscales, &job.submins};
    for (int index = 0; index < 6; index++) *buffers[index] = buffer_of(views + index);
    bool fits;
    Py_BEGIN_ALLOW_THREADS
    fits = pack_panels(&job);
    Py_END_ALLOW_THREADS
    return release(views, 6, fits);
}

static PyMethodDef methods[] = {
    {"can_run", can_run, METH_VARARGS, NULL},
    {"open_machine", open_machine, METH_VARARGS, NULL},
    {"run", run, METH_VARARGS, NULL},
    {"exponentiate", exponentiate, METH_VARARGS, NULL},
    {"pack_panels", pack, METH_VARARGS, NULL},
    {"unpack_gguf", unpack, METH_VARARGS, NULL},
    {"quantize_gguf", quantize, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native",
                                        .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntMacro(module, PANEL) || PyModule_AddIntMacro(module, ATTENTION_ROWS) ||
                   PyModule_AddIntMacro(module, GROUP) || PyModule_AddIntMacro(module, MOST_RANK) ||
                   PyModule_AddIntConstant(module, "ADAPTER_BYTES", sizeof(adapter_t)) ||
                   PyModule_AddIntConstant(module, "ACTIVATIONS_BYTES", sizeof(activations_t)) ||
                   PyModule_AddIntConstant(module, "OP_BYTES", sizeof(op_t))))
        Py_CLEAR(module);
    return module;
}
