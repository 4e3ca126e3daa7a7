"""A thread that runs calls one after another."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class SerialThread:
    """Unlike a ThreadPoolExecutor, a call that is stuck here can't keep the process alive."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=_drain, args=(self._calls,), name=name, daemon=True)
        self._thread.start()

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, function, args))
        return future

    def stop(self, wait_seconds: float = 0.0) -> None:
        """Ends the thread after the calls submitted so far."""
        self._calls.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(wait_seconds)


def start_call(name: str, function: Callable[..., T], *args: Any) -> Future[T]:
    """One call on a thread of its own, which can be left behind if it never returns."""
    future: Future[T] = Future()
    threading.Thread(target=settle, args=(future, function, *args), name=name, daemon=True).start()
    return future


def _drain(calls: queue.SimpleQueue[Any]) -> None:
    while (call := calls.get()) is not None:
        settle(call[0], call[1], *call[2])
        del call  # its arguments may be large


def settle(future: Future[T], function: Callable[..., T], *args: Any) -> None:
    """Gives `future` the outcome of the call, unless it was cancelled first."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)
