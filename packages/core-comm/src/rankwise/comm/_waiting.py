"""Waits that can end: they run in short pauses, between which the waiter looks around."""

import math
import time

# How soon a wait notices a dead peer or an abort. Each look costs well under a millisecond.
PAUSE_SECONDS = 0.1
DEFAULT_TIMEOUT_SECONDS = 300.0


class Deadline:
    __slots__ = ("_at",)

    def __init__(self, seconds: float | None) -> None:
        self._at = math.inf if seconds is None else time.monotonic() + seconds

    def passed(self) -> bool:
        return time.monotonic() >= self._at

    def pause(self) -> float:
        """How long the next pause may last."""
        return max(0.0, min(PAUSE_SECONDS, self._at - time.monotonic()))


def check_timeout(timeout: float) -> None:
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
