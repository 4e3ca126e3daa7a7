"""One worker's side of a push: new weights arrive beside the old ones, and then replace them."""

from collections import deque
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from rankwise.comm import RankwiseError
from rankwise.comm.runtime.channels import Address
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Deadline
from rankwise.comm.runtime.platform import Place, free_memory
from rankwise.comm.runtime.resharding import ChunkReceiver, Part, TransferChunk, sizes, volume
from rankwise.serve._kernels.memory import Arena
from rankwise.serve._models.layers.loader import Reload
from rankwise.serve._models.loaders.weights import Weights

# Enough rows to detect an untied LM head, which would differ from the embedding in every row.
_TIED_ROWS_COMPARED = 64


class WeightReceiver:
    """New weights wait in host memory. Each call is short, so that watchdog pings get through."""

    def __init__(
        self, weights: Weights, reloads: Sequence[Reload], dtype: torch.dtype, local_workers: int
    ) -> None:
        """`local_workers` is how many workers share this machine's memory."""
        self._weights, self._reloads = weights, reloads
        self._dtype, self._local_workers = dtype, local_workers
        self._receiver: ChunkReceiver | None = None
        self._staged: dict[Part, Tensor] = {}
        self._unswapped: deque[Reload] = deque()
        self._tied: dict[Part, Part] = {}
        self._wanted: list[Part] = []

    def wanted(self, pushed_names: Collection[str] = ()) -> list[Part]:
        """The parts that this rank loaded, plus a few rows of a pushed tied head, to compare."""
        parts = self._weights.parts_to_push(pushed_names)
        tied = self._weights.tied_parts(_TIED_ROWS_COMPARED)
        self._tied = {head: own for head, own in tied.items() if head.name in pushed_names}
        self._wanted = [*parts, *self._tied]
        return self._wanted

    def open(
        self, senders: Mapping[int, tuple[Place, Sequence[TransferChunk]]], silence_seconds: float
    ) -> dict[int, Address]:
        parts = self._wanted
        needed = sum(volume(part.box) for part in parts) * self._dtype.itemsize
        if needed > (free := free_memory() // self._local_workers):
            raise RankwiseError(
                f"a serving rank needs {needed:,} bytes to hold the new weights beside the old, "
                f"and has {free:,}; free some host memory (on the CPU, by a smaller KV cache)"
            )
        arena = Arena()
        self._staged = {part: arena.take(sizes(part.box), self._dtype) for part in parts}
        slabs = [(part.box, tensor) for part, tensor in self._staged.items()]
        self._receiver = ChunkReceiver(slabs, senders, silence_seconds)
        self._unswapped = deque(self._reloads)
        return self._receiver.addresses

    def has_arrived(self) -> bool:
        assert self._receiver is not None
        if not self._receiver.is_complete(PAUSE_SECONDS):
            return False
        for head, embedding in self._tied.items():
            rows = self._staged[head]
            if not rows.allclose(self._staged[embedding][: len(rows)], 0, 0, equal_nan=True):
                raise RankwiseError(
                    f"the pushed {head.name} differs from the embedding, and the served model ties "
                    "the two; start the server from a checkpoint that has a head of its own"
                )
        return True

    def swap_some(self) -> bool:
        """Swaps for a short time; True when done. No step may run between the calls."""
        self._weights.pushed, deadline = self._staged, Deadline(PAUSE_SECONDS)
        while self._unswapped and not deadline.passed():
            self._unswapped.popleft()()
        return not self._unswapped

    def close(self) -> None:
        if self._receiver is not None:
            self._receiver.close()
        self._receiver, self._staged, self._weights.pushed = None, {}, None
