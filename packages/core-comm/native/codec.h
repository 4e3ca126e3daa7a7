/* Values as lists of frames. Atoms are handled here, and all else by the functions of codec.py. */
#pragma once
#include "module.h"

PyObject *encode(PyObject *value);
PyObject *decode(PyObject *frames);

/* Whether the value encodes without running any of a user's code. */
bool is_atom(PyObject *value);
/* Whether a list of frames that was read decodes without running any Python. */
bool holds_atom(PyObject *frames);
