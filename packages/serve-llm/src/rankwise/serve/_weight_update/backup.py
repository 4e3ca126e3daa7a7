"""The engine's copy of the pushed weights.

The engine outlives its workers and their nodes, so restarted workers get their slices from here.
So does a worker that must fuse a newly pushed weight with one that was pushed before.

A worker on the engine's host stages a push in memory that the engine shares with it, and that then
becomes the backup. The next whole push but one uses it again, since in a virtual machine the first
touch of fresh pages can take longer than all the rest of a push.

Replicas have one copy between them, which is the frontend's (`shared_backup`). They only read it.
"""

import contextlib
import itertools
import mmap
import pickle
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rankwise.comm.runtime.channels import Address, Peer
from rankwise.comm.runtime.messages import Pickle
from rankwise.comm.runtime.platform import Place, Segment, SegmentAddress
from rankwise.comm.runtime.resharding import (
    BoxedTensor,
    ChunkReceiver,
    ChunkSender,
    Route,
    Routes,
    TransferChunk,
)
from rankwise.comm.runtime.threads import start_call
from rankwise.serve._kernels.memory import Arena
from rankwise.serve._log import logger
from rankwise.serve._models.loaders.weights import WeightSlice

ENGINE = Peer(-1, "the engine")

# A backup leaves this much free for everything else on the host: the larger of the two.
_MARGIN_BYTES, _MARGIN_SHARE = 256 * 2**20, 0.05
_ALIGNMENT = 64  # in numbers

NO_ROOM_FOR_PARTIAL = (
    "a partial push needs the engine's copy of the pushed weights, and its host has had no room "
    "for that; push the whole model, or free some memory there"
)

Slices = dict[WeightSlice, Tensor]  # each is flat


class SharedSlices(NamedTuple):
    address: SegmentAddress  # valid while any of the slices lives
    slices: Slices


class WeightBackup:
    """Lies over the checkpoint: a slice that is not here has never been pushed."""

    def __init__(self) -> None:
        self.by_rank: dict[int, Slices] = defaultdict(dict)
        self._shared: dict[int, SharedSlices] = {}  # those of `by_rank` that a worker can attach
        self.retired: dict[int, SharedSlices] = {}  # the version before, for its memory alone
        self.borrowed: dict[int, SharedSlices] = {}  # all of `by_rank`, in a replica
        self.replaces_checkpoint = False  # once a whole model has been pushed
        self.is_missing = False  # there was no room, so the workers alone have the weights

    @property
    def bytes(self) -> int:
        return sum(each.nbytes for own in self.by_rank.values() for each in own.values())

    def replace(self, by_rank: Sequence[Slices], shared: dict[int, SharedSlices]) -> None:
        self.retired, self._shared = self._shared, shared
        self.by_rank = defaultdict(dict, enumerate(by_rank))
        self.replaces_checkpoint, self.is_missing = True, False

    def amend(self, by_rank: Sequence[Slices]) -> None:
        """Copies, since one slice that stays would keep a whole arena of dead ones in memory."""
        for rank, new in enumerate(by_rank):
            own = self.by_rank[rank]
            for key, values in new.items():
                own[key] = own[key].copy_(values) if key in own else values.clone()

    def drop(self) -> None:
        self.replace([], {})
        self.retired, self.is_missing = {}, True

    def borrow(self, copy: dict[int, SharedSlices] | None, replaces_checkpoint: bool) -> None:
        self.borrowed, self.is_missing = copy or {}, copy is None
        self.by_rank = defaultdict(dict, {rank: x.slices for rank, x in self.borrowed.items()})
        self.replaces_checkpoint = replaces_checkpoint


class BackupPlan(NamedTuple):
    drops_old: bool  # before the transfer
    keeps_new: bool


def usable_memory(free: int) -> int:
    return free - max(_MARGIN_BYTES, int(free * _MARGIN_SHARE))


def plan_backup(spare: int, old: int, new: int) -> BackupPlan:
    """For a whole model. A backup never takes the room that a push needs.

    `spare` is the usable memory on the engine's host once the workers there have staged the push
    and filled their KV cache, and may be negative. `old` is the size of the old backup, and `new`
    what the new one needs beside the staged slices.
    """
    keeps_new = new <= spare + old
    needed = new if keeps_new else 0
    return BackupPlan(spare < needed <= spare + old, keeps_new)


def warn_of_no_room(plan: BackupPlan, lacking: int) -> None:
    if plan.drops_old or not plan.keeps_new:
        logger.warning(
            "The engine's host lacks %s bytes for a copy of the pushed weights, so a restart "
            "of the workers %s would lose them; free some memory there",
            *(f"{lacking:,}", "during this push" if plan.keeps_new else "after this push"),
        )


def bytes_in(slices: Iterable[WeightSlice], dtype: torch.dtype) -> int:
    return sum(each.size for each in slices) * dtype.itemsize


def allocate(slices: Iterable[WeightSlice], dtype: torch.dtype) -> Slices:
    arena = Arena()
    return {each: arena.take([each.size], dtype) for each in slices}


def share(slices: Collection[WeightSlice], dtype: torch.dtype) -> SharedSlices:
    return _hold(Segment.create(_starts(slices)[-1] * dtype.itemsize), slices, dtype)


def share_each(
    by_rank: Mapping[int, Collection[WeightSlice]], dtype: torch.dtype
) -> dict[int, SharedSlices]:
    calls = {rank: start_call("rankwise-backup", share, x, dtype) for rank, x in by_rank.items()}
    return {rank: call.result() for rank, call in calls.items()}


def describe(by_rank: Mapping[int, SharedSlices]) -> Pickle:
    """For `borrow`, in another process on this host."""
    return Pickle(pickle.dumps({rank: (x.address, list(x.slices)) for rank, x in by_rank.items()}))


def borrow(described: Pickle, dtype: str) -> dict[int, SharedSlices]:
    """Outlives the owner's hold on the memory. FileNotFoundError if that has ended already."""
    return {
        rank: _hold(Segment.attach(address), slices, getattr(torch, dtype))
        for rank, (address, slices) in pickle.loads(described).items()
    }


def _hold(segment: Segment, slices: Collection[WeightSlice], dtype: torch.dtype) -> SharedSlices:
    weakref.finalize(memory := _map(segment), segment.close)
    return SharedSlices(segment.address, _lay_out(memory, slices, dtype))


def attach(address: SegmentAddress, slices: Collection[WeightSlice], dtype: torch.dtype) -> Slices:
    with contextlib.closing(Segment.attach(address)) as segment:
        return _lay_out(_map(segment), slices, dtype)


def _starts(slices: Iterable[WeightSlice]) -> list[int]:
    return list(itertools.accumulate((x.size + -x.size % _ALIGNMENT for x in slices), initial=0))


def _map(segment: Segment) -> mmap.mmap:
    """Not `Segment.map`, which touches every page at once, and would hold up a worker's steps."""
    return mmap.mmap(segment.address.descriptor, 0)


def _lay_out(memory: mmap.mmap, slices: Collection[WeightSlice], dtype: torch.dtype) -> Slices:
    numbers = torch.frombuffer(memory, dtype=dtype)
    return {x: numbers[at : at + x.size] for x, at in zip(slices, _starts(slices), strict=False)}


def send_slices(slices: Slices, dtype: Any, peer: Peer, address: Address) -> ChunkSender:
    boxed, chunks = _whole(slices)
    return ChunkSender(boxed, Routes(dtype, [Route(peer.rank, peer.name, address, chunks)]))


def receive_slices(slices: Slices, peer: Peer, place: Place, silence: float) -> ChunkReceiver:
    boxed, chunks = _whole(slices)
    return ChunkReceiver(boxed, {peer.rank: (place, chunks)}, silence, lambda _: peer.name)


def _whole(slices: Mapping[WeightSlice, Tensor]) -> tuple[list[BoxedTensor], list[TransferChunk]]:
    boxed: list[BoxedTensor] = [(((0, len(each)),), each) for each in slices.values()]
    return boxed, [TransferChunk(index, index, box) for index, (box, _) in enumerate(boxed)]
