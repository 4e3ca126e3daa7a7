"""One worker's side of a push: new weights arrive beside the old ones, and then replace them."""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from rankwise.comm import RankwiseError, SetupError
from rankwise.comm.runtime.channels import Address
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Deadline
from rankwise.comm.runtime.platform import Place, SegmentAddress, free_memory
from rankwise.comm.runtime.resharding import (
    BoxedTensor,
    ChunkReceiver,
    ChunkSender,
    Part,
    TransferChunk,
    sizes,
)
from rankwise.serve._models.layers.loader import Reload
from rankwise.serve._models.loaders.weights import Weights, WeightSlice
from rankwise.serve._weight_update.backup import (
    ENGINE,
    Slices,
    allocate,
    attach,
    bytes_in,
    receive_slices,
    send_slices,
)

# Enough rows to detect an untied LM head, which would differ from the embedding in every row.
_TIED_ROWS_COMPARED = 64


class RankNeeds(NamedTuple):
    parts: list[Part]  # from the trainers: those of `pushed`, then those of `tied`
    pushed: list[WeightSlice]
    tied: dict[WeightSlice, WeightSlice]  # a few rows of a tied head, and the embedding's slice
    others: list[WeightSlice]  # from the engine's backup, or else from the checkpoint

    def targets(self, staged: Slices) -> list[BoxedTensor]:
        """Where each of `parts` goes."""
        pairs = zip([*self.pushed, *self.tied], self.parts, strict=True)
        return [(part.box, staged[each].view(sizes(part.box))) for each, part in pairs]

    def check_tied(self, staged: Slices) -> None:
        parts = self.parts[len(self.pushed) :]
        for (head, embedding), part in zip(self.tied.items(), parts, strict=True):
            rows = staged[head]
            if not rows.allclose(staged[embedding][: len(rows)], 0, 0, equal_nan=True):
                raise RankwiseError(
                    f"the pushed {part.name} differs from the embedding, and the served model "
                    "ties the two; start the server from a checkpoint that has a head of its own"
                )


class WeightReceiver:
    """New weights wait in host memory. Each call is short, so that watchdog pings get through."""

    def __init__(
        self, weights: Weights, reloads: Sequence[Reload], dtype: torch.dtype, local_workers: int
    ) -> None:
        """`local_workers` is how many workers share this machine's memory."""
        self._weights, self._reloads = weights, reloads
        self._dtype, self._local_workers = dtype, local_workers
        self._receivers: list[ChunkReceiver] = []
        self._sender: ChunkSender | None = None
        self._staged: Slices = {}
        self._unread: deque[WeightSlice] = deque()
        self._unswapped: deque[Reload] = deque()

    def wanted(self, names: Collection[str], restored: Collection[WeightSlice] = ()) -> RankNeeds:
        """Begins an update of the weights with those names, or of the `restored` slices."""
        own = [each for reload in self._reloads for each in reload.slices]
        if not set(restored) <= set(own):
            raise RankwiseError(
                "a new worker cuts the weights into other slices than the one that it replaces; "
                "run the same version of Rankwise on every node"
            )
        tied = self._weights.tied_slices(own, _TIED_ROWS_COMPARED)
        parts = self._weights.parts_of([*own, *tied], names)
        parts = {each: part for each, part in parts.items() if part.name in names}
        pushed = [each for each in parts if each not in tied]
        tied = {head: each for head, each in tied.items() if head in parts}
        self._changed = restored or pushed
        changed = set(self._changed)
        self._unswapped = deque(x for x in self._reloads if not changed.isdisjoint(x.slices))
        others = (each for x in self._unswapped for each in x.slices if each not in parts)
        self._needs = RankNeeds(list(parts.values()), pushed, tied, list(dict.fromkeys(others)))
        return self._needs

    def open(
        self,
        senders: Mapping[int, tuple[Place, Sequence[TransferChunk]]],
        backed_up: Sequence[WeightSlice],
        shared: SegmentAddress | None,
        engine: Place,
        silence_seconds: float,
    ) -> dict[int, Address]:
        """The addresses for the training ranks, and for the engine if it has slices to send.

        `shared` is the engine's memory for the pushed slices, or has the restored ones already.
        """
        needs = self._needs
        attached = attach(shared, self._changed, self._dtype) if shared else {}
        slices = [x for x in (*needs.pushed, *needs.tied, *needs.others) if x not in attached]
        needed = bytes_in(slices, self._dtype)
        if needed > (free := free_memory() // self._local_workers):
            raise RankwiseError(
                f"a serving rank needs {needed:,} bytes to hold the new weights beside the old, "
                f"and has {free:,}; free some host memory (on the CPU, by a smaller KV cache)"
            )
        self._staged = staged = attached | allocate(slices, self._dtype)
        self._receivers.append(ChunkReceiver(needs.targets(staged), senders, silence_seconds))
        if from_engine := {each: staged[each] for each in backed_up}:
            self._receivers.append(receive_slices(from_engine, ENGINE, engine, silence_seconds))
        self._unread = deque(x for x in needs.others if x not in from_engine and x not in attached)
        return {rank: at for each in self._receivers for rank, at in each.addresses.items()}

    def has_arrived(self) -> bool:
        if self._unread:
            self._read_some()
            return False
        if not all(each.is_complete(PAUSE_SECONDS) for each in self._receivers):
            return False
        self._needs.check_tied(self._staged)
        return True

    def _read_some(self) -> None:
        """Before the swap, so that a checkpoint which has changed fails only the push."""
        deadline = Deadline(PAUSE_SECONDS)
        try:
            while self._unread and not deadline.passed():
                each = self._unread.popleft()
                self._staged[each].copy_(self._weights.stored(each).flatten())
            self._weights.verify(None)
        except SetupError as error:
            raise RankwiseError(
                "a partial push takes the rest of a fused weight from the checkpoint, which has "
                f"changed or is gone; push the whole model. The cause: {error}"
            ) from None

    def back_up(self, address: Address | None, dtype: str) -> None:
        """Starts to send the engine what the trainers sent."""
        if address is not None:
            pushed = {each: self._staged[each] for each in self._needs.pushed}
            self._sender = send_slices(pushed, dtype, ENGINE, address)

    def check_backup(self) -> None:
        if self._sender is not None:
            self._sender.check()

    def swap_some(self) -> bool:
        """Swaps for a short time; True when done. No step may run between the calls."""
        self._weights.pushed, deadline = self._staged, Deadline(PAUSE_SECONDS)
        while self._unswapped and not deadline.passed():
            self._unswapped.popleft().run()
        return not self._unswapped

    def close(self) -> None:
        for each in (*self._receivers, self._sender):
            if each is not None:
                each.close()
        self._receivers, self._sender, self._staged, self._weights.pushed = [], None, {}, None
