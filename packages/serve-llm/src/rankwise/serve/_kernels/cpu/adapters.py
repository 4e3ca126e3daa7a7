"""LoRA adapters as the native kernels read them. `native/ops.h` has the layouts."""

import itertools
from collections.abc import Sequence

import torch

from rankwise.serve._adapter import LowRank
from rankwise.serve._kernels import _native
from rankwise.serve._kernels.cpu.matrices import float_panels
from rankwise.serve._kernels.cpu.tape import Field, as_struct, as_tensor
from rankwise.serve._kernels.ops import Storage


class PackedAdapters:
    """A table of `adapter_t`. Only its address is fixed, so an empty slot takes no memory."""

    def __init__(self, storage: Storage, inputs: int, outputs: Sequence[int]) -> None:
        assert storage.adapter_rank <= _native.MOST_RANK
        self._storage, self.inputs, self.outputs = storage, inputs, outputs
        self.table = torch.zeros(storage.adapter_slots, _native.ADAPTER_BYTES, dtype=torch.uint8)
        self._memory: dict[int, list[Field]] = {}  # what each slot points to

    def write(self, slot: int, parts: Sequence[LowRank | None]) -> None:
        dtype, fields, ranks = self._storage.weights, list[Field](), 0
        firsts = itertools.accumulate(self.outputs, initial=0)
        for part, first, outputs in zip(parts, firsts, self.outputs, strict=False):
            if part is not None:
                rank = len(part.a)
                shapes = (rank, self.inputs), (outputs, rank)
                if (part.a.shape, part.b.shape) != shapes or rank > self._storage.adapter_rank:
                    raise ValueError(f"an adapter of rank {rank} doesn't fit its slot")
                fields += [float_panels(part.b, dtype), ranks, rank, first, outputs]
                fields += [float(part.scale)]
                ranks += rank
        if ranks:
            stacked = torch.cat([part.a for part in parts if part is not None])
            fields = [float_panels(stacked, dtype), ranks, *fields]
        self.table[slot] = as_tensor(as_struct(fields, _native.ADAPTER_BYTES))
        self._memory[slot] = fields
