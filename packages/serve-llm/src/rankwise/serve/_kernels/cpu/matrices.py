"""Packing weights into the panels that the native kernels read. `native/ops.h` has the layouts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rankwise.serve._kernels import _native
from rankwise.serve._kernels._native import GROUP, PANEL
from rankwise.serve._kernels.cpu.tape import Field
from rankwise.serve._kernels.quantized import Coding, Quantized, Weight, dequantize, touched

# As in `native/ops.h`. Bytes are FP8's.
TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.uint8: 3}
INTEGER = 4
_FP8_FACTOR = 256  # the kernels read a code as that much smaller

Allocate = Callable[[Sequence[int], torch.dtype], Tensor]


@dataclass(frozen=True)
class Segment:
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
    segments: list[Segment]
    inputs: int
    memory: list[Tensor]  # all that packing allocated, in order

    @property
    def outputs(self) -> int:
        return sum(segment.outputs for segment in self.segments)


def padded(size: int, step: int = PANEL) -> int:
    return size + -size % step


class Packer:
    """Packs one matrix."""

    def __init__(self, allocate: Allocate, dtype: torch.dtype | None) -> None:
        """Floats are stored as `dtype` or, without one, as they are."""
        self._allocate, self._dtype = allocate, dtype
        self._memory: list[Tensor] = []

    def stacked(self, weights: Sequence[Weight], bias: Tensor | None) -> PackedMatrix:
        segments, done = [], 0
        for run in _runs(weights):
            outputs = sum(weight.shape[0] for weight in run)
            own_bias = None if bias is None else [bias[done : done + outputs]]
            segments.append(self._segment([run], own_bias))
            done += outputs
        return PackedMatrix(segments, weights[0].shape[1], self._memory)

    def gated(self, gate: Weight, up: Weight, biases: Sequence[Tensor] | None) -> PackedMatrix:
        if _kernel_of(gate) != _kernel_of(up):  # no quantiser does this unless it is told to
            gate, up, self._dtype = dequantize(gate), dequantize(up), None
        return PackedMatrix([self._segment([[gate], [up]], biases)], gate.shape[1], self._memory)

    def _segment(
        self, sides: Sequence[Sequence[Weight]], biases: Sequence[Tensor] | None
    ) -> Segment:
        """One tile computes all sides, each a stack of weights, so each has a part of a panel."""
        first, outputs = sides[0][0], sum(weight.shape[0] for weight in sides[0])
        bias = None
        if biases is not None:
            bias = self._side_by_side([[each[:, None]] for each in biases], torch.float32)
        if isinstance(first, Tensor):
            floats = [[each for each in side if isinstance(each, Tensor)] for side in sides]
            is_mixed = any(each.dtype != first.dtype for side in floats for each in side)
            dtype = self._dtype or (torch.float32 if is_mixed else first.dtype)
            return Segment(outputs, bias, TYPES[dtype], self._side_by_side(floats, dtype))
        stacks = [[each for each in side if isinstance(each, Quantized)] for side in sides]
        start, span = first.inputs.start, first.format.span
        if first.format.coding == Coding.FP8:
            panels, scales = self._fp8(stacks, outputs)
            return Segment(outputs, bias, TYPES[torch.uint8], panels, start, scales, span)
        fields = tuple(field for stack in stacks for field in self._integers(stack, outputs))
        return Segment(outputs, bias, INTEGER, first=start, integers=fields)

    def _panels(self, outputs: int, depth: int, dtype: torch.dtype, sides: int = 1) -> Tensor:
        width = PANEL // sides
        self._memory.append(self._allocate((padded(outputs, width) // width, depth, PANEL), dtype))
        return self._memory[-1]

    def _side_by_side(self, sides: Sequence[Sequence[Tensor]], dtype: torch.dtype) -> Tensor:
        outputs = sum(len(weight) for weight in sides[0])
        panels = self._panels(outputs, sides[0][0].shape[1], dtype, len(sides))
        for part, side in zip(panels.chunk(len(sides), dim=2), sides, strict=True):
            _pack(part, 0, side[0] if len(side) == 1 else torch.cat(list(side)))
        return panels

    def _fp8(self, sides: Sequence[Sequence[Quantized]], outputs: int) -> tuple[Tensor, Tensor]:
        first, count = sides[0][0], len(sides)
        spans = len(touched(first.inputs, first.format.span))
        panels = self._panels(outputs, len(first.inputs), torch.uint8, count)
        scales = self._panels(outputs, spans, torch.float32, count)
        for index, side in enumerate(sides):
            done = 0
            for rows in (rows for weight in side for rows in weight.pieces()):
                _pack(panels.chunk(count, dim=2)[index], done, first.own_inputs(rows.codes))
                _pack(scales.chunk(count, dim=2)[index], done, rows.scales.float() * _FP8_FACTOR)
                done += len(rows.codes)
        return panels, scales

    def _integers(self, stack: Sequence[Quantized], outputs: int) -> tuple[Field, ...]:
        form, inputs = stack[0].format, stack[0].inputs
        groups, spans = len(touched(inputs, GROUP)), len(touched(inputs, form.span))
        codes = self._panels(outputs, groups * form.coding.bits * 4, torch.uint8)
        depths = {
            "scales": (spans, form.scale_dtype),
            "mins": (spans * form.has_mins, form.scale_dtype),
            "subscales": (groups * form.subscales, torch.int8),
            "submins": (groups * form.has_submins, torch.int8),
        }
        held = {name: self._panels(outputs, *each) for name, each in depths.items() if each[0]}
        done = 0
        for rows in (rows for weight in stack for rows in weight.pieces()):
            own = codes[done // PANEL : padded(done + len(rows.codes)) // PANEL].numpy()
            _native.pack_codes(form.coding.bits, rows.codes.contiguous().numpy(), own, groups)
            for name, panels in held.items():
                _pack(panels, done, getattr(rows, name))
            done += len(rows.codes)
        if form.has_submins:
            held.setdefault("mins", held["scales"])
        numbers = (int(form.coding), form.zero, TYPES[form.scale_dtype], form.span)
        return codes, *map(held.get, depths), *numbers


def _kernel_of(weight: Weight) -> object:
    """Equal for two weights if one op can multiply by both."""
    if isinstance(weight, Tensor):
        return "floats"
    return weight.format.span if weight.format.coding == Coding.FP8 else "integers"


def _runs(weights: Sequence[Weight]) -> Iterator[list[Weight]]:
    run = [weights[0]]
    for weight in weights[1:]:
        last = run[-1]
        if isinstance(last, Quantized) and isinstance(weight, Quantized):
            continues = last.format == weight.format and len(last.outputs) % PANEL == 0
        else:
            continues = isinstance(last, Tensor) and isinstance(weight, Tensor)
        if not continues:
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
