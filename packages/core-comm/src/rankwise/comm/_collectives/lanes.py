"""Background threads. Calls on one lane keep their order; lanes don't wait for each other."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from rankwise.comm._serial import SerialThread

T = TypeVar("T")


class Lanes:
    def __init__(self) -> None:
        self._threads: dict[str, SerialThread] = {}
        self._lock = threading.RLock()
        self.last: dict[str, Future[Any]] = {}  # each busy lane's latest call

    def submit(self, lane: str, function: Callable[..., T], *args: Any) -> Future[T]:
        with self._lock:
            if lane not in self._threads:
                self._threads[lane] = SerialThread(f"rankwise-{lane}")
            future = self.last[lane] = self._threads[lane].submit(function, *args)
        future.add_done_callback(lambda done: self._forget(lane, done))
        return future

    def _forget(self, lane: str, future: Future[Any]) -> None:
        with self._lock:
            if self.last.get(lane) is future:
                del self.last[lane]

    def drain(self, lane: str | None = None) -> None:
        """Waits for the calls on `lane`, or on all lanes."""
        if self.last:
            with self._lock:
                pending = [future for name, future in self.last.items() if lane in (None, name)]
            wait(pending)

    def stop(self, wait_seconds: float = 0.0) -> None:
        with self._lock:
            threads, self._threads = self._threads, {}
        for thread in threads.values():
            thread.stop(wait_seconds)
