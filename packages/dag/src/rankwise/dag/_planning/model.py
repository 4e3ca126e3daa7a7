"""A plan, as plain data."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rankwise.comm.runtime.collectives import BackendSpec
from rankwise.comm.runtime.platform import Place
from rankwise.dag._graph.actors import Actor
from rankwise.dag._graph.nodes import Node, Operation
from rankwise.dag._planning.steps import Step


@dataclass(frozen=True)
class Site:
    """Where an actor, or the driver, runs."""

    name: str
    place: Place
    gpus: tuple[str, ...] = ()  # as its launcher declared them
    card: str | None = None  # the GPU that it can really use


@dataclass(frozen=True)
class PlannedGroup:
    actors: tuple[Actor, ...]  # by rank
    backend: BackendSpec
    _asked: BackendSpec = field(repr=False)  # "auto" is shown as "nccl" where it will pick that


@dataclass(frozen=True)
class Edge:
    """One value's way to one process. An end that is None is the driver."""

    source: Actor | None
    target: Actor | None
    node: Node | None  # None: only the signal to start an execution
    transport: Literal["shm", "zmq", "communicator"]
    # A value that nothing uses is not sent; the driver hears only whether it failed.
    carries_value: bool = True


@dataclass
class Program:
    """One actor's part. Ports and groups are indices into the plan's lists."""

    steps: list[Step] = field(default_factory=list)
    slots: list[Any] = field(default_factory=list)  # as an execution starts: constants, else None
    reads: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)
    groups: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Plan:
    """`groups` and `schedules` are for users to look at."""

    groups: list[PlannedGroup]
    _programs: dict[Actor, Program] = field(repr=False)
    _edges: list[Edge] = field(repr=False)
    _sites: dict[Actor | None, Site] = field(repr=False)
    _operations: list[Operation] = field(repr=False)
    _outputs: list[Node] = field(repr=False)
    _returns_list: bool = field(repr=False)
    _group_of: dict[Any, int] = field(repr=False)  # by collective, or by (node, receiving actor)

    @property
    def schedules(self) -> dict[Actor, list[Step]]:
        """Each actor's steps, in the order that it takes them in every execution."""
        return {actor: list(program.steps) for actor, program in self._programs.items()}
