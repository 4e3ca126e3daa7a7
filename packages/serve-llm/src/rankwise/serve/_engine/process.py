"""The engine in a process of its own, so that the HTTP server's work never delays a step."""

import contextlib
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from rankwise.comm import ClosedError, RankwiseError, WorkerDiedError, WorkerGroup
from rankwise.comm.runtime import channels
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Failure
from rankwise.comm.runtime.platform import LOOPBACK
from rankwise.comm.runtime.threads import (
    GatherTimeout,
    SerialExecutor,
    gather,
    settle,
    wait_for_futures,
)
from rankwise.comm.runtime.workers import fork_supervisor
from rankwise.serve._config import EngineOptions
from rankwise.serve._engine.engine import Engine, ReportCallback
from rankwise.serve._engine.executor import Executor
from rankwise.serve._engine.launch import (
    engine_resources,
    resolve_device,
    start_early,
    start_workers,
    uses_ray,
)
from rankwise.serve._engine.protocol import (
    AddRequests,
    EngineCommand,
    EngineReport,
    PackedRequests,
    Stats,
)
from rankwise.serve._engine.sizing import EnginePlan
from rankwise.serve._engine.survey import WorkerSurvey
from rankwise.serve._log import (
    configure_logging,
    configured_level,
    make_stderr_never_block,
    make_streams_best_effort,
    prefix_lines,
)
from rankwise.serve._models.loaders.checkpoint import Checksums

_FRONTEND = channels.Peer(-1, "the frontend")
_CLOSE_SECONDS = 5.0
_QUIET_SECONDS = 1.0  # after this long without a report, the process is pinged


class EngineLauncher:
    """Starts an engine's processes at once, so that they import torch while this one imports
    transformers. An exception that leaves the `with` block ends them."""

    def __init__(
        self, options: EngineOptions, in_process: bool, replica: int | None = None
    ) -> None:
        self._in_process, self._starter = in_process, ThreadPoolExecutor(1)
        self._host: Future[Any] | None = None
        self._options, self._group = options, Future[WorkerGroup | None]()
        self._replica, self._surveyed = replica, Future[WorkerGroup | None]()

    def _start_host(self, options: EngineOptions) -> WorkerGroup:
        try:
            process = WorkerGroup(
                1,
                launcher="mp",
                resources_per_worker=engine_resources(options),
                timeout=options.worker_timeout,
            )
        except WorkerDiedError as death:  # whose message calls the process a worker
            raise RankwiseError(f"the engine process did not start: {death}") from None
        worker = process.workers[0]
        worker.name = f"the engine process (pid {worker.metadata.pid})"
        return process

    def _create_host(self) -> Any:
        group = self._group.result()
        assert group is not None
        return group.create(_Host, self._options, configured_level(), self._replica)[0]

    def survey(self, plan: EnginePlan) -> WorkerSurvey:
        """Starts a replica's workers, without loading them."""
        if self._host is not None:
            return self._host.result().execute(_Host.survey, plan)  # type: ignore[no-any-return]
        plan, early = resolve_device(plan), self._group.result()
        settle(self._surveyed, lambda: early or start_workers(plan, self._replica))
        return Executor(plan, self._surveyed.result()).survey()

    def launch(self, plan: EnginePlan, on_report: ReportCallback) -> "Engine | EngineProcess":
        group = self._group.result()
        if self._in_process:
            return Engine(plan, on_report, self._surveyed.result() if plan.replica else group)
        assert group is not None
        assert self._host is not None
        return EngineProcess(group, self._host.result(), plan, on_report)

    def __enter__(self) -> Self:
        start = start_early if self._in_process else self._start_host
        try:
            self._starter.submit(settle, self._group, start, self._options)
            if not self._in_process:  # now, since the starter takes no more work after `__exit__`
                self._host = self._starter.submit(self._create_host)
        except BaseException as error:  # Ctrl-C, perhaps once the start is under way
            self.__exit__(type(error))
            raise
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            self.abort()
        self._starter.shutdown(wait=kind is not KeyboardInterrupt)

    def abort(self) -> None:
        for started in (self._group, self._surveyed):
            started.add_done_callback(_end_processes)  # so Ctrl-C needn't wait, and can't skip it


def _end_processes(started: Future[WorkerGroup | None]) -> None:
    if started.exception() is None and (group := started.result()) is not None:
        group.shutdown()


class EngineProcess:
    """Has `Engine`'s interface. Commands and reports travel over ZeroMQ, on loopback."""

    def __init__(
        self, process: WorkerGroup, host: Any, plan: EnginePlan, on_report: ReportCallback
    ) -> None:
        self._on_report, self._timeout = on_report, plan.options.worker_timeout
        self._host, self._name = host, process.workers[0].name
        self.pid = process.workers[0].metadata.pid
        self.is_lost = False  # it has died or frozen, as opposed to giving up
        with contextlib.ExitStack() as owned:
            self._group = owned.enter_context(process)
            self._reports = channels.NetworkReader(channels.Peer(-1, self._name), LOOPBACK)
            owned.callback(self._reports.close)
            plan.checksums.update(self._host.execute(_Host.start, plan, self._reports.address))
            self._commands = channels.NetworkWriter(
                channels.Peer(-1, self._name), self._host.execute(_Host.address)
            )
            owned.callback(self._commands.close)
            self.max_length: int = self._host.execute(_Host.max_length)
            self._sender = SerialExecutor("rankwise-commands")
            owned.callback(self._sender.stop)
            self._owned = owned.pop_all()
        threading.Thread(target=self._listen, name="rankwise-reports", daemon=True).start()

    def send(self, command: EngineCommand) -> None:
        """Never waits. If the engine is gone or frozen, `_listen` says so."""
        frames = channels.encode(
            PackedRequests.of(command) if isinstance(command, AddRequests) else command
        )
        self._sender.submit(self._put, frames)

    def _put(self, frames: channels.Frames) -> None:
        while not self._commands.put(frames, PAUSE_SECONDS):
            pass

    def _listen(self) -> None:
        try:
            while True:
                try:
                    self._on_report(self._reports.recv(_QUIET_SECONDS))
                except TimeoutError:
                    gather(self._group.execute_async(int), self._timeout)
        except GatherTimeout:
            error: Exception = RankwiseError(
                f"{self._name} did not answer for {self._timeout:g} s; look for a frozen "
                "process or an overloaded machine"
            )
        except Exception as symptom:
            error = self._diagnose(symptom)
        self.is_lost = True
        self._on_report(EngineReport([], Stats(), failure=Failure.of(error, "the frontend")))

    def _diagnose(self, symptom: Exception) -> Exception:
        """The launcher knows how the process ended."""
        with contextlib.suppress(GatherTimeout):
            try:
                gather(self._group.execute_async(int), _QUIET_SECONDS)
            except (WorkerDiedError, ClosedError) as end:
                return end
        return symptom

    def close(self) -> None:
        with self._owned, contextlib.suppress(ClosedError):
            wait_for_futures([self._host.execute_async(_Host.close)], _CLOSE_SECONDS)


class _Host:
    """Runs in the engine's process, and connects the `Engine` to the channels."""

    def __init__(self, options: EngineOptions, log_level: int | None, replica: int | None) -> None:
        if not uses_ray(options):
            fork_supervisor(options.worker_timeout)
        make_streams_best_effort()
        if log_level is not None:
            make_stderr_never_block()
            configure_logging(log_level)
        if replica is not None:
            prefix_lines(f"Replica {replica}: ")
        self._replica, self._workers = replica, start_early(options)

    def survey(self, plan: EnginePlan) -> WorkerSurvey:
        plan = resolve_device(plan)
        self._workers = self._workers or start_workers(plan, self._replica)
        return Executor(plan, self._workers).survey()

    def start(self, plan: EnginePlan, reports: channels.NetworkAddress) -> dict[int, Checksums]:
        self._reports = channels.NetworkWriter(_FRONTEND, reports)
        self._commands = channels.NetworkReader(_FRONTEND, LOOPBACK)
        self._engine = Engine(plan, self._report, self._workers)
        threading.Thread(target=self._forward, name="rankwise-commands", daemon=True).start()
        return plan.checksums

    def address(self) -> channels.NetworkAddress:
        return self._commands.address

    def max_length(self) -> int:
        return self._engine.max_length

    def _report(self, report: EngineReport) -> None:
        with contextlib.suppress(RankwiseError):  # the frontend is gone, and this process goes next
            self._reports.send(report)

    def _forward(self) -> None:
        with contextlib.suppress(RankwiseError):
            while True:
                command = self._commands.recv()
                self._engine.send(
                    command.unpack() if isinstance(command, PackedRequests) else command
                )

    def close(self) -> None:
        self._engine.close()
