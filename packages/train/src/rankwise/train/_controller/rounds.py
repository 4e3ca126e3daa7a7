"""Groups reports into rounds. Round k holds each rank's k-th report, and is complete once every
rank has made that report or has returned."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rankwise.comm.runtime.failures import name_ranks
from rankwise.train._worker.protocol import CheckpointShard, Reported


@dataclass(frozen=True)
class Round:
    number: int
    reports: list[Reported | None]  # by rank; None for a rank that had returned
    is_complete: bool = True  # if not, None may be a rank that failed before it could report

    @property
    def shards(self) -> dict[int, CheckpointShard]:
        return {rank: r.shard for rank, r in enumerate(self.reports) if r and r.shard}


class Rounds:
    def __init__(self, world_size: int, first: int) -> None:
        self.next_number = first
        self._queues: list[collections.deque[Reported]]
        self._queues = [collections.deque() for _ in range(world_size)]
        self.return_values: dict[int, Any] = {}

    def add(self, rank: int, report: Reported) -> None:
        self._queues[rank].append(report)

    def awaited(self) -> list[int]:
        """The ranks that hold up a round that others have reported."""
        if not any(self._queues):
            return []
        return [r for r, q in enumerate(self._queues) if not q and r not in self.return_values]

    def take(self) -> Round | None:
        return self._pop(is_complete=True) if any(self._queues) and not self.awaited() else None

    def take_incomplete(self) -> Round | None:
        """After a failure: the next round of which rank 0's report came."""
        return self._pop(is_complete=False) if self._queues[0] else None

    def _pop(self, is_complete: bool) -> Round:
        self.next_number += 1
        reports = [queue.popleft() if queue else None for queue in self._queues]
        return Round(self.next_number - 1, reports, is_complete)

    @property
    def is_over(self) -> bool:
        return len(self.return_values) == len(self._queues) and not any(self._queues)


def shard_ranks(shards: dict[int, CheckpointShard]) -> set[int]:
    """The ranks that saved a file that no other rank did, or may have, since they wrote in place.
    If several, the checkpoint is sharded."""
    copies = collections.Counter(name for shard in shards.values() for name in shard.files)
    return {
        rank
        for rank, shard in shards.items()
        if shard.in_place or any(copies[name] == 1 for name in shard.files)
    }


def why_unpublishable(round_: Round, previous_ranks: set[int] | None) -> str | None:
    """Why the round's checkpoint can't be published, or None if it can."""
    shards = round_.shards
    if len({shard.folder for shard in shards.values()}) > 1:
        return "its ranks gave different checkpoint_dir_names, or wrote to different folders"
    declared = {shard.sharded for shard in shards.values()}
    needed: Sequence[int] = []
    if True in declared:
        needed = range(len(round_.reports))
    elif False in declared:
        pass
    elif previous_ranks is not None:
        needed = sorted(previous_ranks) if len(previous_ranks) > 1 else []
    elif len(shard_ranks(shards)) > 1 or not round_.is_complete:
        needed = [rank for rank, report in enumerate(round_.reports) if report is None]
    if missing := [rank for rank in needed if rank not in shards]:
        return f"it has no shard from {name_ranks(missing)} (if it is whole, pass sharded=False)"
    return None
