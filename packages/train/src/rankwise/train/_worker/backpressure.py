"""Blocks a rank that is far ahead of the driver, since only the driver deletes old checkpoints."""

import math
import threading

from rankwise.comm.runtime.failures import PAUSE_SECONDS
from rankwise.comm.runtime.platform import now


class Backpressure:
    def __init__(self, most_checkpoints: int | None) -> None:
        self._room = None if most_checkpoints is None else threading.Semaphore(most_checkpoints)
        self._blocked_at = -math.inf

    def add_checkpoint(self) -> None:
        while (room := self._room) and not room.acquire(timeout=PAUSE_SECONDS):
            self.note_blocked()

    def acknowledge(self) -> None:
        """The driver has taken one more of this rank's checkpoints from its queue."""
        if room := self._room:
            room.release()

    def stop(self) -> None:
        self._room = None

    def note_blocked(self) -> None:
        self._blocked_at = now()

    def seconds_since_blocked(self) -> float:
        return now() - self._blocked_at
