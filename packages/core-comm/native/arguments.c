#include "arguments.h"

#include "reduce.h"

/* The parts of DLPack 1 that are used here. Its C interface describes a tensor in one short call,
 * with no need for torch's headers. */
enum { DLPACK_MAJOR_VERSION = 1, DLPACK_CPU = 1 };

typedef struct {
    char *data;
    int32_t device_type, device_id, dimensions;
    uint8_t type_code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} dlpack_tensor_t;

typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *export_tensor, *import_tensor;
    int (*describe)(void *tensor, dlpack_tensor_t *description);
} dlpack_api_t;

static struct {
    const dlpack_api_t *dlpack; /* NULL if this torch has none: then no call qualifies */
    PyObject *owner, *tensor_type, *parameter_type, *op_type, *dtype_codes, *is_neg, *dtype_name;
} torch;

bool learn_tensor_api(PyObject *api) {
    if (torch.owner) return true;
    PyObject *capsule;
    if (!PyArg_ParseTuple(api, "OOOOO!OU", &capsule, &torch.tensor_type, &torch.parameter_type, &torch.op_type,
                          &PyDict_Type, &torch.dtype_codes, &torch.is_neg, &torch.dtype_name))
        return false;
    torch.owner = Py_NewRef(api);
    if (!PyCapsule_IsValid(capsule, "dlpack_exchange_api")) return true;
    const dlpack_api_t *dlpack = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (dlpack->major == DLPACK_MAJOR_VERSION && dlpack->describe) torch.dlpack = dlpack;
    return true;
}

typedef struct {
    char *data;
    size_t count, element_bytes;
    int type;
} buffer_t;

static bool is_contiguous(const dlpack_tensor_t *tensor, size_t *count) {
    bool is_dense = true;
    int64_t elements = 1;
    for (int index = tensor->dimensions; index--; elements *= tensor->shape[index])
        is_dense &= !tensor->strides || tensor->shape[index] == 1 || tensor->strides[index] == elements;
    *count = (size_t)elements;
    return is_dense;
}

static bool read_buffer(PyObject *tensor, buffer_t *buffer) {
    PyObject *type = (PyObject *)Py_TYPE(tensor);
    if (!torch.dlpack || (type != torch.tensor_type && type != torch.parameter_type)) return false;
    dlpack_tensor_t described;
    if (torch.dlpack->describe(tensor, &described)) return PyErr_Clear(), false;
    if (described.device_type != DLPACK_CPU || !described.data || !is_contiguous(&described, &buffer->count))
        return false;
    buffer->data = described.data + described.byte_offset, buffer->element_bytes = described.bits / 8u;

    /* DLPack doesn't tell of a lazy negation, and gives some dtypes one code. */
    PyObject *is_neg = PyObject_CallFunctionObjArgs(torch.is_neg, tensor, NULL);
    PyObject *dtype = is_neg == Py_False ? PyObject_GetAttr(tensor, torch.dtype_name) : NULL;
    PyObject *code = dtype ? PyDict_GetItemWithError(torch.dtype_codes, dtype) : NULL;
    Py_XDECREF(is_neg), Py_XDECREF(dtype);
    buffer->type = code ? (int)PyLong_AsLong(code) : 0;
    return code;
}

int plain_rank(PyObject *number, int size) {
    int overflow;
    long rank = PyLong_CheckExact(number) ? PyLong_AsLongAndOverflow(number, &overflow) : -1;
    return rank >= 0 && rank < size ? (int)rank : -1;
}

/* The rule of `overlaps_unsafely` in checks.py. */
static bool may_overlap(long kind, const buffer_t *send, const buffer_t *recv, size_t rank) {
    size_t send_bytes = send->count * send->element_bytes, recv_bytes = recv->count * recv->element_bytes;
    if (send->data + send_bytes <= recv->data || recv->data + recv_bytes <= send->data) return true;
    if (kind == REDUCESCATTER) return recv->data == send->data + rank * recv_bytes;
    if (kind == ALLGATHER) return send->data == recv->data + rank * send_bytes;
    return kind != ALLTOALL && send->data == recv->data;
}

bool plain_collective(operation_t *op, long kind, PyObject *send, PyObject *recv, PyObject *reduce_op,
                      PyObject *root, int rank, int size) {
    *op = (operation_t){.call.kind = (uint16_t)kind, .element_bytes = 1};
    if (kind == BARRIER) return true;
    buffer_t from, to;
    int root_rank = plain_rank(root, size);
    if (kind < 0 || kind > ALLTOALL || root_rank < 0 || !read_buffer(send, &from)) return false;
    if (recv == send) to = from;
    else if (!read_buffer(recv, &to)) return false;

    size_t sent_parts = kind == REDUCESCATTER || kind == ALLTOALL ? (size_t)size : 1;
    size_t received_parts = kind == ALLGATHER || kind == ALLTOALL ? (size_t)size : 1;
    size_t count = from.count / sent_parts;
    if (from.type != to.type || from.count != count * sent_parts || to.count != count * received_parts ||
        !may_overlap(kind, &from, &to, (size_t)rank))
        return false;
    long code = 0;
    if (kind <= REDUCE &&
        ((PyObject *)Py_TYPE(reduce_op) != torch.op_type || !can_reduce(from.type, code = PyLong_AsLong(reduce_op))))
        return false;
    op->call = (call_t){count, 0, (uint32_t)root_rank, (uint16_t)kind, (uint8_t)from.type, (uint8_t)code};
    op->element_bytes = from.element_bytes, op->send = from.data, op->recv = to.data;
    return true;
}

bool plain_message(operation_t *op, long kind, PyObject *tensor) {
    buffer_t buffer;
    if ((kind != SEND && kind != RECV) || !read_buffer(tensor, &buffer)) return false;
    call_t call = {.count = buffer.count, .kind = (uint16_t)kind, .type = (uint8_t)buffer.type};
    *op = (operation_t){call, call, buffer.element_bytes, buffer.data, buffer.data, NULL};
    return true;
}
