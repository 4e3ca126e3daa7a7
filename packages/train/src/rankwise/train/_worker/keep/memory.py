"""What a worker process holds of the last commits. It outlives the training function."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch import Tensor

from rankwise.comm.runtime.resharding import Part
from rankwise.train._worker.keep.capture import Key
from rankwise.train._worker.keep.plan import CommitId, CommitInfo, Inventory, lacking
from rankwise.train._worker.signals import TrainingStopped


@dataclass
class Commit:
    """The part of a commit that every rank holds. Tensors are stored as bytes, on the CPU."""

    info: CommitInfo
    shared: dict[Key, Tensor]  # what was the same on all ranks
    small: list[dict[Key, bytes]]  # by rank, what was its own, up to SMALL_BYTES


@dataclass
class OwnShards:
    """The rest of one rank's own state. That rank holds it, and so does its backup."""

    parts: dict[Key, Part]
    tensors: dict[Key, Tensor]


@dataclass
class Holdings:
    commit: Commit | None = None
    # Of two commits, since a failure may leave the newer one's incomplete.
    shards: dict[tuple[CommitId, int], OwnShards] = field(default_factory=dict)
    flaw: str | None = None

    @property
    def inventory(self) -> Inventory:
        info = self.commit.info if self.commit else None
        return Inventory(info, frozenset(self.shards), self.flaw)

    def only(self, wanted: Inventory) -> "Holdings":
        has_it = self.commit and wanted.commit and self.commit.info.id == wanted.commit.id
        shards = {key: each for key, each in self.shards.items() if key in wanted.shards}
        return Holdings(self.commit if has_it else None, shards)

    def add(self, other: "Holdings") -> None:
        self.commit = other.commit or self.commit
        self.shards |= other.shards


class WorkerMemory:
    """The function writes it. The driver reads it, even while the function is stuck."""

    def __init__(self) -> None:
        self.held = Holdings()
        # Says what the commit has missed, if anything.
        self.verify: Callable[[], str | None] | None = None
        self._lock = threading.Lock()
        self._is_sealed = False

    @contextlib.contextmanager
    def writing(self) -> Iterator[Holdings]:
        with self._lock:
            if self._is_sealed:
                raise TrainingStopped
            yield self.held

    def count_rounds(self, rounds: int) -> None:
        if commit := self.held.commit:
            commit.info = commit.info._replace(rounds=rounds)

    def seal(self) -> Inventory:
        """Lets a write finish, and allows no other until `reopen`."""
        with self._lock:
            self._is_sealed = True
            if self.verify:
                self.held.flaw, self.verify = self.verify(), None
            return self.held.inventory

    def reopen(self, commit: CommitInfo | None, more: Holdings) -> None:
        """Keeps only the commit that the next attempt begins from."""
        self.held = self.held.only(lacking(commit, [])) if commit else Holdings()
        self.held.add(more)
        if commit:
            self.count_rounds(commit.rounds)
        self.verify, self._is_sealed = None, False


memory = WorkerMemory()
