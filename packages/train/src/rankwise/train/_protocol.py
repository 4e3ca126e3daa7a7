"""What the driver tells a worker to start an attempt, and the events that come back."""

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


@dataclass(frozen=True)
class Task:
    """What all ranks share."""

    function: Callable[[], Any]
    context: Callable[[], AbstractContextManager[Any]]
    run: Location
    checkpoint: Checkpoint | None = None
    first_round: int = 0
    most_checkpoints_ahead: int | None = None  # of the driver, for each rank


@dataclass(frozen=True)
class Seat:
    """What is particular to one rank, in one attempt."""

    ranks: Ranks
    world_size: int
    max_world_size: int
    metadata: WorkerMetadata
    attempt: str  # in the names of checkpoints, so that two attempts never write to one folder
    events: Address
    shards: dict[str, Any]


class Shard(NamedTuple):
    """One rank's uploaded part of a checkpoint."""

    folder: str
    files: dict[str, int]
    sharded: bool | None
    modes: Mapping[str, int] = {}  # of its files and folders
    has_failed: bool = False


class Reported(NamedTuple):
    metrics: dict[str, Any]
    shard: Shard | None


class Returned(NamedTuple):
    value: Any
    knew_of_preemption: bool  # if so, it may have returned before the work was done
    failure: Failure | None = None  # why the value could not be sent


class Raised(NamedTuple):
    failure: Failure


class Printed(NamedTuple):
    line: str
    stream: str


class Preempted(NamedTuple):
    """The worker got SIGTERM."""


class Proposed(NamedTuple):
    """A value that all ranks are to share."""

    key: Hashable
    value: Any


class Lost(NamedTuple):
    """The driver's own note that a worker's channel broke."""


Event = Reported | Returned | Raised | Printed | Preempted | Proposed | Lost


class Status(NamedTuple):
    is_running: bool
    seconds_waited: float  # in a Rankwise collective
    stack: str
    cpu_seconds: float = 0.0
    seconds_since_held: float = math.inf  # by a driver that was busy
