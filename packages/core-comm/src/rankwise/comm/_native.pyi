from collections.abc import Callable, Sequence
from typing import Any, NewType

from typing_extensions import Buffer

RING_HEADER_BYTES: int
GROUP_HEADER_BYTES: int
SLOT_HEADER_BYTES: int

Group = NewType("Group", object)

def ring_write(ring: Buffer, frames: Sequence[Buffer], seconds: float, /) -> bool | int:
    """True if written, False if still full, or the message's size if it can never fit."""

def ring_read(ring: Buffer, seconds: float, into: Buffer | None, /) -> list[bytearray] | None:
    """The next message, or None. Its last frame is read straight into `into` if the sizes match."""

def ring_read_onto(ring: Buffer, seconds: float, held: list[Any], /) -> list[bytearray] | None:
    """The next message, or None. It is also appended to `held`."""

def ring_spill(
    ring: Buffer, spill: Buffer, frames: Sequence[Buffer], offset: int, size: int, seconds: float, /
) -> bool:
    """Writes a marker to `ring` and the message to `spill`, or nothing if either lacks room.

    The marker is an empty frame, then `offset`, `size`, the message's position and its frame count.
    """

def ring_read_spilled(
    spill: Buffer, frames: list[bytearray], position: int, count: int, seconds: float, /
) -> bool:
    """Reads into `frames`, and returns whether the message is complete. If not, call again."""

def ring_has_room(ring: Buffer, size: int, seconds: float, /) -> bool: ...
def ring_has_message(ring: Buffer, seconds: float, /) -> bool: ...
def ring_wake(ring: Buffer, /) -> None: ...
def group_open(memory: Buffer, rank: int, size: int, slot_bytes: int, pause: float, /) -> Group: ...
def group_wake(group: Group, /) -> None: ...
def group_calls(group: Group, /) -> list[tuple[int, int, int, int, int] | None]:
    """Each rank's call in the current round, or None if it has yet to arrive."""

def collective(
    group: Group,
    on_wait: Callable[[int], None],
    kind: int,
    count: int,
    dtype: int,
    op: int,
    root: int,
    element_bytes: int,
    send: int,
    recv: int,
    slices: bytes | None,
    /,
) -> bool:
    """False if the ranks' calls differ. `on_wait(round)` runs at each pause, and may raise."""

def reduce(result: int, sources: list[int], count: int, dtype: int, op: int, /) -> None: ...
def memory_at(address: int, size: int, /) -> memoryview:
    """A view that does not keep its memory alive."""

def die_with_parent() -> None: ...
def now() -> float:
    """The clock of every deadline, in seconds. Readings can't be compared between processes.

    It stops while this process is suspended, bar 0.2 s, so that a suspended job doesn't time out.
    """
