"""The driver's handles on one worker, and on an object that lives in it."""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from rankwise.comm._channels.codec import encode, snapshot
from rankwise.comm._errors import ClosedError, WorkerDiedError
from rankwise.comm._place import Place
from rankwise.comm._serial import SerialThread, submit_to_each
from rankwise.comm._workers import resident
from rankwise.comm._workers.link import Link, LinkBroken
from rankwise.comm.devices._layout import WorkerMetadata

T = TypeVar("T")


class Worker:
    metadata: WorkerMetadata
    _place: Place

    def __init__(self, link: Link, slot: int, interrupt_kills: bool) -> None:
        self._link = link
        self._rank, self._name = slot, f"worker {slot}"
        self._thread = SerialThread(f"rankwise-worker-{slot}")
        self._in_call = False
        self._closed = False
        # Once this is done, the worker runs and has its metadata.
        self._started = self._thread.submit(self._introduce, interrupt_kills)

    def _introduce(self, interrupt_kills: bool) -> None:
        request = snapshot(encode((resident.introduce, (sys.path, interrupt_kills), {})))
        self.metadata, self._place = self._call(request)

    def execute(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        return self.execute_async(function, *args, **kwargs).result()

    def execute_async(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return call_each([self], function, args, kwargs)[0]

    def _call(self, request: list[bytearray]) -> Any:
        self._in_call = True
        try:
            self._check_open()
            reply = self._link.exchange(request)
        except LinkBroken as how:
            self._check_open()
            raise WorkerDiedError(
                f"{self._name} {how}; look for the cause in its output, or in `dmesg` if the "
                "machine ran out of memory",
                self._rank,
            ) from None
        finally:
            self._in_call = False
        return resident.outcome(reply, self._name)

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError(f"{self._name} was shut down with its group")

    def _take_rank(self, rank: int) -> Future[None]:
        self._rank = rank
        self._name = f"rank {rank} (pid {self.metadata.pid} on {self.metadata.hostname})"
        return self.execute_async(resident.take_name, self._name)

    def _end(self, at_once: bool) -> None:
        self._closed = True
        self._link.end(at_once or self._in_call)
        self._thread.stop()

    def _join(self) -> None:
        self._thread.stop(wait_seconds=5.0)

    def __repr__(self) -> str:
        return f"<worker: {self._name}>"


def call_each(
    workers: Sequence[Worker],
    function: Callable[..., T],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> list[Future[T]]:
    """An interrupt leaves the call with all of the workers or none, so their collectives agree."""
    request = snapshot(encode((function, args, kwargs)))
    threads, calls = [each._thread for each in workers], [each._call for each in workers]
    for worker in workers:
        worker._check_open()
    futures = submit_to_each(threads, calls, request)
    for worker in workers:
        worker._check_open()  # again: a thread that was stopped meanwhile never takes the call
    return futures


class ObjectHandle:
    """An object made by `WorkerGroup.create`."""

    def __init__(self, worker: Worker, key: int) -> None:
        self._worker, self._key = worker, key

    def execute(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Runs `function(the object, *args, **kwargs)` where the object lives."""
        return self.execute_async(function, *args, **kwargs).result()

    def execute_async(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return self._worker.execute_async(resident.apply, self._key, function, *args, **kwargs)

    def __repr__(self) -> str:
        return f"<object on {self._worker._name}>"
