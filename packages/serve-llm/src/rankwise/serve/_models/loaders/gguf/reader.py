"""Reading slices of a GGUF file's weights."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rankwise.serve._kernels.quantized import Quantized, Rows, touched
from rankwise.serve._models.loaders.checkpoint import QUANTIZED, Checkpoint, Checksums
from rankwise.serve._models.loaders.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES, unpack
from rankwise.serve._models.loaders.gguf.config import interleaved_heads
from rankwise.serve._models.loaders.gguf.header import read_header


class GgufReader(Checkpoint):
    def __init__(self, folder: Path, files: Checksums) -> None:
        super().__init__(folder, files)
        self._header = read_header(folder / min(files))
        for key, tensor in self._header.tensors.items():
            is_quantized = tensor.type in BLOCK_TYPES and len(tensor.shape) == 2
            self.headers[key] = (tensor.shape, QUANTIZED if is_quantized else tensor.type)
            self._file_of[key] = tensor.file

    def read(self, key: str, cuts: tuple[slice, ...]) -> Tensor:
        tensor = self._header.tensors[key]
        dtype, (outputs, inputs, *_) = FLOAT_TYPES[tensor.type], (*cuts, slice(None), slice(None))
        part = self._read(key, range(tensor.shape[0])[outputs], inputs, dtype.itemsize).view(dtype)
        return part.flatten() if len(tensor.shape) == 1 else part.flatten(1)

    def quantized(self, key: str, outputs: range, inputs: range) -> Quantized:
        kind = BLOCK_TYPES[self._header.tensors[key].type]
        blocks = touched(inputs, kind.format.span)

        def read_rows(rows: range) -> Rows:
            stored = self._read(key, rows, slice(blocks.start, blocks.stop), kind.bytes)
            unpacked = unpack(kind, stored.numpy(), inputs)
            for factors in (unpacked.scales, unpacked.mins):
                if factors is not None:
                    self._finite(key, factors)
            return unpacked

        return Quantized(kind.format, outputs, inputs, read_rows)

    def _read(self, key: str, rows: range, items: slice, item_bytes: int) -> Tensor:
        """A copy of some blocks or floats, as [row, item, byte], in transformers' order of rows."""
        self._check_stamp(self._file_of[key])
        height = self._header.tensors[key].shape[0]
        stored = self._header.bytes_of(key).reshape(height, -1, item_bytes)[:, items]
        order = np.arange(rows.start, rows.stop)
        if heads := interleaved_heads(self._header, key):
            size = height // heads
            order += order % size % (size // 2) * 2 + order % size // (size // 2) - order % size
        return self._checked(key, torch.from_numpy(np.ascontiguousarray(stored[order])))
