/* A group as Python holds it: a capsule that keeps the memory mapped. */
#include "module.h"

#include "group.h"
#include "reduce.h"

typedef struct {
    group_t group; /* first, so that a group's address is its handle's */
    Py_buffer memory;
    PyObject *on_wait; /* borrowed, and set only while an operation runs */
    PyThreadState *thread;
} handle_t;

static handle_t *unwrap(PyObject *capsule) { return PyCapsule_GetPointer(capsule, NULL); }

static void release(PyObject *capsule) {
    handle_t *handle = unwrap(capsule);
    PyBuffer_Release(&handle->memory);
    PyMem_Free(handle);
}

/* Calls `on_wait`, which knows the deadline and the peers' health, and raises to end the wait. */
static bool ask_python(group_t *group) {
    handle_t *handle = (handle_t *)group;
    PyEval_RestoreThread(handle->thread);
    PyObject *answer = PyErr_CheckSignals() ? NULL : PyObject_CallFunction(
        handle->on_wait, "K", (unsigned long long)group->round);
    Py_XDECREF(answer);
    handle->thread = PyEval_SaveThread();
    return answer != NULL;
}

FASTCALL(py_group_open) {
    if (!has_arity(nargs, 5)) return NULL;
    long rank = PyLong_AsLong(args[1]), size = PyLong_AsLong(args[2]);
    size_t slot_bytes = PyLong_AsSize_t(args[3]);
    double pause_seconds = PyFloat_AsDouble(args[4]);
    if (PyErr_Occurred()) return NULL;
    if (size > MAX_RANKS)
        return PyErr_Format(PyExc_ValueError, "at most %d ranks can share a host", MAX_RANKS);

    handle_t *handle = PyMem_Calloc(1, sizeof *handle);
    if (!handle) return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(handle, NULL, release);
    if (!capsule) {
        PyMem_Free(handle);
        return NULL;
    }
    if (PyObject_GetBuffer(args[0], &handle->memory, PyBUF_WRITABLE)) Py_CLEAR(capsule);
    else if (rank < 0 || rank >= size || slot_bytes % SLOT_HEADER_BYTES || slot_bytes < 64 * (size_t)size ||
             (size_t)handle->memory.len < GROUP_HEADER_BYTES + 2 * (size_t)size * (SLOT_HEADER_BYTES + slot_bytes)) {
        PyErr_SetString(PyExc_ValueError, "the group does not fit its memory");
        Py_CLEAR(capsule);
    } else {
        handle->group = (group_t){.memory = handle->memory.buf, .rank = (int)rank, .size = (int)size,
                                  .slot_bytes = slot_bytes, .keep_waiting = ask_python,
                                  .pause_seconds = pause_seconds};
    }
    return capsule;
}

FASTCALL(py_group_wake) {
    handle_t *handle = has_arity(nargs, 1) ? unwrap(args[0]) : NULL;
    if (!handle) return NULL;
    for (int slot = 0; slot < 2 * handle->group.size; slot++)
        counter_wake(&group_slot(&handle->group, slot / 2, (uint64_t)slot)->round);
    Py_RETURN_NONE;
}

FASTCALL(py_group_calls) {
    handle_t *handle = has_arity(nargs, 1) ? unwrap(args[0]) : NULL;
    if (!handle) return NULL;
    group_t *group = &handle->group;
    PyObject *calls = PyList_New(group->size);
    for (int rank = 0; calls && rank < group->size; rank++) {
        slot_t *slot = group_slot(group, rank, group->round);
        PyObject *call = counter_value(&slot->round) < group->round ? Py_NewRef(Py_None)
            : Py_BuildValue("iKiiI", slot->call.kind, (unsigned long long)slot->call.count,
                            slot->call.type, slot->call.op, slot->call.root);
        if (call) PyList_SetItem(calls, rank, call);
        else Py_CLEAR(calls);
    }
    return calls;
}

FASTCALL(py_collective) {
    handle_t *handle = has_arity(nargs, 11) ? unwrap(args[0]) : NULL;
    if (!handle) return NULL;
    group_t *group = &handle->group;
    long kind = PyLong_AsLong(args[2]);
    size_t count = PyLong_AsSize_t(args[3]);
    long type = PyLong_AsLong(args[4]), op = PyLong_AsLong(args[5]), root = PyLong_AsLong(args[6]);
    size_t element = PyLong_AsSize_t(args[7]);
    char *send = PyLong_AsVoidPtr(args[8]), *recv = PyLong_AsVoidPtr(args[9]);
    const peer_slice_t *slices = kind == ALLTOALL ? (const peer_slice_t *)PyBytes_AsString(args[10]) : NULL;
    if (PyErr_Occurred()) return NULL;
    if (kind < 0 || kind >= KIND_COUNT || root < 0 || root >= group->size || !element ||
        (kind <= REDUCE && !can_reduce(type, op)) ||
        (slices && (size_t)PyBytes_Size(args[10]) != sizeof *slices * (size_t)group->size))
        return PyErr_Format(PyExc_ValueError, "no such collective");
    if (count && !slices && (!send || !recv))
        return PyErr_Format(PyExc_ValueError, "the tensor has no memory of its own");
    if (handle->on_wait)
        return PyErr_Format(PyExc_RuntimeError, "two threads are in a collective on one "
                            "communicator; give each thread its own, from split()");

    group->call = (call_t){count, (uint32_t)root, (uint16_t)kind, (uint8_t)type, (uint8_t)op};
    handle->on_wait = args[1];
    handle->thread = PyEval_SaveThread();
    bool done = group_run(group, send, recv, element, slices);
    PyEval_RestoreThread(handle->thread);
    handle->on_wait = NULL;
    return PyErr_Occurred() ? NULL : PyBool_FromLong(done);
}

#define METHOD(name) {#name, (PyCFunction)(void (*)(void))py_##name, METH_FASTCALL, NULL},

int add_collectives(PyObject *module) {
    static PyMethodDef methods[] = {METHOD(group_open) METHOD(group_wake) METHOD(group_calls)
                                    METHOD(collective){NULL, NULL, 0, NULL}};
    return PyModule_AddFunctions(module, methods) || PyModule_AddIntMacro(module, GROUP_HEADER_BYTES) ||
           PyModule_AddIntMacro(module, SLOT_HEADER_BYTES);
}
