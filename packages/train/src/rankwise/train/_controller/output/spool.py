"""A bounded queue to a destination that may be slow, or may stop taking anything."""

import contextlib
from collections.abc import Callable
from typing import Any

from rankwise.comm.runtime.failures import PAUSE_SECONDS
from rankwise.comm.runtime.platform import now
from rankwise.comm.runtime.threads import Notifier, SerialExecutor

_MOST_BYTES = 8 * 2**20
_BYTES_PER_WRITE = 1024  # the memory of a queued write, beside its data
_STALL_SECONDS = 2.0


class Spool:
    """A slow destination slows the writer, as it would a plain script. A stalled one doesn't."""

    def __init__(self, name: str) -> None:
        self._thread, self._changed = SerialExecutor(name), Notifier()
        self._submitted = self._done = 0  # bytes; each has one thread that changes it
        self._progress_at = now()

    def has_room(self) -> bool:
        """Waits for room, for as long as the destination makes progress."""
        return self._await(lambda: self._submitted - self._done < _MOST_BYTES, _STALL_SECONDS)

    def submit(self, size: int, write: Callable[..., object], *args: Any) -> None:
        if self._submitted == self._done:
            self._progress_at = now()
        self._submitted += size + _BYTES_PER_WRITE
        self._thread.submit(self._run, size + _BYTES_PER_WRITE, write, args)

    def _run(self, size: int, write: Callable[..., object], args: tuple[Any, ...]) -> None:
        with contextlib.suppress(BaseException):  # the user's sys.stdout may be anything
            write(*args)
        self._progress_at = now()
        self._done += size
        self._changed.notify_all()

    def flush(self, stall_seconds: float | None = None) -> bool:
        """Whether the writes so far were done before the destination stalled for that long."""
        wanted = self._submitted
        seconds = _STALL_SECONDS if stall_seconds is None else stall_seconds
        return self._await(lambda: self._done >= wanted, seconds)

    def _await(self, is_ready: Callable[[], bool], stall_seconds: float) -> bool:
        while not is_ready():
            if now() - self._progress_at >= stall_seconds:
                return False
            self._changed.wait(PAUSE_SECONDS, is_ready)
        return True

    def stop(self) -> None:
        self._thread.stop()
