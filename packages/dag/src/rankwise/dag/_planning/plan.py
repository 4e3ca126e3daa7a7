"""A plan, as plain data."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rankwise.comm.runtime.collectives import BackendSpec
from rankwise.comm.runtime.platform import Place
from rankwise.comm.runtime.workers import ActorLocation
from rankwise.dag._graph.actors import Actor
from rankwise.dag._graph.nodes import GraphOp, Node
from rankwise.dag._planning.steps import ActorStep


@dataclass(frozen=True)
class ProcessInfo:
    """An actor's process, or the driver's."""

    name: str
    place: Place
    assigned_gpus: tuple[str, ...] = ()  # by Ray or the local launcher
    gpu_in_use: str | None = None  # the id of the GPU that the process can really use
    ray_location: ActorLocation | None = None  # if it is a Ray actor's


@dataclass(frozen=True)
class PlannedGroup:
    actors: tuple[Actor, ...]  # by rank
    backend: BackendSpec
    _requested: BackendSpec = field(repr=False)  # may be "auto" where `backend` is "nccl"


@dataclass(frozen=True)
class Edge:
    """Carries one value to one process. A source or target of None is the driver."""

    source: Actor | None
    target: Actor | None
    node: Node | None  # None: only the signal to start an execution
    transport: Literal["shm", "zmq", "communicator"]
    # False for an unused value: the driver is told only whether computing it failed.
    carries_value: bool = True


@dataclass
class ActorSchedule:
    """One actor's part of a plan. `reads` and `writes` index its edges, `groups` its groups."""

    steps: list[ActorStep] = field(default_factory=list)
    slots: list[Any] = field(default_factory=list)  # initial values: constants, or None
    reads: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)
    groups: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Plan:
    """What `dag.plan` returns. `groups` and `schedules` are public."""

    groups: list[PlannedGroup]
    _schedules: dict[Actor, ActorSchedule] = field(repr=False)
    _edges: list[Edge] = field(repr=False)
    _processes: dict[Actor | None, ProcessInfo] = field(repr=False)
    _operations: list[GraphOp] = field(repr=False)
    _outputs: list[Node] = field(repr=False)
    _returns_list: bool = field(repr=False)
    _group_of: dict[Any, int] = field(repr=False)  # by collective, or by (node, receiving actor)

    @property
    def schedules(self) -> dict[Actor, list[ActorStep]]:
        """Each actor's steps, in the order that it takes them in every execution."""
        return {actor: list(schedule.steps) for actor, schedule in self._schedules.items()}
