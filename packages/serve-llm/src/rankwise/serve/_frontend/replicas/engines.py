"""Starting the replicas' engines, side by side, and ending them at any stage of that."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Self, TypeVar

from rankwise.comm import SetupError
from rankwise.comm.runtime.platform import host_memory
from rankwise.comm.runtime.threads import gather, settle, start_call, wait_for_futures
from rankwise.comm.runtime.workers import ray_runtime
from rankwise.serve._config import EngineOptions
from rankwise.serve._engine.engine import Engine, ReportCallback
from rankwise.serve._engine.launch import is_ray_driver
from rankwise.serve._engine.process import EngineLauncher, EngineProcess
from rankwise.serve._engine.protocol import EngineReport
from rankwise.serve._engine.sizing import EnginePlan
from rankwise.serve._engine.survey import plans_of_replicas

T = TypeVar("T")

_ABORT_SECONDS = 10.0
_PROCESS_BYTES = 2**27  # less than a process takes once it has imported torch


class ReplicaEngine:
    """One engine, from the start of its process to its end."""

    def __init__(self, options: EngineOptions, index: int) -> None:
        # Engines in one process would take turns on the GIL, so each gets its own if it can.
        self.launcher = EngineLauncher(options, is_ray_driver(options), index)
        self._loaded = Future[Engine | EngineProcess]()
        self._early_reports: list[EngineReport] = []
        self._on_report: ReportCallback = self._early_reports.append
        self._reporting, self._is_closed = threading.Lock(), False

    @property
    def engine(self) -> Engine | EngineProcess:
        return self._loaded.result()

    def load(self, plan: EnginePlan) -> None:
        settle(self._loaded, self.launcher.launch, plan, self._report)
        self._loaded.result()

    def listen(self, on_report: ReportCallback) -> None:
        """It first gets the reports that came before, which may tell of a failure."""
        with self._reporting:
            self._on_report = on_report
            while self._early_reports:
                on_report(self._early_reports.pop(0))

    def _report(self, report: EngineReport) -> None:
        with self._reporting:
            if not self._is_closed:
                self._on_report(report)

    def close(self) -> None:
        self._is_closed = True
        if self._loaded.cancel() or not self._loaded.done():
            self.launcher.abort()
        self._loaded.add_done_callback(self._close_loaded)

    def _close_loaded(self, loaded: Future[Engine | EngineProcess]) -> None:
        if loaded.cancelled() or loaded.exception() is not None:
            self.launcher.abort()
        else:
            loaded.result().close()


class ReplicaLauncher:
    """As `EngineLauncher`, for all replicas."""

    def __init__(self, options: EngineOptions) -> None:
        count = options.data_parallel_size
        # The processes start before anything is sized, so a slip of the finger must not get there.
        if not is_ray_driver(options) and count > (most := host_memory().free // _PROCESS_BYTES):
            raise SetupError(
                f"data_parallel_size (--data-parallel-size) is {count}, but this machine's free "
                f"memory holds the engines of at most {most} replicas; lower it"
            )
        self.engines = [ReplicaEngine(options, index) for index in range(count)]
        self._launchers = contextlib.ExitStack()

    def launch(self, plan: EnginePlan) -> list[EnginePlan]:
        """All workers start before any loads, so that they can share out what their machines have.

        Returns each replica's plan, which also fits an engine that replaces it.
        """
        engines = self.engines
        if is_ray_driver(plan.options):
            ray_runtime.connect()  # here, or each replica's thread would
        plans = plans_of_replicas(self._for_each(lambda i: engines[i].launcher.survey(plan)))
        self._for_each(lambda i: engines[i].load(plans[i]))
        for index, each in enumerate(plans):
            if each.checksums != plans[0].checksums:
                raise SetupError(
                    f"replicas 0 and {index} read different weights; give every node the same "
                    "checkpoint, and leave it alone while they start"
                )
        return plans

    def _for_each(self, step: Callable[[int], T]) -> list[T]:
        def named(index: int) -> T:
            try:
                return step(index)
            except Exception as error:
                error.add_note(f"Raised while replica {index} started")
                raise

        indices = range(len(self.engines))
        return gather([start_call("rankwise-replica", named, index) for index in indices])

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as launchers:
            for each in self.engines:
                launchers.enter_context(each.launcher)
            self._launchers = launchers.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            closing = close_all([each.close for each in self.engines])
            wait_for_futures(closing, 0 if kind is KeyboardInterrupt else _ABORT_SECONDS)
        self._launchers.__exit__(kind, None, None)


def close_all(closers: Sequence[Callable[[], None]]) -> list[Future[None]]:
    """Side by side, since a frozen one takes seconds."""
    return [start_call("rankwise-replica-close", close) for close in closers]
