"""Makes `is_preempted()` turn true at the same call on all ranks, whatever their speeds.

The driver pauses the flag on every rank, and learns how many calls each has made. It then resumes
them, with the number of the first call that returns True: one more than the highest count.
"""

import functools
import threading

from rankwise.comm.runtime.failures import wait_until

# A paused rank goes on after this long, even if the driver never resumes it.
_MOST_PAUSE_SECONDS = 10.0


class PreemptionFlag:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self.was_seen = False
        self._calls = 0
        self._is_paused = False
        self._first_true: int | None = None

    def is_set(self) -> bool:
        with self._changed:
            if self._is_paused:
                is_resumed = functools.partial(self._changed.wait_for, lambda: not self._is_paused)
                wait_until(is_resumed, _MOST_PAUSE_SECONDS)
            self._calls += 1
            self.was_seen |= self._first_true is not None and self._calls >= self._first_true
            return self.was_seen

    def pause(self) -> int:
        with self._changed:
            self._is_paused = True
            return self._calls

    def resume(self, first_true: int | None) -> None:
        with self._changed:
            self._is_paused, self._first_true = False, first_true
            self._changed.notify_all()
