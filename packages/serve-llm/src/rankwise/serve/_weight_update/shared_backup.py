"""The one copy of the pushed weights that all replicas read, in the frontend's shared memory.

A replica that lags may still read a version's memory when that is written to again. It does no
harm: the replica has no request then, and the next `UseWeights` replaces all that was written.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from rankwise.comm import RankwiseError
from rankwise.comm.runtime.platform import free_memory
from rankwise.serve._weight_update.backup import (
    NO_ROOM_FOR_PARTIAL,
    BackupPlan,
    SharedSlices,
    bytes_in,
    plan_backup,
    share_each,
    usable_memory,
    warn_of_no_room,
)
from rankwise.serve._weight_update.receiver import RankNeeds

ByRank = dict[int, SharedSlices]  # without the ranks that have no slice


class Reservation(NamedTuple):
    """The memory for one push. A failed push never gives it back, since it may still be written."""

    pushed: ByRank
    copy: ByRank | None  # what the copy will be; None if there is no room for one
    is_partial: bool


class SharedBackup:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self.copy: ByRank | None = {}  # None if there was no room
        self.replaces_checkpoint = False  # once a whole model has been pushed
        self._retired: ByRank = {}  # the version before, for its memory alone

    def plan(self, needs: Sequence[RankNeeds], untouched_cache: int) -> BackupPlan:
        """For a whole model. The caller drops the old copy, if the plan says so."""
        self._retired = {
            rank: each
            for rank, each in self._retired.items()
            if list(each.slices) == needs[rank].pushed
        }
        spare = usable_memory(free_memory()) - untouched_cache - self._fresh_bytes(needs)
        old = sum(bytes_in(each.slices, self._dtype) for each in (self.copy or {}).values())
        warn_of_no_room(plan := plan_backup(spare, old, 0), -spare)
        return plan

    def _fresh_bytes(self, needs: Sequence[RankNeeds]) -> int:
        fresh = (own for rank, own in enumerate(needs) if rank not in self._retired)
        return sum(bytes_in(own.pushed, self._dtype) for own in fresh)

    def reserve_whole(self, needs: Sequence[RankNeeds], keeps_copy: bool) -> Reservation:
        if (needed := self._fresh_bytes(needs)) > (free := free_memory()):
            raise RankwiseError(
                f"the server's host needs {needed:,} bytes to hold the new weights for the "
                f"replicas, and has {free:,}; free some memory (on the CPU, by a smaller KV cache)"
            )
        reused, self._retired = self._retired, {}
        fresh = {rank: x.pushed for rank, x in enumerate(needs) if x.pushed and rank not in reused}
        pushed = reused | share_each(fresh, self._dtype)
        return Reservation(pushed, pushed if keeps_copy else None, False)

    def reserve_partial(self, needs: Sequence[RankNeeds], untouched_cache: int) -> Reservation:
        """A rank's copy is one segment, so it moves to a larger one if the push adds a slice."""
        self._retired, old = {}, self.copy or {}
        wanted = {rank: own.pushed for rank, own in enumerate(needs) if own.pushed}
        grown = {
            rank: list(dict.fromkeys([*(old[rank].slices if rank in old else ()), *own]))
            for rank, own in wanted.items()
            if rank not in old or not old[rank].slices.keys() >= set(own)
        }
        needed = sum(bytes_in(each, self._dtype) for each in (*wanted.values(), *grown.values()))
        if self.copy is None or needed > usable_memory(free_memory()) - untouched_cache:
            raise RankwiseError(NO_ROOM_FOR_PARTIAL)
        larger = share_each(grown, self._dtype)
        _write({rank: old[rank] for rank in larger.keys() & old.keys()}, larger)
        return Reservation(share_each(wanted, self._dtype), old | larger, True)

    def commit(self, reservation: Reservation) -> None:
        """No request may be open, and each replica must get a `UseWeights` before the next one."""
        if reservation.is_partial:
            assert reservation.copy is not None
            _write(reservation.pushed, reservation.copy)
        else:
            self._retired = (self.copy or {}) if reservation.copy else {}
            self.replaces_checkpoint = True
        self.copy = reservation.copy


def _write(source: ByRank, target: ByRank) -> None:
    for rank, own in source.items():
        for key, values in own.slices.items():
            target[rank].slices[key].copy_(values)
