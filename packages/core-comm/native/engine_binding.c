/* An engine as Python holds it. `NativeEngine` in `_collectives/backends/native/engine.py` documents it. */
#define PY_SSIZE_T_CLEAN
#include "module.h"

#include <unistd.h>

#include "allreduce.h"
#include "arguments.h"
#include "engine.h"
#include "reduce.h"

enum { CLOSED = 1 << 30 };

typedef struct {
    PyObject_HEAD
    engine_t engine;
    allreduce_t allreduce;
    PyObject *owner;  /* a NativeTransport, which decides when a wait ends */
    PyObject *mapped; /* a list of the views of shared memory that the engine uses */
    double pause_seconds;
    /* The threads in the engine, plus CLOSED. The last to leave a closed engine frees it. */
    _Atomic unsigned users;
    _Atomic bool is_in_collective;
    _Atomic uint64_t finished;
    _Atomic double entered_at; /* when the latest collective began; kept only for roll calls, over TCP */
} handle_t;

#define METHOD(name) static PyObject *name(handle_t *self, PyObject *const *args, Py_ssize_t nargs)

static bool enter(handle_t *self) {
    unsigned users = self->users;
    while (!(users & CLOSED))
        if (atomic_compare_exchange_weak(&self->users, &users, users + 1)) return true;
    return false;
}

static void leave(handle_t *self) {
    if (atomic_fetch_sub(&self->users, 1) != CLOSED + 1) return;
    PyGILState_STATE gil = PyGILState_Ensure();
    engine_free(&self->engine);
    Py_CLEAR(self->mapped);
    PyGILState_Release(gil);
}

/* ---- Running an operation, without the GIL. Only pauses and failures take it. ---- */

typedef struct {
    waiter_t waiter; /* first, so that a waiter's address is its wait's */
    handle_t *handle;
    const call_t *call;
    double since; /* when the operation last advanced, by Python's clock */
} wait_t;

static PyObject *call_fields(const call_t *call) {
    return Py_BuildValue("iKiiI", call->kind, (unsigned long long)call->count, call->type, call->op, call->root);
}

static bool ask_python(waiter_t *waiter, pause_t reason, int peer) {
    wait_t *wait = (wait_t *)waiter;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *since = PyErr_CheckSignals() ? NULL : PyObject_CallMethod(
        wait->handle->owner, "on_pause", "NiiN", call_fields(wait->call), reason, peer,
        waiter->has_advanced ? Py_NewRef(Py_None) : PyFloat_FromDouble(wait->since));
    if (since) wait->since = PyFloat_AsDouble(since);
    Py_XDECREF(since);
    waiter->has_advanced = false;
    PyGILState_Release(gil);
    return since != NULL;
}

/* Calls a method of the owner that raises. It takes over `arguments`. */
static void raise_through(handle_t *self, const char *method, PyObject *arguments) {
    PyObject *result = arguments ? PyObject_CallMethod(self->owner, method, "O", arguments) : NULL;
    if (result) PyErr_Format(PyExc_SystemError, "%s() returned", method);
    Py_XDECREF(result), Py_XDECREF(arguments);
}

static void raise_mismatch(handle_t *self, const call_t *calls, const int *ranks, int count) {
    PyObject *rows = PyList_New(count);
    for (int index = 0; rows && index < count; index++) {
        PyObject *row = Py_BuildValue("iN", ranks ? ranks[index] : index, call_fields(calls + index));
        if (row) PyList_SetItem(rows, index, row);
        else Py_CLEAR(rows);
    }
    raise_through(self, "on_mismatch", rows ? Py_BuildValue("(N)", rows) : NULL);
}

/* Breaks the communicator with the exception that is set, and leaves it set. */
static void break_communicator(handle_t *self) {
    PyObject *type, *error, *trace;
    PyErr_Fetch(&type, &error, &trace);
    PyErr_NormalizeException(&type, &error, &trace);
    PyObject *result = PyObject_CallMethod(self->owner, "break_with", "(O)", error);
    if (result) PyErr_Restore(type, error, trace);
    else Py_XDECREF(type), Py_XDECREF(error), Py_XDECREF(trace);
    Py_XDECREF(result);
}

static bool all_have_digests(const engine_t *engine) {
    for (int rank = 0; rank < engine->size; rank++)
        if (!engine->calls[rank].digest) return false;
    return true;
}

/* `peer` is negative for a collective. GAVE_UP: the communicator is broken, and an exception set. */
static outcome_t run(handle_t *self, const operation_t *op, int peer) {
    engine_t *engine = &self->engine;
    wait_t wait = {{ask_python, self->pause_seconds, 0, true, 0}, self, &op->signature, 0};
    call_t pair[2] = {[1] = op->signature};
    bool is_open = enter(self), is_second = false;
    outcome_t outcome = GAVE_UP;
    if (is_open && peer < 0 && engine->world.scratch) self->entered_at = monotonic_seconds();
    if (is_open && peer >= 0) {
        outcome = engine_message(engine, peer, op, pair, &wait.waiter);
    } else if (is_open && !(is_second = atomic_exchange(&self->is_in_collective, true))) {
        outcome = engine_collective(engine, op, &wait.waiter);
        if (outcome != GAVE_UP) {
            atomic_store_explicit(&self->finished, self->finished + 1, memory_order_relaxed);
            atomic_store_explicit(&self->is_in_collective, false, memory_order_release);
        }
    }
    if (outcome == GAVE_UP || (outcome == DISAGREED && (peer >= 0 || !all_have_digests(engine)))) {
        PyGILState_STATE gil = PyGILState_Ensure();
        if (!is_open) raise_through(self, "on_closed", PyTuple_New(0));
        else if (is_second) raise_through(self, "on_second_thread", PyTuple_New(0));
        else if (outcome == DISAGREED && peer >= 0) raise_mismatch(self, pair, (int[]){peer, engine->rank}, 2);
        else if (outcome == DISAGREED) raise_mismatch(self, engine->calls, NULL, engine->size);
        break_communicator(self);
        PyGILState_Release(gil);
        outcome = GAVE_UP;
    }
    if (is_open) leave(self);
    return outcome;
}

static PyObject *run_from_python(handle_t *self, const operation_t *op, int peer) {
    outcome_t outcome;
    Py_BEGIN_ALLOW_THREADS
    outcome = run(self, op, peer);
    Py_END_ALLOW_THREADS
    return outcome == GAVE_UP ? NULL : PyBool_FromLong(outcome == DONE);
}

static PyObject *unqualified(void) { return PyErr_Occurred() ? NULL : Py_NewRef(Py_None); }

METHOD(collective) {
    if (!has_arity(nargs, 6)) return NULL;
    long kind = PyLong_AsLong(args[0]);
    uint64_t digest = PyLong_AsUnsignedLongLong(args[5]);
    engine_t *engine = &self->engine;
    operation_t op;
    if (PyErr_Occurred() || !plain_collective(&op, kind, args[1], args[2], args[3], args[4], engine->rank, engine->size))
        return unqualified();
    op.call.digest = digest, op.signature = op.call;
    return run_from_python(self, &op, -1);
}

METHOD(message) {
    if (!has_arity(nargs, 3)) return NULL;
    int peer = plain_rank(args[2], self->engine.size);
    operation_t op;
    if (peer < 0 || peer == self->engine.rank || !plain_message(&op, PyLong_AsLong(args[0]), args[1]))
        return unqualified();
    return run_from_python(self, &op, peer);
}

static PyObject *run_raw(handle_t *self, PyObject *args) {
    call_t call;
    unsigned long long count, digest, send, recv;
    Py_ssize_t element_bytes, slices_bytes;
    const char *slices;
    int peer, size = self->engine.size;
    if (!PyArg_ParseTuple(args, "(HKBBI)KnKKz#i", &call.kind, &count, &call.type, &call.op, &call.root, &digest,
                          &element_bytes, &send, &recv, &slices, &slices_bytes, &peer))
        return NULL;
    call.count = count, call.digest = digest;
    if (size && (call.kind > RECV || (call.kind >= SEND) != (peer >= 0) || peer >= size || call.root >= (unsigned)size ||
                 element_bytes < 1 || (call.kind <= REDUCE && !can_reduce(call.type, call.op)) ||
                 (slices && (size_t)slices_bytes != sizeof(peer_slice_t) * (size_t)size)))
        return PyErr_Format(PyExc_ValueError, "no such operation");
    if (count && !slices && (!send || !recv)) return PyErr_Format(PyExc_ValueError, "the tensor has no memory of its own");
    operation_t op = {call, call, (size_t)element_bytes, (char *)send, (char *)recv, (const peer_slice_t *)slices};
    if (call.kind > BARRIER && call.kind < SEND) op.call.kind = ALLGATHER;
    return run_from_python(self, &op, peer);
}

_Static_assert((int)ALLREDUCE_F32 == F32 && (int)ALLREDUCE_F64 == F64, "the capsule's types are the engine's");

static bool sum(allreduce_t *allreduce, void *data, size_t count, int type) {
    call_t call = {.count = count, .kind = ALLREDUCE, .type = (uint8_t)type, .op = OP_SUM};
    operation_t op = {call, call, type == F64 ? sizeof(double) : sizeof(float), data, data, NULL};
    return run((handle_t *)((char *)allreduce - offsetof(handle_t, allreduce)), &op, -1) == DONE;
}

static void release_capsule(PyObject *capsule) { Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule)); }

static PyObject *allreduce_capsule(handle_t *self, PyObject *Py_UNUSED(args)) {
    PyObject *capsule = PyCapsule_New(&self->allreduce, ALLREDUCE_CAPSULE, release_capsule);
    if (capsule) PyCapsule_SetContext(capsule, Py_NewRef((PyObject *)self));
    return capsule;
}

/* ---- Links, and the state that Python asks about. After `close` these do nothing. ---- */

/* The address of `memory`, which stays mapped until the engine is freed. */
static char *keep_mapped(handle_t *self, PyObject *memory, size_t *size) {
    PyObject *view = PyMemoryView_FromObject(memory);
    Py_buffer buffer;
    bool is_kept = view && !PyList_Append(self->mapped, view) && !PyObject_GetBuffer(view, &buffer, PyBUF_WRITABLE);
    Py_XDECREF(view);
    if (!is_kept) return NULL;
    char *address = buffer.buf;
    *size = (size_t)buffer.len;
    PyBuffer_Release(&buffer);
    return address;
}

/* The link, with the engine entered; or NULL if it is closed or there is no such link. */
static link_t *enter_link(handle_t *self, int lane, int peer) {
    if (lane < 0 || lane >= LANES || peer < 0 || peer >= self->engine.size || !enter(self)) return NULL;
    return self->engine.lanes[lane] + peer;
}

static PyObject *attach(handle_t *self, PyObject *args) {
    int lane, peer, socket = -1;
    PyObject *end;
    if (!PyArg_ParseTuple(args, "iiO", &lane, &peer, &end)) return NULL;
    if (PyLong_Check(end)) socket = (int)PyLong_AsLong(end);
    link_t *link = enter_link(self, lane, peer);
    size_t size;
    if (!link || link->is_attached) {
        if (socket >= 0) close(socket);
    } else if (socket >= 0) {
        link->socket = socket, link->is_attached = true;
    } else if ((link->ring = (ring_header_t *)keep_mapped(self, end, &size))) {
        link->capacity = size - RING_HEADER_BYTES, link->is_attached = true;
    }
    if (link) leave(self);
    return unqualified();
}

static PyObject *is_attached(handle_t *self, PyObject *args) {
    int lane, peer;
    if (!PyArg_ParseTuple(args, "ii", &lane, &peer)) return NULL;
    link_t *link = enter_link(self, lane, peer);
    bool answer = link && link->is_attached;
    if (link) leave(self);
    return PyBool_FromLong(answer);
}

static PyObject *incoming(handle_t *self, PyObject *args) {
    int peer;
    double seconds;
    if (!PyArg_ParseTuple(args, "id", &peer, &seconds)) return NULL;
    link_t *link = enter_link(self, INCOMING, peer);
    link_state_t state = LINK_ENDED;
    if (link && link->is_attached) {
        Py_BEGIN_ALLOW_THREADS
        state = link_state(link, seconds);
        Py_END_ALLOW_THREADS
    }
    if (link) leave(self);
    return PyLong_FromLong(state);
}

static PyObject *absent(handle_t *self, PyObject *Py_UNUSED(args)) {
    PyObject *ranks = PyList_New(0);
    if (!ranks || !enter(self)) return ranks;
    shm_group_t *group = &self->engine.local;
    for (int rank = 0; ranks && group->memory && rank < group->size; rank++) {
        if (counter_value(&shm_slot(group, rank, group->round)->round) >= group->round) continue;
        PyObject *number = PyLong_FromLong(group->ranks[rank]);
        if (!number || PyList_Append(ranks, number)) Py_CLEAR(ranks);
        Py_XDECREF(number);
    }
    leave(self);
    return ranks;
}

static PyObject *position(handle_t *self, PyObject *Py_UNUSED(args)) {
    PyObject *seconds = self->is_in_collective ? PyFloat_FromDouble(monotonic_seconds() - self->entered_at)
                                               : Py_NewRef(Py_None);
    return Py_BuildValue("KN", (unsigned long long)self->finished, seconds);
}

static PyObject *raise_alarm(handle_t *self, PyObject *Py_UNUSED(args)) {
    if (enter(self)) {
        shm_group_t *group = &self->engine.local;
        self->engine.is_alarmed = true;
        for (int slot = 0; group->memory && slot < 2 * group->size; slot++)
            counter_wake(&shm_slot(group, slot / 2, (uint64_t)slot)->round);
        leave(self);
    }
    Py_RETURN_NONE;
}

static PyObject *close_engine(handle_t *self, PyObject *Py_UNUSED(args)) {
    if (enter(self)) atomic_fetch_or(&self->users, CLOSED), leave(self);
    Py_RETURN_NONE;
}

static PyObject *close_sockets(handle_t *self, PyObject *args) {
    engine_close_sockets(&self->engine);
    return close_engine(self, args);
}

/* ---- The type. ---- */

static bool start(handle_t *self, int rank, const int *node_of, int size, PyObject *memory, bool uses_tcp) {
    int local_ranks = 0, nodes = 0;
    bool is_valid = rank >= 0 && rank < size && (uses_tcp || memory != Py_None);
    for (int each = 0; is_valid && each < size; each++) {
        is_valid = node_of[each] >= 0 && node_of[each] <= (uses_tcp ? nodes : 0);
        nodes += node_of[each] == nodes, local_ranks += node_of[each] == node_of[rank];
    }
    char *address = NULL;
    size_t bytes = 0;
    if (memory != Py_None) {
        if (local_ranks > MAX_LOCAL_RANKS)
            return PyErr_Format(PyExc_ValueError, "at most %d ranks can share a host", MAX_LOCAL_RANKS), false;
        if (!(address = keep_mapped(self, memory, &bytes))) return false;
        is_valid &= bytes >= GROUP_HEADER_BYTES + 2 * (size_t)local_ranks * sizeof(slot_t);
    }
    if (!is_valid) return PyErr_Format(PyExc_ValueError, "the ranks don't fit their nodes or memory"), false;
    return engine_init(&self->engine, rank, size, node_of, address, uses_tcp) || PyErr_NoMemory();
}

static PyObject *create(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *owner, *memory, *api;
    const char *node_of;
    Py_ssize_t node_bytes;
    int rank, uses_tcp;
    double pause_seconds;
    if (!PyArg_ParseTuple(args, "Oiy#OpdO!", &owner, &rank, &node_of, &node_bytes, &memory, &uses_tcp,
                          &pause_seconds, &PyTuple_Type, &api) || !learn_tensor_api(api))
        return NULL;
    handle_t *self = (handle_t *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->owner = Py_NewRef(owner), self->pause_seconds = pause_seconds, self->allreduce.sum = sum;
    if (!(self->mapped = PyList_New(0)) ||
        !start(self, rank, (const int *)node_of, (int)((size_t)node_bytes / sizeof(int)), memory, uses_tcp))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static int traverse(handle_t *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->owner);
    return 0;
}

static void destroy(handle_t *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    PyObject_GC_UnTrack(self);
    engine_free(&self->engine);
    Py_XDECREF(self->mapped), Py_XDECREF(self->owner);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

#define ENTRY(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags, NULL}

int add_collectives(PyObject *module) {
    static PyMethodDef methods[] = {
        ENTRY("collective", collective, METH_FASTCALL),
        ENTRY("message", message, METH_FASTCALL),
        ENTRY("run", run_raw, METH_VARARGS),
        ENTRY("allreduce_capsule", allreduce_capsule, METH_NOARGS),
        ENTRY("attach", attach, METH_VARARGS),
        ENTRY("is_attached", is_attached, METH_VARARGS),
        ENTRY("incoming", incoming, METH_VARARGS),
        ENTRY("absent", absent, METH_NOARGS),
        ENTRY("position", position, METH_NOARGS),
        ENTRY("raise_alarm", raise_alarm, METH_NOARGS),
        ENTRY("close", close_engine, METH_NOARGS),
        ENTRY("close_in_child", close_sockets, METH_NOARGS),
        {NULL, NULL, 0, NULL},
    };
    PyType_Slot slots[] = {{Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_traverse, traverse},
                           {Py_tp_methods, methods}, {0, NULL}};
    PyType_Spec spec = {"rankwise.comm._native.NativeEngine", sizeof(handle_t), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};
    PyObject *type = PyType_FromSpec(&spec);
    int failed = !type || PyModule_AddObjectRef(module, "NativeEngine", type) ||
                 PyModule_AddIntMacro(module, GROUP_HEADER_BYTES) ||
                 PyModule_AddIntConstant(module, "SLOT_BYTES", sizeof(slot_t));
    Py_XDECREF(type);
    return failed;
}
