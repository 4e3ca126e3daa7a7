/* The driver's side of a compiled graph: sending each execution's inputs, and reading its outputs.
 *
 * A signal handler can run only where this code calls Python, or waits. At those points the state
 * says exactly what has been done, so that any thread can carry on from there. */
#include "channel.h"
#include "codec.h"

#include <math.h>

/* A socket looks full for a moment whenever ZeroMQ's thread is behind. So a sender that waits for
 * a result instead comes back soon at first, and then less and less often. */
static const double FIRST_DRAIN_SECONDS = 1e-3;

typedef struct {
    PyObject_HEAD
    PyObject *collector, *messages, *outcomes, *waiters;
    unsigned long long number;
    char is_done, is_buffered, is_delegated, is_cancelled;
} execution_t;

typedef struct {
    PyObject_HEAD
    PyObject *writers, *readers, *failure;
    unsigned long long submitted;
} ends_t;

/* What a sender and a receiver both are. */
typedef struct {
    PyObject_HEAD
    PyObject *ends, *pending, *is_owned, *acquire, *release;
    PyObject *execution_class, *collector, *unread; /* a sender has these if it takes plain calls */
    PyObject *unsent, *inputs; /* a sender's execution under way, and a message for each writer */
    Py_ssize_t sent;           /* how many of those have gone */
    double pause;
    char has_lone_output; /* a receiver's result is its one output, and not a list */
} side_t;

static PyTypeObject *execution_type, *ends_type;
static PyObject *append_name, *popleft_name;

DEFINE_GC(execution, waiters)
DEFINE_GC(ends, failure)
DEFINE_GC(side, inputs)

static bool fill_execution(execution_t *self, PyObject *collector) {
    self->collector = Py_NewRef(collector);
    return (self->messages = PyList_New(0)) && (self->outcomes = PyList_New(0)) && (self->waiters = PyList_New(0));
}

static int execution_init(execution_t *self, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *collector = PyTuple_GetItem(args, 0);
    execution_clear((PyObject *)self);
    return collector && fill_execution(self, collector) ? 0 : -1;
}

static int side_init(side_t *self, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *ends, *pending, *lock;
    if (!PyArg_ParseTuple(args, "O!OOd", ends_type, &ends, &pending, &lock, &self->pause)) return -1;
    side_clear((PyObject *)self);
    self->ends = Py_NewRef(ends), self->pending = Py_NewRef(pending);
    return (self->is_owned = PyObject_GetAttrString(lock, "_is_owned")) &&
           (self->acquire = PyObject_GetAttrString(lock, "acquire")) &&
           (self->release = PyObject_GetAttrString(lock, "release")) ? 0 : -1;
}

static bool has_failed(side_t *self) {
    PyObject *failure = ((ends_t *)self->ends)->failure;
    return failure && failure != Py_None;
}

/* For a call that returns a bool: 1 or 0, or -1 if it raised. */
static int answer_of(PyObject *result) { return succeeded(result) ? result == Py_True : -1; }

/* 1 if it took the lock, 0 if another thread has it, and -1 on an error. */
static int lock(side_t *self, bool waits) {
    int is_nested = answer_of(PyObject_CallNoArgs(self->is_owned));
    if (is_nested > 0) raise_error(PyObject_CallMethod((PyObject *)self, "_reentered", NULL));
    if (is_nested) return -1;
    return answer_of(PyObject_CallFunctionObjArgs(self->acquire, waits ? NULL : Py_False, NULL));
}

/* The channel at `index`, or NULL. Teardown replaces the list, so the caller holds a reference. */
static channel_t *channel_at(PyObject *channels, Py_ssize_t index) {
    PyObject *channel = PyList_GetItem(channels, index);
    return channel && is_a(channel, channel_type) ? (channel_t *)Py_NewRef(channel) : NULL;
}

/* Tries to send the next message, for at most a pause. The outcome is as `channel_put`'s. */
static int send_next(side_t *self, uint64_t number, double drain_seconds) {
    channel_t *writer = channel_at(((ends_t *)self->ends)->writers, self->sent);
    PyObject *frames = writer ? Py_XNewRef(PyList_GetItem(self->inputs, self->sent)) : NULL;
    int outcome = frames ? channel_put(writer, frames, &number, 0) : -1, has_drained = 0;
    /* Actors can't take input while their results have nowhere to go. */
    if (!outcome && !(has_drained = answer_of(PyObject_CallMethod((PyObject *)self, "_drain", "d", drain_seconds))))
        outcome = channel_put(writer, frames, &number, self->pause);
    if (outcome < 0) {
        PyObject *error = catch_error();
        if (succeeded(PyObject_CallMethod((PyObject *)self, "_put_failed", "OOn", error, self->inputs, self->sent)))
            outcome = 0;
        Py_DECREF(error);
    }
    Py_XDECREF(frames);
    Py_XDECREF((PyObject *)writer);
    return has_drained < 0 || (!outcome && PyErr_CheckSignals()) ? -1 : outcome;
}

/* An execution that has reached one actor must reach all, so after an error it stays `unsent`. */
static bool send_rest(side_t *self) {
    execution_t *execution = (execution_t *)self->unsent;
    Py_ssize_t count = PyList_Size(self->inputs);
    int outcome = 0;
    double drain_seconds = FIRST_DRAIN_SECONDS;
    while (outcome >= 0 && self->sent < count && !has_failed(self) && (self->sent || !execution->is_cancelled)) {
        outcome = send_next(self, execution->number, drain_seconds);
        self->sent += outcome > 0;
        drain_seconds = fmin(2 * drain_seconds, self->pause);
    }
    if (outcome < 0 && self->sent) return false;
    if (self->sent == count) {
        if (!succeeded(PyObject_CallMethodObjArgs(self->pending, append_name, execution, NULL))) return false;
        ((ends_t *)self->ends)->submitted++;
    }
    Py_CLEAR(self->inputs);
    Py_CLEAR(self->unsent);
    return outcome >= 0;
}

static bool send_execution(side_t *self, PyObject *execution, PyObject *inputs) {
    if (lock(self, true) < 0) return false;
    bool is_sent = !self->unsent || send_rest(self);
    if (is_sent && execution != Py_None) {
        ((execution_t *)execution)->number = ((ends_t *)self->ends)->submitted;
        self->unsent = Py_NewRef(execution), self->inputs = Py_NewRef(inputs), self->sent = 0;
        is_sent = send_rest(self);
    }
    release_lock(self->release);
    return is_sent;
}

static PyObject *py_send(side_t *self, PyObject *const *args, Py_ssize_t nargs) {
    bool is_valid = has_arity(nargs, 2) && (args[0] == Py_None || is_a(args[0], execution_type)) && is_a(args[1], &PyList_Type);
    return is_valid && send_execution(self, args[0], args[1]) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_allow_plain(side_t *self, PyObject *args) {
    PyObject *class, *collector, *unread;
    if (!PyArg_ParseTuple(args, "O!OO!", &PyType_Type, &class, &collector, &PyDict_Type, &unread)) return NULL;
    if (self->execution_class || !PyType_IsSubtype((PyTypeObject *)class, execution_type))
        return PyErr_Format(PyExc_TypeError, "expected one call, with a subclass of %R", execution_type);
    self->execution_class = Py_NewRef(class), self->collector = Py_NewRef(collector), self->unread = Py_NewRef(unread);
    Py_RETURN_NONE;
}

/* One message goes whole or not at all, so an error leaves nothing for the caller to finish. */
static PyObject *py_send_plain(side_t *self, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arity(nargs, 2) || !is_a(args[0], &PyTuple_Type) || !is_a(args[1], &PyDict_Type)) return NULL;
    if (!self->execution_class || PyTuple_Size(args[0]) != 1 || PyDict_Size(args[1]) ||
        !is_atom(PyTuple_GetItem(args[0], 0)) || has_failed(self) || PyDict_Size(self->unread))
        Py_RETURN_NONE;
    PyObject *frames = encode(PyTuple_GetItem(args[0], 0)), *inputs = frames ? PyList_New(1) : NULL;
    if (inputs) PyList_SetItem(inputs, 0, Py_NewRef(frames));
    PyObject *execution = inputs ? PyType_GenericAlloc((PyTypeObject *)self->execution_class, 0) : NULL;
    if (execution && !(fill_execution((execution_t *)execution, self->collector) && send_execution(self, execution, inputs)))
        Py_CLEAR(execution);
    Py_XDECREF(inputs);
    Py_XDECREF(frames);
    return execution;
}

/* 1 once all outputs are in `messages`, 0 if a pause ran out or the graph failed, or -1. */
static int read_outputs(side_t *self, uint64_t number, PyObject *messages, double pause) {
    ends_t *ends = (ends_t *)self->ends;
    for (Py_ssize_t index; !has_failed(self);) {
        if ((index = PyList_Size(messages)) >= PyList_Size(ends->readers)) return PyErr_Occurred() ? -1 : 1;
        channel_t *reader = channel_at(ends->readers, index);
        PyObject *frames = reader ? channel_take(reader, number, pause) : NULL;
        int outcome = !frames ? -1 : frames != Py_None;
        if (frames == Py_False)
            outcome = succeeded(PyObject_CallMethod((PyObject *)self, "_out_of_step", "OK", reader, (unsigned long long)number)) - 1;
        else if (outcome > 0 && PyList_Append(messages, frames)) outcome = -1;
        Py_XDECREF(frames);
        Py_XDECREF((PyObject *)reader);
        if (outcome <= 0) return outcome;
    }
    return 0;
}

/* Decoding an atom runs no user's code, so a lone one is decoded here, which saves Python's loop. */
static bool decode_lone_atom(execution_t *execution, PyObject *messages) {
    if (PyList_Size(messages) != 1 || !holds_atom(PyList_GetItem(messages, 0))) return true;
    PyObject *value = decode(PyList_GetItem(messages, 0)), *outcome = value ? PyTuple_Pack(2, value, Py_None) : NULL;
    Py_XDECREF(value);
    bool is_kept = outcome && !PyList_Append(execution->outcomes, outcome);
    Py_XDECREF(outcome);
    if (is_kept) Py_DECREF(execution->messages), execution->messages = Py_NewRef(Py_None);
    return is_kept;
}

/* Finishes the oldest execution. The outcome is as `read_outputs`'s. */
static int finish(side_t *self, execution_t *execution, bool is_wanted, double pause) {
    if (!execution->is_done && execution->messages && execution->messages != Py_None) {
        PyObject *messages = Py_NewRef(execution->messages);
        int outcome = read_outputs(self, execution->number, messages, pause);
        if (outcome > 0 && !is_wanted && !succeeded(PyObject_CallMethod((PyObject *)self, "_buffer", "OO", execution, messages)))
            outcome = -1;
        if (outcome > 0 && is_wanted && self->has_lone_output && !execution->is_buffered &&
            !decode_lone_atom(execution, messages))
            outcome = -1;
        Py_DECREF(messages);
        if (outcome <= 0) return outcome;
    }
    execution->is_done = true;
    if (execution->is_delegated && !succeeded(PyObject_CallMethod((PyObject *)self, "_finish", "O", execution))) return -1;
    return succeeded(PyObject_CallMethodObjArgs(self->pending, popleft_name, NULL)) ? 1 : -1;
}

static PyObject *py_collect(side_t *self, PyObject *const *args, Py_ssize_t nargs) {
    if (!has_arity(nargs, 3) || (args[1] != Py_None && !is_a(args[1], execution_type))) return NULL;
    double pause = PyFloat_AsDouble(args[0]);
    int outcome = PyErr_Occurred() ? -1 : lock(self, args[2] == Py_True);
    if (outcome <= 0) return outcome ? NULL : Py_NewRef(Py_None);
    bool is_done = args[1] != Py_None && ((execution_t *)args[1])->is_done;
    if (!is_done && !has_failed(self) && PyObject_Size(self->pending)) {
        PyObject *oldest = PySequence_GetItem(self->pending, 0);
        /* The receiver thread, which waits for the lock, reads for a caller who may never come. */
        bool is_wanted = oldest == args[1] && args[2] != Py_True;
        outcome = oldest && is_a(oldest, execution_type) ? finish(self, (execution_t *)oldest, is_wanted, pause) : -1;
        Py_XDECREF(oldest);
        /* Under the lock, so that a handler that uses the graph is refused on any kind of edge. */
        if (!outcome && PyErr_CheckSignals()) outcome = -1;
    }
    release_lock(self->release);
    return outcome < 0 ? NULL : PyBool_FromLong(outcome);
}

int add_driver(PyObject *module) {
    static PyMemberDef execution_members[] = {
        MEMBER(execution, collector, T_OBJECT_EX, "_collector"), MEMBER(execution, messages, T_OBJECT_EX, "_messages"),
        MEMBER(execution, outcomes, T_OBJECT_EX, "_outcomes"), MEMBER(execution, waiters, T_OBJECT_EX, "_waiters"),
        MEMBER(execution, is_done, T_BOOL, "_done"), MEMBER(execution, is_buffered, T_BOOL, "_is_buffered"),
        MEMBER(execution, is_delegated, T_BOOL, "_is_delegated"), MEMBER(execution, is_cancelled, T_BOOL, "_is_cancelled"), {0}};
    static PyMemberDef ends_members[] = {
        MEMBER(ends, writers, T_OBJECT_EX, "writers"), MEMBER(ends, readers, T_OBJECT_EX, "readers"),
        MEMBER(ends, failure, T_OBJECT_EX, "failure"), MEMBER(ends, submitted, T_ULONGLONG, "submitted"), {0}};
    static PyMemberDef sender_members[] = {{"unsent", T_OBJECT, offsetof(side_t, unsent), READONLY, NULL}, {0}};
    static PyMemberDef receiver_members[] = {MEMBER(side, has_lone_output, T_BOOL, "has_lone_output"), {0}};
    static PyMethodDef sender_methods[] = {FAST_METHOD("send", py_send), FAST_METHOD("send_plain", py_send_plain),
                                           {"allow_plain", (PyCFunction)py_allow_plain, METH_VARARGS, NULL}, {0}};
    static PyMethodDef receiver_methods[] = {FAST_METHOD("collect", py_collect), {0}};

    PyType_Slot execution[] = {GC_SLOTS(execution), {Py_tp_init, execution_init}, {Py_tp_members, execution_members}, {0}};
    PyType_Slot ends[] = {GC_SLOTS(ends), {Py_tp_members, ends_members}, {0}};
    PyType_Slot sender[] = {GC_SLOTS(side), {Py_tp_init, side_init}, {Py_tp_methods, sender_methods},
                            {Py_tp_members, sender_members}, {0}};
    PyType_Slot receiver[] = {GC_SLOTS(side), {Py_tp_init, side_init}, {Py_tp_methods, receiver_methods},
                              {Py_tp_members, receiver_members}, {0}};
    return !((append_name = PyUnicode_InternFromString("append")) &&
             (popleft_name = PyUnicode_InternFromString("popleft")) &&
             (execution_type = add_class(module, "rankwise.comm._native.Execution", sizeof(execution_t), execution)) &&
             (ends_type = add_class(module, "rankwise.comm._native.DriverEnds", sizeof(ends_t), ends)) &&
             add_class(module, "rankwise.comm._native.InputSender", sizeof(side_t), sender) &&
             add_class(module, "rankwise.comm._native.OutputReceiver", sizeof(side_t), receiver));
}
