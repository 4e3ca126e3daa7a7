"""The engine's side of a push: transferring new weights to the workers while the old ones serve."""

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

from rankwise.comm import ClosedError, WorkerGroup
from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.resharding import Route, Routes, route
from rankwise.comm.runtime.threads import SerialExecutor
from rankwise.serve._weight_update.protocol import StartPush
from rankwise.serve._weight_update.receiver import WeightReceiver


class _Executor(Protocol):
    group: WorkerGroup

    def call_receivers(self, task: str, method: Callable[..., Any], *by_rank: Any) -> list[Any]: ...


class WeightUpdate:
    """Runs on `thread`, so that one update is closed before the next one starts."""

    def __init__(
        self,
        command: StartPush,
        executor: _Executor,
        dtype: str,
        timeout: float,
        thread: SerialExecutor,
        wake: Callable[[], None],
    ) -> None:
        self._command, self._executor = command, executor
        self._dtype, self._timeout = dtype, timeout
        self._thread, self._wake = thread, wake
        self._is_closed = False
        self._routes: list[Routes] | None = None
        self._transferred: Future[None] = thread.submit(self._transfer)
        self._transferred.add_done_callback(lambda _: wake())

    def _transfer(self) -> None:
        self._routes = self._open_routes()
        self._wake()
        while not all(self._executor.call_receivers("answer", WeightReceiver.has_arrived)):
            if self._is_closed:
                raise ClosedError("the push was called off")

    def _open_routes(self) -> list[Routes]:
        places, workers = self._command.places, self._executor.group.workers
        names = {part.name for held in self._command.held for part in held}
        ask = functools.partial(WeightReceiver.wanted, pushed_names=names)
        chunks = route(
            self._command.held,
            self._executor.call_receivers("answer", ask),
            lambda sender, rank: places[sender].shares_memory_with(workers[rank].place),
        )
        senders = [
            {sender: (places[sender], own[rank]) for sender, own in enumerate(chunks) if own[rank]}
            for rank in range(len(workers))
        ]
        open_ = functools.partial(WeightReceiver.open, silence_seconds=self._timeout)
        addresses = self._executor.call_receivers("make room for new weights", open_, senders)
        return [
            Routes(
                self._dtype,  # type: ignore[arg-type]
                [
                    Route(rank, f"serving {worker.name}", addresses[rank][sender], own[rank])
                    for rank, worker in enumerate(workers)
                    if own[rank]
                ],
            )
            for sender, own in enumerate(chunks)
        ]

    def take_routes(self) -> list[Routes] | None:
        """The routes to send to the training ranks. They are returned only once."""
        if (routes := self._routes) is not None:
            self._routes = None
        return routes

    @property
    def has_arrived(self) -> bool:
        return self._transferred.done() and self._transferred.exception() is None

    @property
    def failure(self) -> Failure | None:
        error = self._transferred.exception() if self._transferred.done() else None
        return None if error is None else Failure("broken", str(error))

    def swap(self) -> None:
        """If this raises, the workers hold parts of two versions."""
        swap = WeightReceiver.swap_some
        while not all(self._executor.call_receivers("swap their weights", swap)):
            pass

    def close(self) -> None:
        self._is_closed = True
        # It can fail only if a worker is lost, which the watchdog reports.
        self._thread.submit(self._executor.call_receivers, "answer", WeightReceiver.close)
