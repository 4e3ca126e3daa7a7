"""Putting Ctrl-C off until the driver is at a point where it loses nothing."""

import _thread
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from rankwise.comm.runtime.platform import now

_PATIENCE_SECONDS = 1.0
_LOOK_SECONDS = 0.05


class Interrupts:
    """While it is entered, SIGINT's handler runs in `check`. Should the driver be stuck elsewhere,
    it runs there, once the patience is used up. Off the main thread this does nothing."""

    def __init__(self) -> None:
        self._handler: Callable[[int, FrameType | None], Any] | None = None
        self._patience = _PATIENCE_SECONDS
        self._presses: list[float] = []  # when each that is put off came
        self._is_overdue = False
        self._raised: BaseException | None = None

    def __enter__(self) -> "Interrupts":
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
    def patience(self, seconds: float) -> Iterator[None]:
        earlier, self._patience = self._patience, seconds
        try:
            if not seconds:
                self.check()
            yield
        finally:
            self._patience = earlier

    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        is_overdue, self._is_overdue = self._is_overdue, False
        if not is_overdue:
            self._presses.append(now())
        if self._presses and (is_overdue or not self._patience):
            self._deliver(frame)
        elif len(self._presses) == 1:
            # Not through `threading`, whose locks the interrupted code may hold.
            _thread.start_new_thread(self._remind, (self._presses,))

    def _remind(self, presses: list[float]) -> None:
        while self._presses is presses:
            patience = self._patience if len(presses) == 1 else _PATIENCE_SECONDS
            if now() - presses[0] >= patience:
                self._is_overdue = True
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
                return
            time.sleep(_LOOK_SECONDS)

    def _deliver(self, frame: FrameType | None) -> None:
        assert self._handler is not None
        self._presses = []
        try:
            self._handler(signal.SIGINT, frame)
        except BaseException as error:
            self._raised = error
            raise
