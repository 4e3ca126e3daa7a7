"""Quantised weights in one form, whichever file they came from.

A weight is scale * subscale * (code - zero) - min * submin, less the terms that its format lacks.
"""

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from rankwise.serve._kernels._native import GROUP, PANEL

# Enough to make up for Python's calls, and few enough to add little to the memory of loading.
_WEIGHTS_AT_A_TIME = 2**22
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Coding(enum.IntEnum):
    """As in `native/ops.h`. A NONLINEAR4 code stands for 128 more than an entry of a table."""

    INT4, INT5, INT6, INT8, NONLINEAR4, FP8 = range(6)

    @property
    def bits(self) -> int:
        return (4, 5, 6, 8, 4, 8)[self]


@dataclass(frozen=True)
class Format:
    coding: Coding
    zero: int
    span: int  # inputs that share a scale and a min: a multiple of GROUP
    scale_dtype: torch.dtype = torch.float16
    subscales: int = 0  # in a group: two for INT6, and otherwise at most one
    has_mins: bool = False
    has_submins: bool = False  # without mins, the scales stand in for them


@dataclass(frozen=True)
class Rows:
    """Some rows of a matrix, in whole groups and spans."""

    codes: Tensor  # uint8, by input
    scales: Tensor  # by span
    mins: Tensor | None = None  # by span
    subscales: Tensor | None = None  # int8, by group or half of one
    submins: Tensor | None = None  # int8, by group


@dataclass(frozen=True)
class Quantized:
    """Part of a matrix, which is read a few rows at a time."""

    format: Format
    outputs: range
    inputs: range
    read: Callable[[range], Rows]  # those outputs, in the groups and spans that `inputs` touch

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.outputs), len(self.inputs)

    def pieces(self) -> Iterator[Rows]:
        """All but the last have whole panels."""
        step = max(1, _WEIGHTS_AT_A_TIME // len(self.inputs) // PANEL) * PANEL
        for start in range(0, len(self.outputs), step):
            yield self.read(self.outputs[start : start + step])

    def own_inputs(self, by_input: Tensor) -> Tensor:
        """Drops the rest of the first and the last group."""
        return by_input.narrow(1, self.inputs.start % GROUP, len(self.inputs))


Weight = Tensor | Quantized  # [outputs, inputs], as in a checkpoint


def touched(inputs: range, size: int) -> range:
    """The groups or spans, of `size` inputs each, that have some of `inputs`."""
    return range(inputs.start // size, -(-inputs.stop // size))


def dequantize(weight: Weight, into: Tensor | None = None) -> Tensor:
    """The weight's values, as float32 if it is quantised and `into` is not given."""
    if isinstance(weight, Tensor):
        return weight if into is None else into.copy_(weight)
    into, done = torch.empty(weight.shape) if into is None else into, 0
    for rows in weight.pieces():
        values = weight.own_inputs(_dequantize_rows(weight, rows))
        into[done : done + len(values)].copy_(values)
        done += len(values)
    return into


def _dequantize_rows(weight: Quantized, rows: Rows) -> Tensor:
    form = weight.format
    if form.coding == Coding.FP8:
        codes = rows.codes.view(torch.float8_e4m3fn).float()
    elif form.coding == Coding.NONLINEAR4:
        codes = torch.tensor(_NONLINEAR, dtype=torch.float32)[rows.codes.int()]
    else:
        codes = rows.codes.float() - form.zero
    groups = touched(weight.inputs, GROUP)
    spans = torch.tensor(groups) * GROUP // form.span - weight.inputs.start // form.span
    scales = factors = rows.scales.float()[:, spans]
    if rows.subscales is not None:
        factors = scales.repeat_interleave(form.subscales, dim=1) * rows.subscales
    values: Tensor = (codes.unflatten(1, (factors.shape[1], -1)) * factors[..., None]).flatten(1)
    if not (form.has_mins or form.has_submins):
        return values
    mins = scales if rows.mins is None else rows.mins.float()[:, spans]
    mins = mins if rows.submins is None else mins * rows.submins
    return values - mins.repeat_interleave(GROUP, dim=1)
