/* The checks of the common case: plain, contiguous CPU tensors that suit the call.
 *
 * They only say whether a call qualifies. Any other goes through `_collectives/checks.py`, which
 * gives the errors, and then comes back with raw addresses. */
#pragma once
#include "module.h"

#include "collective.h"

/* Python's objects that the checks compare with. See `_TENSOR_API` in `backends/native/engine.py`. */
bool learn_tensor_api(PyObject *api);

/* These fill in `op`, and return true if the call qualifies. After false, an exception may be set. */
bool plain_collective(operation_t *op, long kind, PyObject *send, PyObject *recv, PyObject *reduce_op,
                      PyObject *root, int rank, int size);
bool plain_message(operation_t *op, long kind, PyObject *tensor);

/* The rank that `number` names, or -1. */
int plain_rank(PyObject *number, int size);
