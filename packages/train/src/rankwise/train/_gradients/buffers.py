"""Buffers that a forward pass changes, such as batch norm's running statistics.

Every microbatch starts from the step's values, so that it can't matter what a rank computed before.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rankwise.comm.runtime.tensors import flat_bytes

_WORDS = (torch.int64, torch.int32, torch.int16, torch.uint8)


class BufferUpdate(NamedTuple):
    """The sum of the values that `microbatches` of them left in a buffer."""

    total: Tensor
    microbatches: int
    dtype: torch.dtype

    @classmethod
    def of(cls, value: Tensor) -> "BufferUpdate":
        wide = torch.float64 if value.is_floating_point() else value.dtype
        return cls(value.detach().to(wide, copy=True), 1, value.dtype)

    def followed_by(self, later: "BufferUpdate") -> "BufferUpdate":
        """What has no mean, such as a counter, takes the later value."""
        if later.total.is_floating_point() and later.total.shape == self.total.shape:
            total = self.total + later.total.to(self.total.device)
            return BufferUpdate(total, self.microbatches + later.microbatches, later.dtype)
        return later

    def mean(self) -> Tensor:
        total = self.total if self.microbatches == 1 else self.total / self.microbatches
        return total.to(self.dtype)


class _SavedBuffer:
    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name
        self.tensor = module._buffers[name]
        self.value = None if self.tensor is None else self.tensor.detach().clone()

    def current(self) -> Tensor | None:
        return self.module._buffers[self.name]

    def has_changed(self) -> bool:
        # By value, since batch norm's kernels and writes to `.data` don't raise `_version`.
        now = self.current()
        return now is not None and (self.value is None or not _same_bits(now, self.value))

    def set(self, value: Tensor | None, device: torch.device) -> None:
        """In place if it can be, since others may hold the tensor."""
        own = self.tensor
        if own is None or value is None or (own.shape, own.dtype) != (value.shape, value.dtype):
            own = None if value is None else value.to(device if own is None else own.device).clone()
        else:
            own.detach().copy_(value)
        self.module._buffers[self.name] = own


class BufferSnapshot:
    """The state dict's buffers. The others are mostly caches, tied to their module's fields."""

    def __init__(self, slots: dict[str, tuple[nn.Module, str]], device: torch.device) -> None:
        self._saved, self._device = [_SavedBuffer(*slot) for slot in slots.values()], device

    def take_updates(self) -> dict[int, BufferUpdate]:
        """What has changed. The buffers get their saved values back."""
        updates = {
            index: BufferUpdate.of(now)
            for index, saved in enumerate(self._saved)
            if saved.has_changed() and (now := saved.current()) is not None
        }
        for index in updates:  # only now, since modules may share a buffer
            self._saved[index].set(self._saved[index].value, self._device)
        return updates

    def apply(self, updates: dict[int, BufferUpdate]) -> None:
        for index, update in updates.items():
            self._saved[index].set(update.mean(), self._device)


def words_of(tensor: Tensor) -> Tensor:
    """The tensor's bits, as the widest integers that fit."""
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    elif tensor.is_quantized:
        tensor = tensor.int_repr()
    data = flat_bytes(tensor.resolve_conj().resolve_neg().contiguous())
    word = next(each for each in _WORDS if not len(data) % each.itemsize)
    return (data.clone() if data.storage_offset() % word.itemsize else data).view(word)


def _same_bits(one: Tensor, other: Tensor) -> bool:
    is_alike = (one.shape, one.dtype, one.device) == (other.shape, other.dtype, other.device)
    return is_alike and torch.equal(words_of(one), words_of(other))
