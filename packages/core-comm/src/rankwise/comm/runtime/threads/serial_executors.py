"""Background threads. Calls on one lane keep their order; lanes don't wait for each other.

There is no lock here, so that Ctrl-C can leave none held.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from rankwise.comm.runtime.threads.serial import SerialExecutor

T = TypeVar("T")


class SerialExecutors:
    def __init__(self) -> None:
        self._threads: dict[str, SerialExecutor] = {}
        self.busy: dict[object, str] = {}  # the lane of each unfinished call

    def submit(self, lane: str, function: Callable[..., T], *args: Any) -> Future[T]:
        thread = self._threads.get(lane) or self._threads.setdefault(
            lane, SerialExecutor(f"rankwise-{lane}")
        )
        ticket = object()
        self.busy[ticket] = lane  # first, so that no call runs which `drain` doesn't know of
        return thread.submit(_run, self.busy, ticket, function, args)

    def drain(self, lane: str | None = None) -> None:
        """Waits for the calls on `lane`, or on all lanes."""
        for name in set(self.busy.copy().values()):
            if lane in (None, name) and (thread := self._threads.get(name)):
                thread.flush()

    def stop(self, wait_seconds: float = 0.0) -> None:
        threads, self._threads = self._threads, {}
        for thread in threads.values():
            thread.stop(wait_seconds)


def _run(
    busy: dict[object, str], ticket: object, function: Callable[..., T], args: tuple[Any, ...]
) -> T:
    try:
        return function(*args)
    finally:
        del busy[ticket]
