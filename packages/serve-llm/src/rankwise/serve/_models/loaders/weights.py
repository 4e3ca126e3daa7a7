"""A model's weights by role, in one form whichever family's checkpoint holds them."""

import itertools
import math
import re
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rankwise.comm import SetupError
from rankwise.comm.runtime.resharding import Part
from rankwise.serve._kernels.quantized import Weight, dequantize
from rankwise.serve._models.loaders.checkpoint import QUANTIZED, Checksums, Header
from rankwise.serve._models.loaders.model_info import ModelInfo
from rankwise.serve._models.loaders.naming import Naming, WeightId, naming_for
from rankwise.serve._models.loaders.quantizer import Quantizer

ALL = slice(None)
_LAYER = re.compile(r"\.\d+\.")
_EMBEDDING, _HEAD = WeightId("embedding"), WeightId("head")
# Random numbers in one dummy weight: billions would take minutes. Prime, so that rows differ.
_MOST_DRAWN = 1_000_003


class _Slice(NamedTuple):
    """Some of a weight or of its bias, however that is stored."""

    weight: WeightId
    kind: str
    outputs: range
    inputs: range | None  # None for a vector


class Weights:
    """Returned tensors may be views of mapped files, so a caller that keeps one must copy it."""

    def __init__(
        self, model: ModelInfo, is_dummy: bool = False, quantizer: Quantizer | None = None
    ) -> None:
        self.model, self._quantizer = model, quantizer
        self._family, self._spec = model.family, model.spec
        self._slices_read: dict[_Slice, None] = {}  # in order; a push must bring the same ones
        self.pushed: Mapping[Part, Tensor] | None = None  # read in place of the checkpoint
        self._checkpoint = None if is_dummy else model.open()
        stored = {} if self._checkpoint is None else self._checkpoint.headers
        self._naming = self._pushed_naming = naming_for(self._family, self._spec, stored)
        self._keys = {self.short_name(key): key for key in stored}
        # As in transformers, a tied matrix may be stored under either of its names.
        if self._spec.tied_embeddings and (head := self._keys.get(self._naming.name(_HEAD))):
            self._keys.setdefault(self._naming.name(_EMBEDDING), head)

    def check(self) -> None:
        if self._checkpoint is None:
            return
        headers, embedding = dict(self._checkpoint.headers), self._naming.name(_EMBEDDING)
        if (key := self._keys.get(embedding)) and self.short_name(key) != embedding:
            headers[embedding] = headers[key]
        for key, (shape, dtype) in self._checkpoint.headers.items():
            if dtype == QUANTIZED and self._family.is_transposed and _LAYER.search(key):
                headers[key] = (shape[::-1], dtype)
        for key in self._zero_biases():
            del headers[key]
        if problem := self._naming.mismatch(headers):
            raise SetupError(self.model.source.describe_mismatch(problem))

    def _zero_biases(self) -> Iterator[str]:
        """AutoGPTQ gives one to every quantised layer, even where the model has none."""
        assert self._checkpoint is not None
        headers = self._checkpoint.headers
        for key in (key for key, (_, dtype) in headers.items() if dtype == QUANTIZED):
            bias = key.removesuffix("weight") + "bias"
            is_spare = bias in headers and self.short_name(bias) not in self._naming.shapes
            if is_spare and not self._checkpoint.read(bias, ()).any():
                yield bias

    def verify(self, expected: Checksums | None) -> Checksums:
        """After loading: raises if the files changed meanwhile, or since `expected` was made."""
        return {} if self._checkpoint is None else self._checkpoint.verify(expected)

    def mismatch(self, headers: Mapping[str, Header]) -> str | None:
        """Describes how a pushed model differs from this one, if it does."""
        return naming_for(self._family, self._spec, headers).mismatch(headers)

    def parts_to_push(self, names: Collection[str]) -> list[Part]:
        """What this rank has read, as parts of a model with those weights. `pushed` takes them."""
        self._pushed_naming = naming = naming_for(self._family, self._spec, names)
        return list(dict.fromkeys(_part_of(naming, each) for each in self._slices_read))

    def tied_parts(self, rows: int) -> dict[Part, Part]:
        """Maps the head's first `rows` rows on this rank to the tied embedding's part."""
        part_of = partial(_part_of, self._pushed_naming)
        return {
            part_of(each._replace(weight=_HEAD, outputs=each.outputs[:rows])): part_of(each)
            for each in self._slices_read
            if self._spec.tied_embeddings and each.weight == _EMBEDDING
        }

    def short_name(self, name: str) -> str:
        return self._family.short_name(name)

    def floats(self, weight: WeightId, outputs: slice = ALL, inputs: slice = ALL) -> Tensor:
        """A matrix is [outputs, inputs]."""
        if self._is_quantized(weight):
            return dequantize(self.matrix(weight, outputs, inputs))
        height, *width = self._naming.role(weight).shape
        columns = range(width[0])[inputs] if width else None
        return self._read(_Slice(weight, "weight", range(height)[outputs], columns))

    def matrix(self, weight: WeightId, outputs: slice = ALL, inputs: slice = ALL) -> Weight:
        """Quantised, if the checkpoint has it so or there is a quantiser."""
        height, width = self._naming.role(weight).shape
        rows, columns = range(height)[outputs], range(width)[inputs]
        if self._checkpoint is not None and self._is_quantized(weight):
            if not (rows and columns):  # more ranks than blocks
                return torch.empty(len(rows), len(columns))
            stored, rows = self._naming.locate(weight, rows)
            return self._checkpoint.quantized(self._keys[self._naming.name(stored)], rows, columns)
        if self._quantizer is None or not (rows and columns):
            return self.floats(weight, outputs, inputs)
        return self._quantizer.matrix(weight.role, partial(self.floats, weight), rows, columns)

    def _is_quantized(self, weight: WeightId) -> bool:
        if self._checkpoint is None:
            return False
        stored, _ = self._naming.locate(weight, range(0))
        return self._checkpoint.headers[self._keys[self._naming.name(stored)]][1] == QUANTIZED

    def bias(self, weight: WeightId, outputs: slice = ALL) -> Tensor | None:
        shape, has_bias = self._naming.role(weight)
        rows = range(shape[0])[outputs]
        return self._read(_Slice(weight, "bias", rows, None)) if has_bias else None

    def qkv(self, layer: int, queries: slice, kv: slice) -> tuple[list[Weight], Tensor | None]:
        """Those rows of the queries, then of the keys and of the values; and their bias."""
        if self._family.qkv_rows is None:
            picks = [("query", queries), ("key", kv), ("value", kv)]
        else:
            query_rows, key_rows, value_rows = self._family.qkv_rows(self._spec)
            fused = [*query_rows[queries], *key_rows[kv], *value_rows[kv]]
            picks = [("qkv", run) for run in _runs(fused)]
        parts = [(WeightId(role, layer), rows) for role, rows in picks]
        biases = [bias for part in parts if (bias := self.bias(*part)) is not None]
        return [self.matrix(*part) for part in parts], torch.cat(biases) if biases else None

    def _read(self, wanted: _Slice) -> Tensor:
        naming = self._naming if self.pushed is None else self._pushed_naming
        part = _part_of(naming, wanted)
        cuts = tuple(slice(*span) for span in part.box)
        self._slices_read[wanted] = None
        if self.pushed is not None:
            stored = self.pushed[part]
        elif self._checkpoint is not None:
            stored = self._checkpoint.read(self._keys[part.name], cuts)
        else:
            stored = _dummy(part.name, naming.shapes[part.name], cuts)
        if stored.dim() == 3:
            return stored[0]
        return stored.T if _is_transposed(naming, wanted) else stored


def _is_transposed(naming: Naming, wanted: _Slice) -> bool:
    stored, _ = naming.locate(wanted.weight, wanted.outputs)
    return wanted.inputs is not None and naming.is_transposed(stored.role, stored.layer)


def _part_of(naming: Naming, wanted: _Slice) -> Part:
    stored, rows = naming.locate(wanted.weight, wanted.outputs)
    name = naming.name(stored, wanted.kind)
    spans = [rows] if wanted.inputs is None else [rows, wanted.inputs]
    if _is_transposed(naming, wanted):
        spans.reverse()
    if len(naming.shapes[name]) == 3:  # all experts in one tensor
        spans.insert(0, range(stored.expert, stored.expert + 1))
    return Part(name, tuple((span.start, span.stop) for span in spans))


def _dummy(name: str, shape: Sequence[int], cuts: Sequence[slice]) -> Tensor:
    """Seeded by name, so that every layout gets the same dummy model."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    rows, width = range(shape[0])[cuts[0]], math.prod(shape[1:])
    drawn = torch.empty(min(math.prod(shape), _MOST_DRAWN))
    drawn = drawn.uniform_(-0.03, 0.03, generator=generator).roll(-rows.start * width)
    count = len(rows) * width
    whole_rows = drawn.repeat(-(-count // len(drawn)))[:count].view(len(rows), *shape[1:])
    return whole_rows[(ALL, *cuts[1:])]


def _runs(rows: Sequence[int]) -> Iterator[slice]:
    for offset, run in itertools.groupby(range(len(rows)), lambda index: rows[index] - index):
        indices = list(run)
        yield slice(indices[0] + offset, indices[-1] + offset + 1)
