"""Packing weights into the panels that the native kernels read. `native/ops.h` has the layouts."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rankwise.serve._kernels import _native
from rankwise.serve._kernels._native import GROUP, PANEL
from rankwise.serve._kernels.cpu.tape import Field
from rankwise.serve._kernels.memory import bytes_of
from rankwise.serve._kernels.quantized import Coding, Quantized, Rows, Weight, dequantize, touched

# As in `native/ops.h`. Bytes are FP8's.
TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.uint8: 3}
INTEGER = 4
_FP8_FACTOR = 256  # the kernels read a code as that much smaller
_MOST_THREADS = 4  # more would only wait for the reader, each holding a piece
_ROWS_AT_A_TIME = 32 * PANEL

Allocate = Callable[[Sequence[int], torch.dtype], Tensor]


@dataclass(frozen=True)
class MatrixSegment:
    """Consecutive outputs that are stored in one way, and which one op computes."""

    outputs: int
    bias: Tensor | None
    type: int
    panels: Tensor | None = None
    first: int = 0
    scales: Tensor | None = None
    span: int = 0
    integers: tuple[Field, ...] = ()  # the fields of one `integers_t`, or of two


@dataclass(frozen=True)
class PackedMatrix:
    segments: list[MatrixSegment]
    inputs: int
    memory: list[Tensor]  # all that packing allocated, in order

    @property
    def outputs(self) -> int:
        return sum(segment.outputs for segment in self.segments)


@dataclass(frozen=True)
class PackedExperts:
    matrices: list[tuple[MatrixSegment, MatrixSegment]]  # each one's gate and up, and its down
    memory: list[Tensor]


def float_panels(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A small matrix, in memory of its own."""
    panels = torch.zeros(padded(len(weight)) // PANEL, weight.shape[1], PANEL, dtype=dtype)
    _pack(panels, 0, weight)
    return panels


def padded(size: int, step: int = PANEL) -> int:
    return size + -size % step


class Packer:
    """Packs one matrix. Other threads write its pieces, while the caller reads the next ones."""

    def __init__(self, allocate: Allocate, dtype: torch.dtype | None, threads: int) -> None:
        """Floats are stored as `dtype` or, without one, as they are."""
        self._allocate, self._dtype = allocate, dtype
        self._memory: list[Tensor] = []
        self._threads = min(threads, _MOST_THREADS)
        self._writers = ThreadPoolExecutor(self._threads)
        self._pending: deque[Future[None]] = deque()

    def _run(self, write: Callable[[], None]) -> None:
        self._pending.append(self._writers.submit(write))
        if len(self._pending) > self._threads:
            self._pending.popleft().result()

    def _finish(self) -> list[Tensor]:
        self._writers.shutdown()
        for each in self._pending:
            each.result()
        return self._memory

    def stacked(self, weights: Sequence[Weight], bias: Tensor | None) -> PackedMatrix:
        segments, done = [], 0
        for run in _runs(weights, self._dtype):
            outputs = sum(weight.shape[0] for weight in run)
            own_bias = None if bias is None else [bias[done : done + outputs]]
            segments.append(self._segment([run], own_bias, self._dtype))
            done += outputs
        return PackedMatrix(segments, weights[0].shape[1], self._finish())

    def gated(self, gate: Weight, up: Weight, biases: Sequence[Tensor] | None) -> PackedMatrix:
        return PackedMatrix([self._gated_segment(gate, up, biases)], gate.shape[1], self._finish())

    def experts(self, experts: Sequence[tuple[Weight, Weight, Weight]]) -> PackedExperts:
        """No expert's storage depends on another's, as ranks may hold different ones."""
        matrices = [
            (self._gated_segment(gate, up, None), self._segment([[down]], None, self._dtype))
            for gate, up, down in experts
        ]
        return PackedExperts(matrices, self._finish())

    def _gated_segment(
        self, gate: Weight, up: Weight, biases: Sequence[Tensor] | None
    ) -> MatrixSegment:
        if _kernel_of(gate) != _kernel_of(up):  # no quantiser does this unless it is told to
            return self._segment([[dequantize(gate)], [dequantize(up)]], biases, None)
        return self._segment([[gate], [up]], biases, self._dtype)

    def _segment(
        self,
        sides: Sequence[Sequence[Weight]],
        biases: Sequence[Tensor] | None,
        dtype: torch.dtype | None,
    ) -> MatrixSegment:
        """One tile computes all sides, each a stack of weights, so each has a part of a panel."""
        first, outputs = sides[0][0], sum(weight.shape[0] for weight in sides[0])
        bias = None
        if biases is not None:
            bias = self._side_by_side([[each[:, None]] for each in biases], torch.float32)
        if isinstance(first, Tensor):
            floats = [[each for each in side if isinstance(each, Tensor)] for side in sides]
            is_mixed = any(each.dtype != first.dtype for side in floats for each in side)
            dtype = dtype or (torch.float32 if is_mixed else first.dtype)
            return MatrixSegment(outputs, bias, TYPES[dtype], self._side_by_side(floats, dtype))
        stacks = [[each for each in side if isinstance(each, Quantized)] for side in sides]
        start, span = first.inputs.start, first.format.span
        if first.format.coding == Coding.FP8:
            panels, scales = self._fp8(stacks, outputs)
            return MatrixSegment(outputs, bias, TYPES[torch.uint8], panels, start, scales, span)
        fields = self._integers(stacks, outputs)
        return MatrixSegment(outputs, bias, INTEGER, first=start, integers=fields)

    def _panels(self, outputs: int, depth: int, dtype: torch.dtype, sides: int = 1) -> Tensor:
        width = PANEL // sides
        self._memory.append(self._allocate((padded(outputs, width) // width, depth, PANEL), dtype))
        return self._memory[-1]

    def _side_by_side(self, sides: Sequence[Sequence[Tensor]], dtype: torch.dtype) -> Tensor:
        outputs = sum(len(weight) for weight in sides[0])
        panels = self._panels(outputs, sides[0][0].shape[1], dtype, len(sides))
        for part, side in zip(panels.chunk(len(sides), dim=2), sides, strict=True):
            done = 0
            for piece in (piece for weight in side for piece in weight.split(_ROWS_AT_A_TIME)):
                self._run(partial(_pack, part, done, piece))
                done += len(piece)
        return panels

    def _fp8(self, sides: Sequence[Sequence[Quantized]], outputs: int) -> tuple[Tensor, Tensor]:
        first, count = sides[0][0], len(sides)
        spans = len(touched(first.inputs, first.format.span))
        panels = self._panels(outputs, len(first.inputs), torch.uint8, count)
        scales = self._panels(outputs, spans, torch.float32, count)
        for index, side in enumerate(sides):
            done = 0
            for rows in (rows for weight in side for rows in weight.pieces()):
                codes = first.own_inputs(rows.codes)
                self._run(partial(_pack, panels.chunk(count, dim=2)[index], done, codes))
                _pack(scales.chunk(count, dim=2)[index], done, rows.scales.float() * _FP8_FACTOR)
                done += len(rows.codes)
        return panels, scales

    def _integers(self, sides: Sequence[Sequence[Quantized]], outputs: int) -> tuple[Field, ...]:
        """The sides' panels take turns, so that a gated layer too is read in one stream."""
        offsets = [0, *itertools.accumulate(_row_bytes(side[0]) * PANEL for side in sides)]
        panels = self._panels(outputs, offsets[-1] // PANEL, torch.uint8)
        fields: list[Field] = []
        for side, offset in zip(sides, offsets, strict=False):
            form, done = side[0].format, 0
            for rows in (rows for weight in side for rows in weight.pieces()):
                own = panels[done // PANEL : padded(done + len(rows.codes)) // PANEL]
                self._run(partial(_pack_integers, own, offset, side[0], rows))
                done += len(rows.codes)
            fields += [panels.view(-1)[offset:], offsets[-1], int(form.coding), form.zero]
            fields += [TYPES[form.scale_dtype], form.span, form.subscales]
            fields += [form.has_mins, form.has_submins]
        return tuple(fields)


def _row_bytes(weight: Quantized) -> int:
    form = weight.format
    group = GROUP * form.coding.bits // 8 + form.subscales + form.has_submins
    span = form.scale_dtype.itemsize * (1 + form.has_mins)
    return (
        len(touched(weight.inputs, GROUP)) * group + len(touched(weight.inputs, form.span)) * span
    )


def _pack_integers(panels: Tensor, offset: int, weight: Quantized, rows: Rows) -> None:
    form, groups = weight.format, touched(weight.inputs, GROUP)
    span = form.span // GROUP
    shape = (len(rows.codes), len(groups), form.coding.bits, span, groups.start % span)
    fields = (rows.codes, rows.scales, rows.mins, rows.subscales, rows.submins)
    arrays = [None if x is None else bytes_of(x) for x in fields]
    # The kernels go by the format, and so the bytes must be as many as it says.
    others = sum(each.size for each in arrays[1:] if each is not None)
    assert rows.codes.numel() * form.coding.bits // 8 + others == shape[0] * _row_bytes(weight)
    _native.pack_panels(panels.numpy(), offset, shape, *arrays)


def _kernel_of(weight: Weight) -> object:
    """Equal for two weights if one op can multiply by both."""
    if isinstance(weight, Tensor):
        return "floats"
    return weight.format.span if weight.format.coding == Coding.FP8 else "integers"


def _runs(weights: Sequence[Weight], dtype: torch.dtype | None) -> Iterator[list[Weight]]:
    """Neighbours that will be stored alike share a segment, if each starts a panel."""

    def storage_of(weight: Weight) -> object:
        return (dtype or weight.dtype) if isinstance(weight, Tensor) else weight.format

    run = [weights[0]]
    for weight in weights[1:]:
        if storage_of(weight) != storage_of(run[-1]) or run[-1].shape[0] % PANEL:
            yield run
            run = []
        run.append(weight)
    yield run


def _pack(panels: Tensor, first_row: int, weight: Tensor) -> None:
    """Writes the weight's rows along the last dimension of [panel, inputs, width], in place."""
    width = panels.shape[2]
    panels, (whole, rest) = panels[first_row // width :], divmod(len(weight), width)
    panels[:whole] = weight[: whole * width].unflatten(0, (whole, width)).transpose(1, 2)
    if rest:
        panels[whole, :, :rest] = weight[-rest:].T
