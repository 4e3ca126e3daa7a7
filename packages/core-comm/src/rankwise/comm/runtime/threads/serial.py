"""Threads that run calls. Starting one and giving it a call take no lock, for Ctrl-C's sake."""

import _thread
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from rankwise.comm.runtime.failures import PAUSE_SECONDS
from rankwise.comm.runtime.threads.futures import SafeFuture, wait_for_any, wait_for_futures

T = TypeVar("T")

_current = threading.local()


class SerialExecutor:
    """Unlike a ThreadPoolExecutor, a call that is stuck here can't keep the process alive."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # Whatever is not a call stops the thread, as this does when the handle is dropped.
        dropped = weakref.ref(self, self._calls.put)
        self._ended = start_call(name, _drain, self._calls, dropped)

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        return submit_to_each([self], [function], *args)[0]

    def flush(self) -> None:
        """Waits for the calls submitted so far, unless it is called from one of them."""
        if not self._is_current():
            either: list[Future[Any]] = [self.submit(int), self._ended]
            while not wait_for_any(either, PAUSE_SECONDS):
                pass

    def stop(self, wait_seconds: float = 0.0) -> None:
        """Ends the thread after the calls submitted so far."""
        self._calls.put(None)
        if wait_seconds and not self._is_current():
            wait_for_futures([self._ended], wait_seconds)

    def _is_current(self) -> bool:
        return getattr(_current, "calls", None) is self._calls


def submit_to_each(
    threads: Sequence[SerialExecutor], functions: Sequence[Callable[..., T]], *args: Any
) -> list[Future[T]]:
    """Gives each thread its call. An interrupt leaves all of them submitted, or none."""
    calls: list[tuple[Future[T], Any, Any]] = [(SafeFuture(), each, args) for each in functions]
    # No Python code runs inside this loop, and so no signal handler.
    list(map(queue.SimpleQueue.put, [thread._calls for thread in threads], calls))
    return [call[0] for call in calls]


def start_call(name: str, function: Callable[..., T], *args: Any) -> Future[T]:
    """One call on a thread of its own, which can be left behind if it never returns."""
    future: Future[T] = SafeFuture()
    # `Thread.start` waits on a Condition, so it is called where no interrupt can reach it.
    _thread.start_new_thread(_start, (name, (future, function, *args)))
    return future


def _start(name: str, call: tuple[Any, ...]) -> None:
    try:
        threading.Thread(target=settle, args=call, name=name, daemon=True).start()
    except RuntimeError:  # there is no room for another thread
        settle(*call)


def _drain(calls: queue.SimpleQueue[Any], _dropped: object) -> None:
    _current.calls = calls
    while isinstance(call := calls.get(), tuple):
        settle(call[0], call[1], *call[2])
        del call  # its arguments may be large


def settle(future: Future[T], function: Callable[..., T], *args: Any) -> None:
    """Gives `future` the outcome of the call, unless it was cancelled first."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)
