"""What ranks tell each other on their control links, and what a rank concludes from it."""

from collections.abc import Mapping

import msgspec

from rankwise.comm._collectives.control.watch import PeerExit
from rankwise.comm.runtime.failures import Failure


class Left(msgspec.Struct, tag=True):
    """The rank destroyed its communicator, after this many collectives."""

    finished: int


class Lost(msgspec.Struct, tag=True):
    """A control link to the rank broke, with no word from it."""


class Position(msgspec.Struct, tag=True):
    """Where the rank is. One that `asks` is a roll call, which every rank answers with its own."""

    serial: int
    asks: bool
    finished: int
    idle_seconds: float | None  # since its collective last advanced; None if it is in none


class Notice(msgspec.Struct, array_like=True):
    rank: int
    news: Left | Lost | Failure | Position


def neighbours(rank: int, size: int) -> set[int]:
    """The ranks at a distance of 1, 2, 4 and so on, both ways around the ring of ranks."""
    distances = [1 << power for power in range((size - 1).bit_length())]
    return {(rank + sign * distance) % size for distance in distances for sign in (1, -1)}


def status_of(news: Left | Lost | Failure) -> Failure | PeerExit:
    if isinstance(news, Failure):
        return news
    return PeerExit.LEFT if isinstance(news, Left) else PeerExit.DIED


def judge_roll_call(
    finished: int, answers: Mapping[int, Position | None], timeout: float
) -> tuple[list[int], float | None]:
    """For a rank that has waited `timeout` in the collective after its first `finished`.

    Returns the ranks to blame; or, if the wait should go on, how long ago a rank last advanced.
    A rank that only waits for another is not to blame. One that doesn't answer is frozen, unless
    the others still advance: then it may have finished, and be too busy to answer.
    """
    behind = {rank: at for rank, at in answers.items() if at and at.finished <= finished}
    late = [rank for rank, at in behind.items() if at.idle_seconds is None]
    idle = min((at.idle_seconds or 0.0 for at in behind.values()), default=timeout)
    if not late and idle < timeout / 2:
        return [], idle
    return sorted([*late, *(rank for rank, at in answers.items() if at is None)]), None
