"""The driver's handles on one worker, and on an object that lives in it."""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from rankwise.comm._errors import ClosedError, WorkerDiedError
from rankwise.comm.devices._layout import WorkerMetadata
from rankwise.comm.runtime.channels import encode, snapshot
from rankwise.comm.runtime.platform import Place
from rankwise.comm.runtime.threads import SerialExecutor, submit_to_each
from rankwise.comm.runtime.version import HOSTNAME, VERSION
from rankwise.comm.runtime.workers import rpc
from rankwise.comm.runtime.workers.launcher import WorkerConnection, WorkerGone

T = TypeVar("T")


class WorkerHandle:
    metadata: WorkerMetadata
    place: Place

    def __init__(self, connection: WorkerConnection, slot: int, interrupt_kills: bool) -> None:
        self._connection = connection
        self.rank, self.name = slot, f"worker {slot}"
        self._thread = SerialExecutor(f"rankwise-worker-{slot}")
        self._in_call = False
        self._closed = False
        # Completes when the worker is running, and `metadata` and `place` are set.
        self.started = self._thread.submit(self._initialize, interrupt_kills)

    def _initialize(self, interrupt_kills: bool) -> None:
        request = snapshot(
            encode((rpc.initialize, (HOSTNAME, VERSION, sys.path, interrupt_kills), {}))
        )
        self.metadata, self.place = self._call(request)

    def execute(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        return self.execute_async(function, *args, **kwargs).result()

    def execute_async(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return call_each([self], function, args, kwargs)[0]

    def bypass_ray(self) -> None:
        """Lets later calls use `run_on_main_thread`, which would keep Ray from delivering any."""
        self._connection.bypass_ray(self.place)

    def _call(self, request: list[bytearray]) -> Any:
        self._in_call = True
        try:
            self._check_open()
            reply = self._connection.exchange(request)
        except WorkerGone as how:
            self._check_open()
            raise WorkerDiedError(
                f"{self.name} {how}; look for the cause in its output, or in `dmesg` if the "
                "machine ran out of memory",
                self.rank,
            ) from None
        finally:
            self._in_call = False
        try:
            return rpc.outcome(reply, self.name)
        except Exception:
            self._check_open()  # Ray ends an actor by raising SystemExit in its call
            raise

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError(f"{self.name} was shut down with its group")

    def _set_rank(self, rank: int) -> Future[None]:
        self.rank = rank
        self.name = f"rank {rank} (pid {self.metadata.pid} on {self.metadata.hostname})"
        return self.execute_async(rpc.set_name, self.name)

    def _end(self, at_once: bool) -> None:
        self._closed = True
        self._connection.end(at_once or self._in_call)
        self._thread.stop()

    def _join(self) -> None:
        self._thread.stop(wait_seconds=5.0)

    def __repr__(self) -> str:
        return f"<worker: {self.name}>"


def call_each(
    workers: Sequence[WorkerHandle],
    function: Callable[..., T],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> list[Future[T]]:
    """Submits a call to all workers or, if interrupted, to none, so collectives stay matched."""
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

    def __init__(self, worker: WorkerHandle, key: int) -> None:
        self.worker, self._key = worker, key

    def execute(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Runs `function(the object, *args, **kwargs)` where the object lives."""
        return self.execute_async(function, *args, **kwargs).result()

    def execute_async(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return self.worker.execute_async(rpc.apply, self._key, function, *args, **kwargs)

    def __repr__(self) -> str:
        return f"<object on {self.worker.name}>"
