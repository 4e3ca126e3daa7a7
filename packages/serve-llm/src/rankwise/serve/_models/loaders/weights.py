"""A model's weights by role, in one form whichever family's checkpoint holds them."""

import contextlib
import itertools
import math
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rankwise.comm import SetupError
from rankwise.comm.runtime.resharding import Part, sizes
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


class WeightSlice(NamedTuple):
    """Some of a weight or of its bias, however that is stored."""

    weight: WeightId
    kind: str
    outputs: range
    inputs: range | None  # None for a vector

    @property
    def size(self) -> int:
        return len(self.outputs) * (1 if self.inputs is None else len(self.inputs))


class Weights:
    """Returned tensors may be views of mapped files, so a caller that keeps one must copy it."""

    def __init__(
        self, model: ModelInfo, is_dummy: bool = False, quantizer: Quantizer | None = None
    ) -> None:
        self.model, self._quantizer = model, quantizer
        self._family, self._spec = model.family, model.spec
        self._slices_read: dict[WeightSlice, None] = {}  # in order
        # Read in place of the checkpoint. Each has its numbers in the order of the stored form.
        self.pushed: Mapping[WeightSlice, Tensor] | None = None
        self._checkpoint = None if is_dummy else model.open()
        stored = {} if self._checkpoint is None else self._checkpoint.headers
        self._naming = naming_for(self._family, self._spec, stored)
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

    def mismatch(self, headers: Mapping[str, Header], is_partial: bool = False) -> str | None:
        """Describes how a pushed model differs from this one, if it does."""
        return naming_for(self._family, self._spec, headers).mismatch(headers, is_partial)

    @contextlib.contextmanager
    def recording(self) -> Iterator[Collection[WeightSlice]]:
        """Gives the slices that are read in the block."""
        self._slices_read = {}
        yield self._slices_read
        self._slices_read = {}

    def parts_of(
        self, slices: Iterable[WeightSlice], names: Collection[str] = ()
    ) -> dict[WeightSlice, Part]:
        """Where the slices are in a model that has weights of those names."""
        naming = naming_for(self._family, self._spec, names)
        return {each: _part_of(naming, each) for each in slices}

    def tied_slices(
        self, slices: Iterable[WeightSlice], rows: int
    ) -> dict[WeightSlice, WeightSlice]:
        """Maps the head's first `rows` rows in each slice of a tied embedding to that slice."""
        return {
            each._replace(weight=_HEAD, outputs=each.outputs[:rows]): each
            for each in slices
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
        return self._read(WeightSlice(weight, "weight", range(height)[outputs], columns))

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
        return self._read(WeightSlice(weight, "bias", rows, None)) if has_bias else None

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

    def _read(self, wanted: WeightSlice) -> Tensor:
        self._slices_read[wanted] = None
        stored = self.stored(wanted)
        if stored.dim() == 3:
            return stored[0]
        return stored.T if _is_transposed(self._naming, wanted) else stored

    def stored(self, wanted: WeightSlice) -> Tensor:
        """In the form that the checkpoint has."""
        part = _part_of(self._naming, wanted)
        cuts = tuple(slice(*span) for span in part.box)
        if self.pushed is not None:
            return self.pushed[wanted].view(sizes(part.box))
        if self._checkpoint is not None:
            return self._checkpoint.read(self._keys[part.name], cuts)
        return _dummy(part.name, self._naming.shapes[part.name], cuts)


def _is_transposed(naming: Naming, wanted: WeightSlice) -> bool:
    stored, _ = naming.locate(wanted.weight, wanted.outputs)
    return wanted.inputs is not None and naming.is_transposed(stored.role, stored.layer)


def _part_of(naming: Naming, wanted: WeightSlice) -> Part:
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
