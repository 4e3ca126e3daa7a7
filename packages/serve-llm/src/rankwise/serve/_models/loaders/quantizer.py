"""Quantising weights as they load, into the blocks that llama.cpp would make of them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rankwise.serve._kernels import _native
from rankwise.serve._kernels._native import GROUP
from rankwise.serve._kernels.quantized import Quantized, Rows, touched
from rankwise.serve._models.loaders.gguf.blocks import BLOCK_TYPES, unpack

BITS_PER_WEIGHT = {"q8_0": 8.5, "q4_0": 4.5}
TABLE_TYPE = "q8_0"  # for the embedding and the head, where four bits would cost the most accuracy


@dataclass(frozen=True)
class Quantizer:
    type: str
    dtype: torch.dtype  # weights are rounded to it first, as pushed ones are

    def matrix(
        self, role: str, read: Callable[[slice, slice], Tensor], outputs: range, inputs: range
    ) -> Quantized:
        """`read` gives floats. A rank reads whole groups, so that all layouts get the same ones."""
        kind = BLOCK_TYPES[(TABLE_TYPE if role in ("embedding", "head") else self.type).upper()]
        groups = touched(inputs, GROUP)

        def read_rows(rows: range) -> Rows:
            columns = slice(groups.start * GROUP, groups.stop * GROUP)
            floats = read(slice(rows.start, rows.stop), columns).to(self.dtype).float()
            if missing := -floats.shape[1] % GROUP:
                floats = functional.pad(floats, (0, missing))
            blocks = np.empty((len(rows), len(groups), kind.bytes), np.uint8)
            _native.quantize_gguf(kind.number, floats.contiguous().numpy(), blocks)
            return unpack(kind, blocks, inputs)

        return Quantized(kind.format, outputs, inputs, read_rows)
