"""The engine's copy of the pushed weights.

The engine outlives its workers and their nodes, so restarted workers get their slices from here.
So does a worker that must fuse a newly pushed weight with one that was pushed before.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rankwise.comm.runtime.channels import Address, Peer
from rankwise.comm.runtime.platform import Place
from rankwise.comm.runtime.resharding import (
    BoxedTensor,
    ChunkReceiver,
    ChunkSender,
    Route,
    Routes,
    TransferChunk,
)
from rankwise.serve._kernels.memory import Arena
from rankwise.serve._models.loaders.weights import WeightSlice

ENGINE = Peer(-1, "the engine")

Slices = dict[WeightSlice, Tensor]  # each is flat


class WeightBackup:
    """Lies over the checkpoint: a slice that is not here has never been pushed."""

    def __init__(self) -> None:
        self.by_rank: dict[int, Slices] = defaultdict(dict)
        self.replaces_checkpoint = False  # once a whole model has been pushed
        self.is_missing = False  # there was no room, so the workers alone have the weights

    @property
    def bytes(self) -> int:
        return sum(each.nbytes for own in self.by_rank.values() for each in own.values())

    def replace(self, by_rank: Sequence[Slices]) -> None:
        self.by_rank = defaultdict(dict, enumerate(by_rank))
        self.replaces_checkpoint, self.is_missing = True, False

    def amend(self, by_rank: Sequence[Slices]) -> None:
        """Copies, since one slice that stays would keep a whole arena of dead ones in memory."""
        for rank, new in enumerate(by_rank):
            own = self.by_rank[rank]
            for key, values in new.items():
                own[key] = own[key].copy_(values) if key in own else values.clone()

    def drop(self) -> None:
        self.replace([])
        self.is_missing = True


class BackupPlan(NamedTuple):
    drops_old: bool  # before the transfer
    keeps_new: bool


def plan_backup(spare: int, old: int, new: int) -> BackupPlan:
    """For a whole model. A backup never takes the room that a push needs.

    `spare` is the memory on the engine's host once the workers there have staged the push, and
    may be negative. `old` and `new` are the sizes of the two backups.
    """
    keeps_new = new <= spare + old
    needed = new if keeps_new else 0
    return BackupPlan(spare < needed <= spare + old, keeps_new)


def allocate(slices: Iterable[WeightSlice], dtype: torch.dtype) -> Slices:
    arena = Arena()
    return {each: arena.take([each.size], dtype) for each in slices}


def send_slices(slices: Slices, dtype: Any, peer: Peer, address: Address) -> ChunkSender:
    boxed, chunks = _whole(slices)
    return ChunkSender(boxed, Routes(dtype, [Route(peer.rank, peer.name, address, chunks)]))


def receive_slices(slices: Slices, peer: Peer, place: Place, silence: float) -> ChunkReceiver:
    boxed, chunks = _whole(slices)
    return ChunkReceiver(boxed, {peer.rank: (place, chunks)}, silence, lambda _: peer.name)


def _whole(slices: Mapping[WeightSlice, Tensor]) -> tuple[list[BoxedTensor], list[TransferChunk]]:
    boxed: list[BoxedTensor] = [(((0, len(each)),), each) for each in slices.values()]
    return boxed, [TransferChunk(index, index, box) for index, (box, _) in enumerate(boxed)]
