"""Defers Ctrl-C until the driver reaches a point where stopping loses no work."""

import _thread
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from rankwise.comm.runtime.platform import now

_DELAY_SECONDS = 1.0
_POLL_SECONDS = 0.05
# A wrapper such as `timeout` passes one Ctrl-C on twice, so signals this close count as one press.
_SAME_PRESS_SECONDS = 0.05


class DeferredInterrupts:
    """Inside this context, SIGINT's handler runs at the next `check`, or wherever the driver is
    once the delay has passed. Off the main thread this does nothing."""

    def __init__(self) -> None:
        self._handler: Callable[[int, FrameType | None], Any] | None = None
        self._delay = _DELAY_SECONDS
        self._presses: list[float] = []  # the time of each deferred Ctrl-C
        self._is_overdue = False
        self._first_press = self._last_press = 0.0  # since a handler last returned without raising
        self._raised: BaseException | None = None

    def __enter__(self) -> "DeferredInterrupts":
        handler = signal.getsignal(signal.SIGINT)
        if callable(handler) and threading.current_thread() is threading.main_thread():
            self._handler = handler
            signal.signal(signal.SIGINT, self._on_signal)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._handler is not None:
            if signal.getsignal(signal.SIGINT) == self._on_signal:  # a callback may have set one
                signal.signal(signal.SIGINT, self._handler)
            if error is self._raised:
                self._raised = None
            self.check()

    def check(self) -> None:
        if self._presses:
            self._deliver(None)
        if self._raised is not None:  # a `__del__` or a bare `except` swallowed it
            raise self._raised

    @contextlib.contextmanager
    def max_delay(self, seconds: float) -> Iterator[None]:
        """Sets how long a first Ctrl-C may be deferred inside the block."""
        earlier, self._delay = self._delay, seconds
        try:
            if not seconds:
                self.check()
            yield
        finally:
            self._delay = earlier

    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        is_overdue, self._is_overdue = self._is_overdue, False
        if not is_overdue:
            self._presses.append(now())
            self._last_press = now()
            self._first_press = self._first_press or self._last_press
        if self._presses and (is_overdue or not self._delay):
            self._deliver(frame)
        elif len(self._presses) == 1:
            # Not through `threading`, whose locks the interrupted code may hold.
            _thread.start_new_thread(self._resend_when_due, (self._presses,))

    def _resend_when_due(self, presses: list[float]) -> None:
        while self._presses is presses:
            delay = self._delay if len(presses) == 1 else _DELAY_SECONDS
            if now() - presses[0] >= delay:
                self._is_overdue = True
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
                return
            time.sleep(_POLL_SECONDS)

    def _deliver(self, frame: FrameType | None) -> None:
        assert self._handler is not None
        self._presses = []
        try:
            self._handler(signal.SIGINT, frame)
        except BaseException as error:
            self._raised = error
            raise
        self._first_press = self._last_press = 0.0


def was_repeated() -> bool:
    """Whether Ctrl-C was pressed again, inside the DeferredInterrupts that is now in force."""
    active = getattr(signal.getsignal(signal.SIGINT), "__self__", None)
    if not isinstance(active, DeferredInterrupts):
        return False
    return active._last_press - active._first_press > _SAME_PRESS_SECONDS
