/* An actor's loop in a compiled graph: the same steps, over a list of slots, for each execution.
 *
 * An exception from a user's code or data becomes a failure, which flows on like any value. Any
 * other means that the graph is broken or stopped, and ends the loop. */
#include "channel.h"

#include <time.h>

#include "codec.h"

enum { READ, WRITE, COMPUTE, CALL };
/* If its input is always there and its methods are built in, the loop never lets go of the GIL. */
enum { EXECUTIONS_PER_TURN = 64 };

/* The objects are borrowed from the step's tuple, which runtime/graphs.py describes. */
typedef struct {
    int kind, carries_value;
    Py_ssize_t slot;
    PyObject *reader, *writers, *function, *args, *inputs, *origin, *then;
} step_t;

typedef struct {
    PyObject *hooks, *failure_type, *acquire, *release, *record, *slots;
    double pause;
    uint64_t execution;
} loop_t;

static bool parse(PyObject *tuple, step_t *step) {
    PyObject *kind = PyTuple_GetItem(tuple, 0);
    if (!kind) return false;
    switch (PyLong_AsLong(kind)) {
    case READ:
        return PyArg_ParseTuple(tuple, "iO!n", &step->kind, channel_type, &step->reader, &step->slot);
    case WRITE:
        if (!PyArg_ParseTuple(tuple, "iO!np", &step->kind, &PyTuple_Type, &step->writers, &step->slot,
                              &step->carries_value))
            return false;
        for (Py_ssize_t i = 0; i < PyTuple_Size(step->writers); i++)
            if (!is_a(PyTuple_GetItem(step->writers, i), channel_type)) return false;
        return true;
    case COMPUTE:
        return PyArg_ParseTuple(tuple, "iOOO!nOO", &step->kind, &step->function, &step->args, &PyTuple_Type,
                                &step->inputs, &step->slot, &step->origin, &step->then);
    default:
        return PyArg_ParseTuple(tuple, "iO", &step->kind, &step->function);
    }
}

/* What the hook of this name makes of the exception being raised. It may raise in turn. */
static PyObject *recover(loop_t *loop, const char *hook, PyObject *origin) {
    PyObject *error = catch_error(), *failure = PyObject_CallMethod(loop->hooks, hook, "OO", error, origin);
    Py_DECREF(error);
    return failure;
}

static bool keeps_waiting(loop_t *loop) {
    return succeeded(PyObject_CallMethod(loop->hooks, "check_stopped", NULL));
}

static bool is_failure(loop_t *loop, PyObject *value) { return (PyObject *)Py_TYPE(value) == loop->failure_type; }

/* Takes over `value`, which is NULL after an error. */
static bool store(loop_t *loop, Py_ssize_t slot, PyObject *value) {
    return value && !PyList_SetItem(loop->slots, slot, value);
}

static PyObject *slot_named(loop_t *loop, PyObject *indices, Py_ssize_t i) {
    return PyList_GetItem(loop->slots, PyLong_AsSsize_t(PyTuple_GetItem(indices, i)));
}

static bool run_read(loop_t *loop, step_t *step) {
    PyObject *frames;
    while ((frames = channel_take((channel_t *)step->reader, loop->execution, loop->pause)) == Py_None) {
        Py_DECREF(frames);
        if (!keeps_waiting(loop)) return false;
    }
    if (!frames) return false;
    PyObject *value = NULL;
    if (frames == Py_False) raise_error(PyObject_CallMethod(loop->hooks, "out_of_step", "O", step->reader));
    else if (!(value = decode(frames))) value = recover(loop, "failure", Py_None);
    Py_DECREF(frames);
    return store(loop, step->slot, value);
}

static PyObject *encode_failure(loop_t *loop, const char *hook) {
    PyObject *failure = recover(loop, hook, Py_None), *frames = failure ? encode(failure) : NULL;
    Py_XDECREF(failure);
    return frames;
}

static bool put(loop_t *loop, PyObject *writer, PyObject *frames) {
    int outcome;
    while (!(outcome = channel_put((channel_t *)writer, frames, &loop->execution, loop->pause)))
        if (!keeps_waiting(loop)) return false;
    return outcome > 0;
}

static bool run_write(loop_t *loop, step_t *step) {
    PyObject *value = PyList_GetItem(loop->slots, step->slot);
    if (!value) return false;
    PyObject *frames = encode(step->carries_value || is_failure(loop, value) ? value : Py_None);
    if (!frames && !(frames = encode_failure(loop, "failure"))) return false;
    bool is_sent = true;
    for (Py_ssize_t i = 0, count = PyTuple_Size(step->writers); is_sent && i < count; i++) {
        PyObject *writer = PyTuple_GetItem(step->writers, i);
        if (put(loop, writer, frames)) continue;
        PyObject *instead = encode_failure(loop, "failure_if_no_room");
        is_sent = instead && put(loop, writer, instead);
        Py_XDECREF(instead);
    }
    Py_DECREF(frames);
    return is_sent;
}

static PyObject *arguments_of(loop_t *loop, step_t *step) {
    if (step->args == Py_None) return PyTuple_Pack(1, loop->slots);
    Py_ssize_t count = PyTuple_Size(step->args);
    PyObject *arguments = PyTuple_New(count);
    for (Py_ssize_t i = 0; arguments && i < count; i++) {
        PyObject *value = slot_named(loop, step->args, i);
        if (value) PyTuple_SetItem(arguments, i, Py_NewRef(value));
        else Py_CLEAR(arguments);
    }
    return arguments;
}

/* The method's result, or the failure of an input or of the method. */
static PyObject *computed(loop_t *loop, step_t *step) {
    for (Py_ssize_t i = 0, count = PyTuple_Size(step->inputs); i < count; i++) {
        PyObject *input = slot_named(loop, step->inputs, i);
        if (!input || is_failure(loop, input)) return Py_XNewRef(input);
    }
    PyObject *arguments = arguments_of(loop, step), *result = NULL;
    if (arguments && succeeded(PyObject_CallNoArgs(loop->acquire))) {
        result = PyObject_Call(step->function, arguments, NULL);
        release_lock(loop->release);
        if (!result) result = recover(loop, "failure", step->origin);
    }
    Py_XDECREF(arguments);
    return result;
}

static bool call_on_slots(loop_t *loop, PyObject *function) {
    return succeeded(PyObject_CallFunctionObjArgs(function, loop->slots, NULL));
}

static bool run(loop_t *loop, step_t *step) {
    switch (step->kind) {
    case READ: return run_read(loop, step);
    case WRITE: return run_write(loop, step);
    case COMPUTE:
        return store(loop, step->slot, computed(loop, step)) && (step->then == Py_None || call_on_slots(loop, step->then));
    default: return call_on_slots(loop, step->function);
    }
}

static long long wall_nanoseconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return (long long)time.tv_sec * 1000000000 + time.tv_nsec;
}

static bool run_traced(loop_t *loop, step_t *step, Py_ssize_t index) {
    long long start = wall_nanoseconds();
    return run(loop, step) && succeeded(PyObject_CallFunction(
        loop->record, "nLLK", index, start, wall_nanoseconds() - start, (unsigned long long)loop->execution));
}

FASTCALL(py_run_steps) {
    if (!has_arity(nargs, 8)) return NULL;
    loop_t loop = {.hooks = args[2], .failure_type = args[3], .acquire = args[4], .release = args[5],
                   .record = args[6], .pause = PyFloat_AsDouble(args[7])};
    Py_ssize_t count = PyTuple_Size(args[0]);
    if (PyErr_Occurred()) return NULL;
    step_t *steps = PyMem_Calloc((size_t)count, sizeof *steps);
    if (!steps) return PyErr_NoMemory();
    bool is_running = true;
    for (Py_ssize_t i = 0; is_running && i < count; i++) is_running = parse(PyTuple_GetItem(args[0], i), &steps[i]);

    for (; is_running && (loop.slots = PyList_GetSlice(args[1], 0, PY_SSIZE_T_MAX)); loop.execution++) {
        for (Py_ssize_t i = 0; is_running && i < count; i++)
            is_running = loop.record == Py_None ? run(&loop, &steps[i]) : run_traced(&loop, &steps[i], i);
        Py_DECREF(loop.slots);
        if (loop.execution % EXECUTIONS_PER_TURN == 0) PyEval_RestoreThread(PyEval_SaveThread());
    }
    PyMem_Free(steps);
    return NULL;
}
