"""Telling all ranks of a preemption at the same point, though they run at different speeds.

The driver first holds each rank at its current count of questions, and then names the first
question that gets a yes: one that no rank has asked yet.
"""

import threading

from rankwise.comm.runtime.failures import wait_until

# A rank goes on without the driver's word after this long.
_HOLD_SECONDS = 10.0


class Notice:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self.was_given = False
        self._asked = 0
        self._is_held = False
        self._first_yes: int | None = None

    def ask(self) -> bool:
        with self._changed:
            if self._is_held:
                wait_until(self._is_released_within, _HOLD_SECONDS)
            self._asked += 1
            self.was_given |= self._first_yes is not None and self._asked >= self._first_yes
            return self.was_given

    def _is_released_within(self, seconds: float) -> bool:
        return self._changed.wait_for(lambda: not self._is_held, seconds)

    def hold(self) -> int:
        with self._changed:
            self._is_held = True
            return self._asked

    def release(self, first_yes: int | None) -> None:
        with self._changed:
            self._is_held, self._first_yes = False, first_yes
            self._changed.notify_all()
