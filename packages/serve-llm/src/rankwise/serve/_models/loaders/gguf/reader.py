"""Reading slices of a GGUF file's weights."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rankwise.serve._kernels.quantized import Quantized, Rows, touched
from rankwise.serve._models.loaders.checkpoint import QUANTIZED, CheckpointReader, Checksums
from rankwise.serve._models.loaders.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES, unpack
from rankwise.serve._models.loaders.gguf.header import GgufHeader
from rankwise.serve._models.loaders.gguf.tensors import interleaved_heads, unstacked

_ALL = slice(None)


class GgufReader(CheckpointReader):
    def __init__(self, folder: Path, files: Checksums, header: GgufHeader) -> None:
        super().__init__(folder, files)
        path = folder / header.path.name  # as it is on this node
        self._header = replace(header, path=path, tensors=unstacked(header))
        self._interleaved_heads = interleaved_heads(header)
        for key, tensor in self._header.tensors.items():
            is_quantized = tensor.type in BLOCK_TYPES and len(tensor.shape) == 2
            self.headers[key] = (tensor.shape, QUANTIZED if is_quantized else tensor.type)
            self._file_of[key] = tensor.file

    def read(self, key: str, cuts: tuple[slice, ...]) -> Tensor:
        tensor = self._header.tensors[key]
        dtype, sizes = FLOAT_TYPES[tensor.type], (*tensor.shape, 1)
        rows, columns = (
            range(n)[cut] for n, cut in zip(sizes, (*cuts, _ALL, _ALL)[:2], strict=False)
        )
        if not (rows and columns):  # more ranks than blocks
            part = torch.empty(len(rows), len(columns), dtype=dtype)
        else:
            part = self._read(key, rows, columns, dtype.itemsize).view(dtype)
        return part.flatten() if len(tensor.shape) == 1 else part

    def quantized(self, key: str, outputs: range, inputs: range) -> Quantized:
        kind = BLOCK_TYPES[self._header.tensors[key].type]
        blocks = touched(inputs, kind.format.span)

        def read_rows(rows: range) -> Rows:
            stored = self._read(key, rows, blocks, kind.bytes).unflatten(1, (-1, kind.bytes))
            unpacked = unpack(kind, stored.numpy(), inputs)
            for factors in (unpacked.scales, unpacked.mins):
                if factors is not None:
                    self._finite(key, factors)
            return unpacked

        return Quantized(kind.format, outputs, inputs, read_rows)

    def _read(self, key: str, rows: range, items: range, item_bytes: int) -> Tensor:
        """The bytes of some blocks or floats, with the rows in transformers' order."""
        self._check_stamp(self._file_of[key])
        height = self._header.tensors[key].shape[0]
        stored = self._header.bytes_of(key).reshape(height, -1)
        stored = stored[:, items.start * item_bytes : items.stop * item_bytes]
        if heads := self._interleaved_heads.get(key.split(".")[-2]):
            order = np.arange(height).reshape(heads, -1, 2).swapaxes(1, 2).flatten()
            part = stored[order[rows.start : rows.stop]]
        else:
            part = stored[rows.start : rows.stop]
        return self._checked(key, torch.from_numpy(np.ascontiguousarray(part)))
