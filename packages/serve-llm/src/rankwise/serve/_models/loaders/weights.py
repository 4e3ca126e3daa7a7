"""A model's weights by role, in one form whichever family's checkpoint holds them."""

import itertools
import math
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from rankwise.comm import SetupError
from rankwise.comm.runtime.resharding import Part
from rankwise.serve._kernels.quantized import Weight, dequantize
from rankwise.serve._models.loaders.checkpoint import QUANTIZED, Checksums, Header
from rankwise.serve._models.loaders.model_info import ModelInfo
from rankwise.serve._models.loaders.quantizer import Quantizer
from rankwise.serve._models.spec import ModelSpec

Shape = tuple[int, ...]

ALL = slice(None)
_LAYER = re.compile(r"\.\d+\.")
# As safetensors names them, and as torch does.
_FLOATS = ("F16", "BF16", "F32", "F64", "float", "bfloat", QUANTIZED)
# Random numbers in one dummy weight: billions would take minutes. Prime, so that rows differ.
_MOST_DRAWN = 1_000_003


def _roles(spec: ModelSpec) -> Mapping[str, tuple[Shape, bool]]:
    """Each role's shape, outputs first, and whether it has a bias. A family uses some of them."""
    hidden, mlp = spec.hidden_size, spec.mlp_size
    queries, kv = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    return {
        **dict.fromkeys(["embedding", "head"], ((spec.vocab_size, hidden), False)),
        "positions": ((spec.max_positions, hidden), False),
        **dict.fromkeys(["attention_norm", "mlp_norm", "final_norm"], ((hidden,), spec.layer_norm)),
        "query": ((queries, hidden), spec.qkv_bias),
        **dict.fromkeys(["key", "value"], ((kv, hidden), spec.qkv_bias)),
        "qkv": ((queries + 2 * kv, hidden), spec.qkv_bias),
        **dict.fromkeys(["query_norm", "key_norm"], ((spec.head_size,), False)),
        "attention_out": ((hidden, queries), spec.attention_out_bias),
        **dict.fromkeys(["gate", "up"], ((mlp, hidden), spec.mlp_bias)),
        "down": ((hidden, mlp), spec.mlp_bias),
    }


class Weights:
    """Returned tensors may be views of mapped files, so a caller that keeps one must copy it."""

    def __init__(
        self, model: ModelInfo, is_dummy: bool = False, quantizer: Quantizer | None = None
    ) -> None:
        self.model, self._quantizer = model, quantizer
        self._family, self._spec = model.family, model.spec
        self._roles = _roles(model.spec)
        self._shapes = dict(self._stored_shapes())
        self.parts_read: dict[Part, None] = {}  # in order; a push must bring the same ones
        self.pushed: Mapping[Part, Tensor] | None = None  # read in place of the checkpoint
        self._checkpoint = None
        if not is_dummy:
            self._checkpoint = model.open()
            self._keys = {self.short_name(key): key for key in self._checkpoint.headers}
            # As in transformers, a tied matrix may be stored under either of its names.
            if self._spec.tied_embeddings and (head := self._keys.get(self._short_name_of("head"))):
                self._keys.setdefault(self._short_name_of("embedding"), head)

    def _short_name_of(self, role: str) -> str:
        return self.short_name(f"{self._family.modules[role]}.weight")

    def _stored_shapes(self) -> Iterator[tuple[str, Shape]]:
        for role, module in self._family.modules.items():
            if role == "head" and self._spec.tied_embeddings:
                continue
            shape, has_bias = self._roles[role]
            stored = shape[::-1] if self._is_transposed(role) else shape
            for layer in range(self._spec.layers if "{}" in module else 1):
                yield f"{module.format(layer)}.weight", stored
                if has_bias:
                    yield f"{module.format(layer)}.bias", shape[:1]

    def _is_transposed(self, role: str) -> bool:
        is_matrix = len(self._roles[role][0]) == 2
        return self._family.is_transposed and is_matrix and "{}" in self._family.modules[role]

    def check(self) -> None:
        if self._checkpoint is None:
            return
        headers, embedding = dict(self._checkpoint.headers), self._short_name_of("embedding")
        if (key := self._keys.get(embedding)) and self.short_name(key) != embedding:
            headers[embedding] = headers[key]
        for key, (shape, dtype) in self._checkpoint.headers.items():
            if dtype == QUANTIZED and self._family.is_transposed and _LAYER.search(key):
                headers[key] = (shape[::-1], dtype)
        for key in self._zero_biases():
            del headers[key]
        if problem := self.mismatch(headers):
            raise SetupError(self.model.source.describe_mismatch(problem))

    def _zero_biases(self) -> Iterator[str]:
        """AutoGPTQ gives one to every quantised layer, even where the model has none."""
        assert self._checkpoint is not None
        headers, wanted = self._checkpoint.headers, set(map(self.short_name, self._shapes))
        for key in (key for key, (_, dtype) in headers.items() if dtype == QUANTIZED):
            bias = key.removesuffix("weight") + "bias"
            is_spare = bias in headers and self.short_name(bias) not in wanted
            if is_spare and not self._checkpoint.read(bias, ()).any():
                yield bias

    def verify(self, expected: Checksums | None) -> Checksums:
        """After loading: raises if the files changed meanwhile, or since `expected` was made."""
        return {} if self._checkpoint is None else self._checkpoint.verify(expected)

    def mismatch(self, headers: Mapping[str, Header]) -> str | None:
        """Describes a weight that is missing, misshapen, doubled or left over, if there is one."""
        keys, layers = {self.short_name(key): key for key in headers}, range(self._spec.layers)
        spare = {name.format(layer) for name in self._family.buffers for layer in layers}
        shapes = dict(self._shapes)
        if self._short_name_of("head") in keys:  # a tied head may be saved anyway
            shapes[f"{self._family.modules['head']}.weight"] = self._roles["head"][0]
        known = {self.short_name(name) for name in (*shapes, *spare)}
        unknown = next((key for key in headers if self.short_name(key) not in known), None)
        left_over = unknown and f"has the weight {unknown}, which the model has no place for"
        for name, shape in shapes.items():
            if (key := keys.get(self.short_name(name))) is None:
                return f"lacks the weight {name}" + (f", and {left_over}" if left_over else "")
            found, dtype = headers[key]
            if found != shape or not dtype.startswith(_FLOATS):
                return f"has {name} as {found} of {dtype}, not {shape} of floats"
        for key in headers:
            if (other := keys[self.short_name(key)]) != key:
                return f"has one weight twice, as {key} and as {other}"
        return left_over

    def tied_parts(self, rows: int) -> dict[Part, Part]:
        """Maps the head's first `rows` rows on this rank to the tied embedding's part."""
        head, embedding = self._short_name_of("head"), self._short_name_of("embedding")
        return {
            Part(head, ((start, min(start + rows, stop)), columns)): part
            for part in self.parts_read
            if self._spec.tied_embeddings and part.name == embedding
            for (start, stop), columns in [part.box]
        }

    def short_name(self, name: str) -> str:
        return self._family.short_name(name)

    def weight(
        self, role: str, layer: int = 0, outputs: slice = ALL, inputs: slice = ALL
    ) -> Tensor:
        """As floats. A matrix is [outputs, inputs]."""
        name = f"{self._family.modules[role].format(layer)}.weight"
        if self._is_quantized(name):
            return dequantize(self.matrix(role, layer, outputs, inputs))
        if self._is_transposed(role):
            return self._read(name, inputs, outputs).T
        return self._read(name, outputs, inputs)

    def matrix(
        self, role: str, layer: int = 0, outputs: slice = ALL, inputs: slice = ALL
    ) -> Weight:
        """Quantised, if the checkpoint has it so or there is a quantiser."""
        name = f"{self._family.modules[role].format(layer)}.weight"
        height, width = self._roles[role][0]
        rows, columns = range(height)[outputs], range(width)[inputs]
        if self._checkpoint is not None and self._is_quantized(name):
            if not (rows and columns):  # more ranks than blocks
                return torch.empty(len(rows), len(columns))
            return self._checkpoint.quantized(self._keys[self.short_name(name)], rows, columns)
        if self._quantizer is None or not (rows and columns):
            return self.weight(role, layer, outputs, inputs)
        return self._quantizer.matrix(role, partial(self.weight, role, layer), rows, columns)

    def _is_quantized(self, name: str) -> bool:
        if self._checkpoint is None:
            return False
        return self._checkpoint.headers[self._keys[self.short_name(name)]][1] == QUANTIZED

    def bias(self, role: str, layer: int = 0, outputs: slice = ALL) -> Tensor | None:
        name = f"{self._family.modules[role].format(layer)}.bias"
        return self._read(name, outputs) if name in self._shapes else None

    def qkv(self, layer: int, queries: slice, kv: slice) -> tuple[list[Weight], Tensor | None]:
        """Those rows of the queries, then of the keys and of the values; and their bias."""
        if self._family.qkv_rows is None:
            picks = [("query", queries), ("key", kv), ("value", kv)]
        else:
            query_rows, key_rows, value_rows = self._family.qkv_rows(self._spec)
            fused = [*query_rows[queries], *key_rows[kv], *value_rows[kv]]
            picks = [("qkv", run) for run in _runs(fused)]
        biases = [b for role, rows in picks if (b := self.bias(role, layer, rows)) is not None]
        weights = [self.matrix(role, layer, rows) for role, rows in picks]
        return weights, torch.cat(biases) if biases else None

    def _read(self, name: str, *cuts: slice) -> Tensor:
        shape = self._shapes[name]
        box = tuple(cut.indices(size)[:2] for cut, size in zip(cuts, shape, strict=False))
        part = Part(self.short_name(name), box)
        if self.pushed is not None:
            return self.pushed[part]
        self.parts_read[part] = None
        if self._checkpoint is not None:
            return self._checkpoint.read(self._keys[part.name], cuts[: len(shape)])
        return self._dummy(name, range(*box[0]))[(ALL, *cuts[1 : len(shape)])]

    def _dummy(self, name: str, rows: range) -> Tensor:
        """Seeded by name, so that every layout gets the same dummy model."""
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        height, *rest = self._shapes[name]
        width = math.prod(rest)
        drawn = torch.empty(min(height * width, _MOST_DRAWN))
        drawn = drawn.uniform_(-0.03, 0.03, generator=generator).roll(-rows.start * width)
        count = len(rows) * width
        return drawn.repeat(-(-count // len(drawn)))[:count].view(len(rows), *rest)


def _runs(rows: Sequence[int]) -> Iterator[slice]:
    for offset, run in itertools.groupby(range(len(rows)), lambda index: rows[index] - index):
        indices = list(run)
        yield slice(indices[0] + offset, indices[-1] + offset + 1)
