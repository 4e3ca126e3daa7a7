"""Keeping a rank from getting far ahead of a busy driver, which alone deletes checkpoints."""

import math
import threading

from rankwise.comm.runtime.failures import PAUSE_SECONDS
from rankwise.comm.runtime.platform import now


class Backlog:
    def __init__(self, most_checkpoints: int | None) -> None:
        self._room = None if most_checkpoints is None else threading.Semaphore(most_checkpoints)
        self._held_at = -math.inf

    def add_checkpoint(self) -> None:
        while (room := self._room) and not room.acquire(timeout=PAUSE_SECONDS):
            self.note_held()

    def acknowledge(self) -> None:
        """The driver has got to one more checkpoint."""
        if room := self._room:
            room.release()

    def stop(self) -> None:
        self._room = None

    def note_held(self) -> None:
        self._held_at = now()

    def seconds_since_held(self) -> float:
        return now() - self._held_at
