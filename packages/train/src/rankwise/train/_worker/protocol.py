"""Messages between the driver and a worker: the start of an attempt, and the worker's events."""

import math
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

from rankwise.comm import WorkerMetadata
from rankwise.comm.runtime.channels import Address
from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.workers import Ranks
from rankwise.train._storage.checkpoint import Checkpoint
from rankwise.train._storage.location import Location
from rankwise.train._storage.manifest import KeptMark


@dataclass(frozen=True)
class TrainTask:
    """The part of an attempt's setup that is the same for all ranks."""

    function: Callable[[], Any]
    context: Callable[[], AbstractContextManager[Any]]
    run: Location
    checkpoint: Checkpoint | None = None
    first_round: int = 0
    most_checkpoints_ahead: int | None = None  # how far each rank may be ahead of the driver


@dataclass(frozen=True)
class RankAssignment:
    """The part of an attempt's setup that is one rank's own."""

    ranks: Ranks
    world_size: int
    max_world_size: int
    metadata: WorkerMetadata
    attempt: str  # in the names of checkpoints, so that two attempts never write to one folder
    events: Address
    shards: dict[str, Any]


class CheckpointShard(NamedTuple):
    """One rank's uploaded part of a checkpoint."""

    folder: str
    files: dict[str, int]
    sharded: bool | None
    modes: Mapping[str, int] = {}  # of its files and folders
    has_failed: bool = False
    in_place: bool = False  # the user's code wrote it, and the driver lists its files
    kept: KeptMark | None = None


class Reported(NamedTuple):
    metrics: dict[str, Any]
    shard: CheckpointShard | None


class Returned(NamedTuple):
    value: Any
    knew_of_preemption: bool  # if so, it may have returned before the work was done
    failure: Failure | None = None  # why the value could not be sent


class Raised(NamedTuple):
    failure: Failure


class Preempted(NamedTuple):
    """The worker got SIGTERM."""


class Committed(NamedTuple):
    """The rank has made this attempt's first commit of kept state."""


class Proposed(NamedTuple):
    """A rank's value for a broadcast. The driver sends the first for each key to all ranks."""

    key: Hashable
    value: Any


class CollectiveCalled(NamedTuple):
    """A rank waits in one of `train.collective`'s calls."""

    number: int  # of its earlier collectives in this attempt
    reports: int  # that it has made in this attempt, even if they are still being uploaded
    name: str
    pickled: bytes | None  # rank 0's value


class RoundsAwaited(NamedTuple):
    """A rank waits until the rounds of its reports so far are published."""

    number: int  # of its earlier waits for rounds in this attempt
    reports: int
    collectives: int
    has_timeout: bool


DriverCall = CollectiveCalled | RoundsAwaited


class DriverAnswer(NamedTuple):
    rank: int
    kind: type[DriverCall]
    number: int
    outcome: bytes | Exception | None


class Disconnected(NamedTuple):
    """A worker's channel broke. The driver makes this event itself."""


WorkerEvent = (
    Reported | Returned | Raised | Preempted | Committed | Proposed | DriverCall | Disconnected
)


class TrainStatus(NamedTuple):
    is_running: bool
    seconds_waited: float  # in a Rankwise collective
    stack: str
    cpu_seconds: float = 0.0
    seconds_since_blocked: float = math.inf  # since a busy driver last blocked this rank
