"""Reading AWQ, GPTQ, compressed-tensors and FP8 checkpoints, where several tensors make one weight.

Each stores (code - zero point) * scale, with a scale for each block of outputs and inputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from rankwise.comm import SetupError
from rankwise.serve._kernels._native import GROUP
from rankwise.serve._kernels.quantized import Coding, Format, Quantized, Rows, touched
from rankwise.serve._models.loaders.checkpoint import QUANTIZED, Checksums
from rankwise.serve._models.loaders.safetensors import SafetensorsReader
from rankwise.serve._models.loaders.schemes import Scheme

_SCALE_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word has each of its eight outputs
# The parameters of quantised activations and caches.
_IGNORED = tuple(
    f".{owner}_{parameter}"
    for owner in ("input", "output", "q", "k", "v", "kv", "prob", "activation")
    for parameter in ("scale", "zero_point")
)


@dataclass(frozen=True)
class _Grid:
    """A tensor of values by output and input, or by blocks of them."""

    key: str
    is_transposed: bool = False
    packed: int | None = None  # whether an int32 has several outputs (0) or inputs (1)


@dataclass(frozen=True)
class _Layer:
    shape: tuple[int, int]
    bits: int
    codes: _Grid
    scales: _Grid
    zeros: _Grid | None
    height: int = 0  # outputs that share a scale
    span: int = 0


class QuantizedReader(SafetensorsReader):
    def __init__(self, folder: Path, files: Checksums, scheme: Scheme) -> None:
        super().__init__(folder, files)
        self._scheme, self._stored = scheme, self.headers
        self.headers = {key: x for key, x in self._stored.items() if not key.endswith(_IGNORED)}
        self._layers: dict[str, _Layer] = {}
        for key, (_, dtype) in self._stored.items():
            module, _, name = key.rpartition(".")
            if name == "qweight" and scheme.method in ("awq", "gptq"):
                layer = self._transposed_layer(module)
            elif name == "weight_packed" or (name == "weight" and dtype in ("I8", "F8_E4M3")):
                layer = self._upright_layer(module, key)
            else:
                continue
            self._layers[f"{module}.weight"] = layer = self._with_blocks(layer)
            self._check_order(module, layer)
            for grid in filter(None, (layer.codes, layer.scales, layer.zeros)):
                del self.headers[grid.key]
            self.headers[f"{module}.weight"] = (layer.shape, QUANTIZED)

    def _transposed_layer(self, module: str) -> _Layer:
        is_awq, (bits,) = self._scheme.method == "awq", self._scheme.bits
        codes = _Grid(f"{module}.qweight", True, packed=0 if is_awq else 1)
        outputs, inputs = self._shape(codes)
        shape = (outputs * 32 // bits, inputs) if is_awq else (outputs, inputs * 32 // bits)
        scales, zeros = _Grid(f"{module}.scales", True), _Grid(f"{module}.qzeros", True, packed=0)
        return _Layer(shape, bits, codes, scales, zeros)

    def _upright_layer(self, module: str, key: str) -> _Layer:
        is_packed, inverse = key.endswith("_packed"), f"{module}.weight_scale_inv"
        codes, bits = _Grid(key, packed=1 if is_packed else None), 8
        shape = self._shape(codes)
        if is_packed:
            size = f"{module}.weight_shape"
            if self.headers.pop(size, None) not in (((2,), "I64"), ((2,), "I32")):
                raise self._damaged(key, "lacks its weight_shape")
            words, (outputs, inputs) = shape[1], self.view(size).tolist()
            shape = (outputs, inputs)
            bits = next((x for x in self._scheme.bits if -(-inputs * x // 32) == words), bits)
        scales = _Grid(inverse if inverse in self._stored else f"{module}.weight_scale")
        if (zeros := f"{module}.weight_zero_point") not in self._stored:
            return _Layer(shape, bits, codes, scales, None)
        packed = 0 if self._stored[zeros][1] == "I32" else None
        return _Layer(shape, bits, codes, scales, _Grid(zeros, packed=packed))

    def _shape(self, grid: _Grid) -> tuple[int, int]:
        if grid.key not in self._stored:
            raise SetupError(f"{self.folder} lacks the weight {grid.key}; fetch it again")
        shape = self._stored[grid.key][0]
        if len(shape) > 2 or 0 in shape:
            raise self._damaged(grid.key, f"has the shape {shape}")
        outputs, inputs, *_ = (*shape, 1, 1)
        return (inputs, outputs) if grid.is_transposed else (outputs, inputs)

    def _with_blocks(self, layer: _Layer) -> _Layer:
        """Finds how many weights share a scale, and checks every tensor's shape and dtype by it."""
        (outputs, inputs), blocks = layer.shape, self._shape(layer.scales)
        height = _size_that_gives(blocks[0], outputs, (1, outputs, *self._scheme.heights))
        span = _size_that_gives(blocks[1], inputs, (inputs + -inputs % GROUP, *self._scheme.spans))
        if not (height and span) or self._stored[layer.scales.key][1] not in _SCALE_DTYPES:
            raise self._misfit(layer.scales, layer)
        for grid, size in ((layer.codes, layer.shape), (layer.zeros, blocks)):
            if grid is None:
                continue
            wanted, dtypes = list(size), ["I8", "F8_E4M3"]
            if grid.packed is not None:
                wanted[grid.packed], dtypes = -(-size[grid.packed] * layer.bits // 32), ["I32"]
            if self._shape(grid) != tuple(wanted) or self._stored[grid.key][1] not in dtypes:
                raise self._misfit(grid, layer)
        return replace(layer, height=height, span=span)

    def _misfit(self, grid: _Grid, layer: _Layer) -> SetupError:
        shape, dtype = self._stored[grid.key]
        fits = f"a matrix of {layer.shape} and the quantization_config"
        return self._damaged(grid.key, f"is {shape} of {dtype}, which doesn't fit {fits}")

    def _check_order(self, module: str, layer: _Layer) -> None:
        in_order = torch.arange(layer.shape[1]) // layer.span
        for key in (f"{module}.g_idx", f"{module}.weight_g_idx"):
            if self.headers.pop(key, None) and not self.view(key).long().equal(in_order):
                raise SetupError(
                    f"{self.folder} is quantised in activation order (desc_act or actorder; see "
                    f"{key}), which is not supported; take a variant without it, or the "
                    "unquantised weights with --quantization q4_0"
                )

    def quantized(self, key: str, outputs: range, inputs: range) -> Quantized:
        layer, groups = self._layers[key], touched(inputs, GROUP)
        spans, is_fp8 = touched(inputs, layer.span), self._stored[layer.codes.key][1] == "F8_E4M3"
        form = Format(
            Coding.FP8 if is_fp8 else Coding.INT4 if layer.bits == 4 else Coding.INT8,
            0 if is_fp8 else 2 ** (layer.bits - 1),
            layer.span,
            _SCALE_DTYPES[self._stored[layer.scales.key][1]],
            has_submins=not is_fp8 and self._is_asymmetric(layer),
        )
        columns = range(groups.start * GROUP, min(groups.stop * GROUP, layer.shape[1]))
        span_of_group = torch.tensor(groups) * GROUP // layer.span - spans.start

        def by_row(read: Callable[[range], Tensor], rows: range) -> Tensor:
            blocks = touched(rows, layer.height)
            return read(blocks)[torch.tensor(rows) // layer.height - blocks.start]

        def read_rows(rows: range) -> Rows:
            codes = self._codes(layer.codes, layer.bits, rows, columns)
            if is_fp8 and (codes | 128).max() == 255:
                raise self._damaged(layer.codes.key, "has a weight that is not a number")
            scales = by_row(lambda blocks: self._slice(layer.scales, blocks, spans), rows)
            submins = None
            if form.has_submins:
                zeros = by_row(lambda blocks: self._zeros(layer, blocks, spans), rows)
                submins = zeros[:, span_of_group]
            codes = functional.pad(codes, (0, -len(columns) % GROUP))
            return Rows(codes, self._finite(layer.scales.key, scales), submins=submins)

        return Quantized(form, outputs, inputs, read_rows)

    def _is_asymmetric(self, layer: _Layer) -> bool:
        """GPTQ always stores zero points. Every rank looks at them all, and so decides alike."""
        blocks = map(range, self._shape(layer.scales))
        return layer.zeros is not None and bool(self._zeros(layer, *blocks).any())

    def _zeros(self, layer: _Layer, blocks: range, spans: range) -> Tensor:
        """As int8, from the middle of the codes' range."""
        assert layer.zeros is not None
        zeros = self._codes(layer.zeros, layer.bits, blocks, spans) + self._scheme.zero_offset
        centred: Tensor = (zeros & (2**layer.bits - 1)) - 2 ** (layer.bits - 1)
        return centred.view(torch.int8)

    def _slice(self, grid: _Grid, outputs: range, inputs: range) -> Tensor:
        cuts = slice(outputs.start, outputs.stop), slice(inputs.start, inputs.stop)
        whole = self.view(grid.key)
        whole = whole if whole.dim() == 2 else whole.reshape(-1, 1)
        part = (whole.T if grid.is_transposed else whole)[cuts]
        return self._checked(grid.key, part.clone(memory_format=torch.contiguous_format))

    def _codes(self, grid: _Grid, bits: int, outputs: range, inputs: range) -> Tensor:
        """As unsigned bytes."""
        if grid.packed is None:
            values = self._slice(grid, outputs, inputs)
            return values.view(torch.uint8) + (2 ** (bits - 1) if values.dtype == torch.int8 else 0)
        cuts, count = [outputs, inputs], 32 // bits
        wanted, cuts[grid.packed] = cuts[grid.packed], touched(cuts[grid.packed], count)
        words = self._slice(grid, *cuts)
        order = _AWQ_ORDER if self._scheme.method == "awq" else range(count)
        parts = [(words >> bits * place).to(torch.uint8) & (2**bits - 1) for place in order]
        values = torch.stack(parts, dim=grid.packed + 1).flatten(grid.packed, grid.packed + 1)
        return values.narrow(grid.packed, wanted.start % count, len(wanted))


def _size_that_gives(count: int, total: int, sizes: Sequence[int]) -> int:
    return next((size for size in sizes if size > 0 and -(-total // size) == count), 0)
