"""Large buffers, mapped from the OS: zeroed, and taking memory only where they are touched."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rankwise.comm.runtime.platform import anonymous_memory

_HUGE_PAGE_BYTES = 2 * 1024 * 1024
_ARENA_BYTES = 256 * 1024 * 1024
_ALIGNMENT = 128


def reserve(shape: Sequence[int], dtype: torch.dtype, huge_pages: bool = False) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    memory = anonymous_memory(size + _HUGE_PAGE_BYTES, huge_pages)
    everything = torch.frombuffer(memory, dtype=torch.uint8)
    start = -everything.data_ptr() % _HUGE_PAGE_BYTES
    return everything[start : start + size].view(dtype).view(*shape)


def bytes_of(tensor: Tensor) -> NDArray[np.uint8]:
    """A copy only if it is not contiguous. Torch lets a lone element have any stride."""
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()


class Arena:
    """Packs weights side by side on huge pages, which spares decoding a TLB miss every 4 KiB."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size >= len(self._free):
            self._free = reserve([max(size, _ARENA_BYTES)], torch.uint8, huge_pages=True)
        taken, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return taken.view(dtype).view(*shape)
