"""Background threads that run calls in order. Nothing here takes a lock that Ctrl-C could leak."""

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
    """One daemon thread. Unlike in a ThreadPoolExecutor, a stuck call can't block exit."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # Any item that is not a call stops the thread, so collecting this executor stops it.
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


class SerialExecutors:
    """Named queues. The calls in a queue keep their order; queues don't wait for each other."""

    def __init__(self) -> None:
        self._threads: dict[str, SerialExecutor] = {}
        self.busy: dict[object, str] = {}  # the queue of each unfinished call

    def submit(self, name: str, function: Callable[..., T], *args: Any) -> Future[T]:
        thread = self._threads.get(name) or self._threads.setdefault(
            name, SerialExecutor(f"rankwise-{name}")
        )
        token = object()
        self.busy[token] = name  # first, so that no call runs which `drain` doesn't know of
        return thread.submit(_run_tracked, self.busy, token, function, args)

    def drain(self, name: str | None = None) -> None:
        """Waits for the calls in the queue `name`, or in all queues."""
        for each in set(self.busy.copy().values()):
            if name in (None, each) and (thread := self._threads.get(each)):
                thread.flush()

    def stop(self, wait_seconds: float = 0.0) -> None:
        threads, self._threads = self._threads, {}
        for thread in threads.values():
            thread.stop(wait_seconds)


def _run_tracked(
    busy: dict[object, str], token: object, function: Callable[..., T], args: tuple[Any, ...]
) -> T:
    try:
        return function(*args)
    finally:
        del busy[token]


def submit_to_each(
    threads: Sequence[SerialExecutor], functions: Sequence[Callable[..., T]], *args: Any
) -> list[Future[T]]:
    """Gives each thread its call. An interrupt leaves all of them submitted, or none."""
    calls: list[tuple[Future[T], Any, Any]] = [(SafeFuture(), each, args) for each in functions]
    # No Python code runs inside this loop, and so no signal handler.
    list(map(queue.SimpleQueue.put, [thread._calls for thread in threads], calls))
    return [call[0] for call in calls]


def start_call(name: str, function: Callable[..., T], *args: Any) -> Future[T]:
    """Runs one call on a new daemon thread, which can be abandoned if the call never returns."""
    future: Future[T] = SafeFuture()
    # `Thread.start` waits on a Condition, so a raw thread calls it, out of Ctrl-C's reach.
    _thread.start_new_thread(_start, (name, (future, function, *args)))
    return future


def _start(name: str, call: tuple[Any, ...]) -> None:
    try:
        threading.Thread(target=settle, args=call, name=name, daemon=True).start()
    except RuntimeError:  # no more threads can be started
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
