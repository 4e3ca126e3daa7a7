"""The engine in a process of its own, so that the HTTP server's work never delays a step."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from rankwise.comm import ClosedError, RankwiseError, WorkerDiedError, WorkerGroup
from rankwise.comm.runtime import channels
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Failure
from rankwise.comm.runtime.platform import LOOPBACK
from rankwise.comm.runtime.threads import GatherTimeout, SerialExecutor, gather, wait_for_futures
from rankwise.serve._engine.engine import Engine, ReportCallback
from rankwise.serve._engine.protocol import (
    AddRequests,
    EngineCommand,
    EngineReport,
    PackedRequests,
    Stats,
)
from rankwise.serve._engine.sizing import EnginePlan
from rankwise.serve._log import (
    configure_logging,
    configured_level,
    make_stderr_never_block,
    make_streams_best_effort,
)

_FRONTEND = channels.Peer(-1, "the frontend")
_CLOSE_SECONDS = 5.0
_QUIET_SECONDS = 1.0  # after this long without a report, the process is pinged


@contextlib.contextmanager
def starting_process(timeout: float) -> Iterator[Future[WorkerGroup]]:
    """Lets the process import torch while this one imports transformers."""
    with ThreadPoolExecutor(1) as starter:
        process = starter.submit(_start_process, timeout)
        try:
            yield process
        except BaseException:
            if process.exception() is None:
                process.result().shutdown()
            raise


def _start_process(timeout: float) -> WorkerGroup:
    try:
        return WorkerGroup(1, launcher="mp", timeout=timeout)
    except WorkerDiedError as death:  # whose message calls the process a worker
        raise RankwiseError(f"the engine process did not start: {death}") from None


class EngineProcess:
    """Has `Engine`'s interface. Commands and reports travel over ZeroMQ, on loopback."""

    def __init__(self, process: WorkerGroup, plan: EnginePlan, on_report: ReportCallback) -> None:
        self._on_report, self._timeout = on_report, plan.options.worker_timeout
        with contextlib.ExitStack() as owned:
            self._group = owned.enter_context(process)
            worker = self._group.workers[0]
            worker.name = self._name = f"the engine process (pid {worker.metadata.pid})"
            self._reports = channels.NetworkReader(channels.Peer(-1, self._name), LOOPBACK)
            owned.callback(self._reports.close)
            (self._host,) = self._group.create(
                _Host, plan, self._reports.address, configured_level()
            )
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
        self._on_report(EngineReport([], Stats(), failure=Failure.of(error, "the frontend")))

    def _diagnose(self, symptom: Exception) -> Exception:
        """The launcher knows how the process ended."""
        with contextlib.suppress(ClosedError, GatherTimeout):
            try:
                gather(self._group.execute_async(int), _QUIET_SECONDS)
            except WorkerDiedError as death:
                return death
        return symptom

    def close(self) -> None:
        with self._owned, contextlib.suppress(ClosedError):
            wait_for_futures([self._host.execute_async(_Host.close)], _CLOSE_SECONDS)


class _Host:
    """Runs in the engine's process, and connects the `Engine` to the channels."""

    def __init__(
        self, plan: EnginePlan, reports: channels.NetworkAddress, log_level: int | None
    ) -> None:
        make_streams_best_effort()
        if log_level is not None:
            make_stderr_never_block()
            configure_logging(log_level)
        self._reports = channels.NetworkWriter(_FRONTEND, reports)
        self._commands = channels.NetworkReader(_FRONTEND, LOOPBACK)
        self._engine = Engine(plan, self._report)
        threading.Thread(target=self._forward, name="rankwise-commands", daemon=True).start()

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
