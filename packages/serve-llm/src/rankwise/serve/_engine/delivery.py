"""The engine's side of a push: bringing the new weights to the workers while the old ones serve."""

import functools
from collections.abc import Callable
from concurrent.futures import Future

from rankwise.comm import ClosedError
from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.resharding import Route, Routes, route
from rankwise.comm.runtime.threads import SerialExecutor
from rankwise.serve._engine.executor import Executor
from rankwise.serve._engine.protocol import Push
from rankwise.serve._engine.sizing import EngineSizes
from rankwise.serve._worker.intake import Intake


class Delivery:
    """Works on `thread`, which keeps one delivery's end ahead of the next one's start."""

    def __init__(
        self,
        push: Push,
        plan: EngineSizes,
        executor: Executor,
        thread: SerialExecutor,
        wake: Callable[[], None],
    ) -> None:
        self._push, self._plan, self._executor = push, plan, executor
        self._thread, self._wake = thread, wake
        self._is_closed = False
        self._routes: list[Routes] | None = None
        self._arrival: Future[None] = thread.submit(self._deliver)
        self._arrival.add_done_callback(lambda _: wake())

    def _deliver(self) -> None:
        self._routes = self._open_routes()
        self._wake()
        while not all(self._executor.ask_intakes("answer", Intake.has_arrived)):
            if self._is_closed:
                raise ClosedError("the push was called off")

    def _open_routes(self) -> list[Routes]:
        places, workers = self._push.places, self._executor.group.workers
        offered = {part.name for held in self._push.held for part in held}
        parcels = route(
            self._push.held,
            self._executor.ask_intakes("answer", functools.partial(Intake.wanted, offered=offered)),
            lambda sender, rank: places[sender].shares_memory_with(workers[rank].place),
        )
        senders = [
            {sender: (places[sender], own[rank]) for sender, own in enumerate(parcels) if own[rank]}
            for rank in range(len(workers))
        ]
        open_ = functools.partial(Intake.open, silence_seconds=self._plan.options.worker_timeout)
        addresses = self._executor.ask_intakes("make room for new weights", open_, senders)
        return [
            Routes(
                self._plan.settings.weight_dtype,  # type: ignore[arg-type]
                [
                    Route(rank, f"serving {worker.name}", addresses[rank][sender], own[rank])
                    for rank, worker in enumerate(workers)
                    if own[rank]
                ],
            )
            for sender, own in enumerate(parcels)
        ]

    def take_routes(self) -> list[Routes] | None:
        """What the training ranks must be told, once."""
        if (routes := self._routes) is not None:
            self._routes = None
        return routes

    @property
    def has_arrived(self) -> bool:
        return self._arrival.done() and self._arrival.exception() is None

    @property
    def failure(self) -> Failure | None:
        error = self._arrival.exception() if self._arrival.done() else None
        return None if error is None else Failure("broken", str(error))

    def swap(self) -> None:
        """If this raises, the workers hold parts of two versions."""
        while not all(self._executor.ask_intakes("swap their weights", Intake.swap_some)):
            pass

    def close(self) -> None:
        self._is_closed = True
        # It can fail only if a worker is lost, which the watchdog reports.
        self._thread.submit(self._executor.ask_intakes, "answer", Intake.close)
