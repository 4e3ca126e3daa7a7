"""Futures and notifications without locks, which Ctrl-C could leave held."""

import contextlib
import queue
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, Future, _base, wait
from typing import Any, TypeVar

from rankwise.comm.runtime.failures import diagnose, wait_until

T = TypeVar("T")

_CANCELLED = (_base.CANCELLED, _base.CANCELLED_AND_NOTIFIED)
_DONE = (_base.FINISHED, *_CANCELLED)


class GatherTimeout(Exception):
    def __init__(self, indices: list[int]) -> None:
        self.indices = indices  # of the futures that were not done


def gather(futures: Sequence[Future[T]], timeout: float | None = None) -> list[T]:
    """Returns all results. If any future fails, raises the root cause as soon as it is known."""
    pending, errors = list(futures), list[BaseException]()

    def collect(pause: float) -> list[BaseException]:
        if pending:
            wait_for_any(pending, pause)
        for future in [future for future in pending if future.done()]:
            pending.remove(future)
            if (error := future.exception()) is not None:
                errors.append(error)
        return errors

    wait_until(lambda pause: collect(pause) or not pending, timeout)
    if errors and (cause := diagnose(collect, lambda: not pending)) is not None:
        raise cause
    if pending:
        raise GatherTimeout([index for index, future in enumerate(futures) if future in pending])
    return [future.result() for future in futures]


def wait_for_futures(futures: Iterable[Future[Any]], seconds: float | None) -> bool:
    """Whether all were done within `seconds`."""
    pending = [future for future in futures if not future.done()]

    def attempt(pause: float) -> bool:
        while pending and wait_for_any(pending[-1:], pause):
            pending.pop()
            pause = 0.0
        return not pending

    return wait_until(attempt, seconds)


def wait_for_any(futures: list[Future[Any]], pause: float) -> bool:
    """Whether any of the futures is done, after a wait of at most `pause` seconds."""
    notifiers = [future._settled for future in futures if isinstance(future, SafeFuture)]
    if len(notifiers) < len(futures):
        wait(futures, pause, _base.FIRST_COMPLETED)
    else:
        _sleep(notifiers, pause, lambda: any(future.done() for future in futures))
    return any(future.done() for future in futures)


class Notifier:
    """A `threading.Condition` without a lock.

    Ctrl-C inside a Condition can leave its lock held, and so block another thread for good.
    """

    def __init__(self) -> None:
        self._sleepers: set[queue.SimpleQueue[None]] = set()

    def wait(self, pause: float, is_ready: Callable[[], object]) -> None:
        """Sleeps until `notify_all` or for `pause` seconds, unless `is_ready()` already."""
        _sleep([self], pause, is_ready)

    def notify_all(self) -> None:
        for sleeper in self._sleepers.copy():
            sleeper.put(None)


def _sleep(notifiers: list[Notifier], pause: float, is_ready: Callable[[], object]) -> None:
    sleeper: queue.SimpleQueue[None] = queue.SimpleQueue()
    try:
        for notifier in notifiers:
            notifier._sleepers.add(sleeper)
        if not is_ready():
            with contextlib.suppress(queue.Empty):
                sleeper.get(timeout=pause)
    finally:
        for notifier in notifiers:
            notifier._sleepers.discard(sleeper)


class SafeFuture(Future[T]):
    """A Future that is read and awaited without its lock, so Ctrl-C may come at any point.

    Timeouts exclude time that the process was suspended. Even a falsy exception is raised.
    """

    def __init__(self) -> None:
        super().__init__()
        self._settled = settled = Notifier()
        self._done_callbacks.append(lambda _: settled.notify_all())  # type: ignore[attr-defined]

    def done(self) -> bool:
        return self._state in _DONE

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not (self.done() or wait_until(self._pause, timeout)):
            raise TimeoutError
        if self._state in _CANCELLED:
            raise CancelledError
        return self._exception

    def result(self, timeout: float | None = None) -> T:
        if (error := self.exception(timeout)) is None:
            return self._result  # type: ignore[return-value]
        try:
            raise error
        finally:
            del self, error  # the traceback holds this frame, which must not hold the error

    def _pause(self, seconds: float) -> bool:
        self._settled.wait(seconds, self.done)
        return self.done()
