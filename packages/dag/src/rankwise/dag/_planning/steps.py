"""What an actor does in one execution.

A slot holds a value inside the actor. Ports number the actor's channels, and `group` its
communicators. All three count from zero on each actor, so identical work gives equal steps.
"""

from dataclasses import dataclass
from typing import Any

from rankwise.comm import ReduceOp


@dataclass(frozen=True)
class Nest:
    """A list, tuple or dict argument with nodes inside."""

    kind: type
    keys: tuple[Any, ...] | None
    items: tuple["Argument", ...]


Argument = int | Nest


@dataclass(frozen=True)
class Read:
    port: int
    slot: int
    from_driver: bool


@dataclass(frozen=True)
class Write:
    slot: int
    ports: tuple[int, ...]


@dataclass(frozen=True)
class Compute:
    method: str
    args: tuple[Argument, ...]
    kwargs: tuple[tuple[str, Argument], ...]
    inputs: tuple[int, ...]  # the argument slots that aren't constants
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Collective:
    kind: str
    group: int
    ranks: tuple[int, ...]  # the group's ranks in the order that they were bound
    op: ReduceOp
    root: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    in_background: bool = False


@dataclass(frozen=True)
class Send:
    """A value's tensors go through the communicator, and the rest of it through a port."""

    slot: int
    targets: tuple[tuple[int, int, int], ...]  # port, group, rank
    in_background: bool = False


@dataclass(frozen=True)
class Receive:
    port: int
    group: int
    rank: int
    slot: int
    in_background: bool = False


@dataclass(frozen=True)
class Join:
    """Waits for the oldest step that runs in the background."""


Communication = Collective | Send | Receive
ActorStep = Read | Write | Compute | Communication | Join


def slots_read(step: ActorStep) -> tuple[int, ...]:
    if isinstance(step, Compute | Collective):
        return step.inputs
    return (step.slot,) if isinstance(step, Write | Send) else ()


def slots_written(step: Communication) -> tuple[int, ...]:
    if isinstance(step, Collective):
        return step.outputs
    return (step.slot,) if isinstance(step, Receive) else ()
