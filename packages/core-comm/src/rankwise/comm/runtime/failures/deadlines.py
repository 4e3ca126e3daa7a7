"""Deadlines. A wait sleeps in short pauses, and checks between them whether to give up."""

import math
from collections.abc import Callable

from rankwise.comm.runtime.platform import now

# How soon a wait notices a dead peer or an abort. Each check costs well under a millisecond.
PAUSE_SECONDS = 0.1
DEFAULT_TIMEOUT_SECONDS = 300.0


class Deadline:
    __slots__ = ("_at",)

    def __init__(self, seconds: float | None) -> None:
        self._at = math.inf if seconds is None else now() + seconds

    def passed(self) -> bool:
        return now() >= self._at

    def pause(self) -> float:
        """How long the next pause may last."""
        return max(0.0, min(PAUSE_SECONDS, self._at - now()))


def check_timeout(timeout: float) -> None:
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")


def wait_until(attempt: Callable[[float], object], seconds: float | None) -> bool:
    """Repeats `attempt(pause)` until its result is true. False if `seconds` pass first."""
    deadline = Deadline(seconds)
    while not attempt(deadline.pause()):
        if deadline.passed():
            return bool(attempt(0.0))
    return True
