"""LoRA adapters, as two grouped products. Zeros pad each to the highest rank that a slot takes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rankwise.serve._adapter import LowRank
from rankwise.serve._kernels.cuda.grouped import Groups, ProductTile, multiply
from rankwise.serve._kernels.ops import Storage

# The first product has few outputs, and the second few inputs.
_NARROWING = ProductTile(picks=16, outputs=16, inputs=256)
_WIDENING = ProductTile(picks=16, outputs=128, inputs=64)


class StackedAdapters:
    """The slots of one stack of linear layers. Graphs hold their addresses, so they never move."""

    def __init__(
        self, storage: Storage, inputs: int, outputs: Sequence[int], device: torch.device
    ) -> None:
        slots, rank = storage.adapter_slots, storage.adapter_rank
        shape = (slots, len(outputs), rank, inputs)
        self._a = torch.zeros(shape, dtype=storage.weights, device=device)
        self._bs = [self._a.new_zeros((slots, size, rank)) for size in outputs]
        self._scales = [torch.zeros(slots, device=device) for _ in outputs]

    def write(self, slot: int, parts: Sequence[LowRank | None]) -> None:
        for a, b, scales, part in zip(self._a[slot], self._bs, self._scales, parts, strict=True):
            a.zero_()
            b[slot].zero_()
            scales[slot].fill_(0 if part is None else part.scale)
            if part is not None:
                a[: len(part.a)].copy_(part.a)
                b[slot, :, : len(part.a)].copy_(part.b)

    def add_to(self, outputs: Tensor, x: Tensor, rows_by_slot: Groups) -> None:
        if not (x.numel() and outputs.numel()):  # a rank may hold no part of a narrow MLP
            return
        stacked = self._a.flatten(1, 2)
        narrow = x.new_empty((len(x), stacked.shape[1]))
        multiply(x, stacked, rows_by_slot, narrow, _NARROWING)
        inputs = narrow.chunk(len(self._bs), dim=1)
        columns = outputs.split([b.shape[1] for b in self._bs], dim=1)
        for given, b, scales, own in zip(inputs, self._bs, self._scales, columns, strict=True):
            multiply(given, b, rows_by_slot, own, _WIDENING, add_scaled=scales)
