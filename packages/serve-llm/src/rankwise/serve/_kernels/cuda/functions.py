# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Functions of float32 numbers that several kernels share. The interpreter has no libdevice."""

import triton
import triton.language as tl


@triton.jit
def sigmoid(x):
    small = tl.exp(-tl.abs(x))
    return tl.where(x < 0, small, 1.0) / (1.0 + small)


@triton.jit
def tanh(x):
    """Near zero by its series, where the difference would lose the digits that a cap scales up."""
    square = x * x
    series = x + x * square * (square * (2 / 15 - square * (17 / 315)) - 1 / 3)
    return tl.where(tl.abs(x) < 0.125, series, 2.0 * sigmoid(2.0 * x) - 1.0)


@triton.jit
def activated(x, ACTIVATION: tl.constexpr):
    """GELU's tanh form is a sigmoid too. The constant is twice the root of 2 / pi."""
    opening = 1.5957691216057308 * (x + 0.044715 * x * x * x) if ACTIVATION == "gelu" else x
    return x * sigmoid(opening)
