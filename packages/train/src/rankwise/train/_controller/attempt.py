"""An attempt is one call of the training function on every rank. This is the driver's side."""

import functools
import secrets
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NoReturn

from rankwise.comm import ClosedError, WorkerDiedError
from rankwise.comm.runtime.channels import Address, Peer, open_writer
from rankwise.comm.runtime.failures import (
    PAUSE_SECONDS,
    Deadline,
    Failure,
    diagnose,
    root_cause,
    wait_until,
)
from rankwise.comm.runtime.platform import Place
from rankwise.comm.runtime.threads import gather, wait_for_any, wait_for_futures
from rankwise.comm.runtime.workers import local_ranks
from rankwise.train._config import FailureConfig
from rankwise.train._controller import interrupts, stalls
from rankwise.train._controller.events import EventQueue
from rankwise.train._controller.output.collector import collector_for
from rankwise.train._controller.rounds import Rounds
from rankwise.train._controller.worker_group import TrainingGroup
from rankwise.train._errors import TrainingFailedError, TrainingWorkerError, WorkerGroupError
from rankwise.train._worker import protocol, session
from rankwise.train._worker.signals import InterruptState

_ANSWER_SECONDS = 2.0
_PREEMPTION_ANSWER_SECONDS = 5.0
_DRAIN_SECONDS = 0.5
_EVENT_POLL_SECONDS = 0.002
_INTERRUPT_ANSWER_SECONDS = 0.5
_INTERRUPT_POLL_SECONDS = 0.02
# After Ctrl-C, a rank that stays in native code this long may be waiting for one that has ended.
_NATIVE_WAIT_SECONDS = 1.0
# A rank may notice that its peer is cut off some seconds before the driver does.
_SILENT_RANK_SECONDS = 5.0


class Attempt:
    def __init__(self, group: TrainingGroup, config: FailureConfig, first_round: int) -> None:
        self._group, self._config = group, config
        self._workers = group.worker_group.workers
        self._ranks = set(range(len(self._workers)))
        self.rounds = Rounds(len(self._workers), first_round)
        self.preempted: set[int] = set()
        self.lost: set[int] = set()
        self.stuck: set[int] = set()
        self.has_committed = False
        self._disconnected: set[int] = set()
        self.was_cut_short = False  # a rank returned after it was told of a preemption
        self.raised: tuple[int, Failure] | None = None  # the rank and the error that ended it
        self._failures: dict[int, Failure] = {}
        self._unsent: dict[int, Failure] = {}  # why a rank's return value could not be sent
        self._acknowledges = False
        self._stalls = stalls.StallDetector(self._workers, config)
        self._events = EventQueue(self._workers)

    def begin(self, task: protocol.TrainTask, shards: Sequence[dict[str, Any]]) -> None:
        group, name, size = self._group, secrets.token_hex(4), len(self._workers)
        self._shards = shards  # Ray ends a split dataset's coordinator without this reference
        group.backend.on_training_start(group.worker_group, group.backend_config)
        ranks = local_ranks([worker.metadata for worker in self._workers])
        self._acknowledges = task.most_checkpoints_ahead is not None
        self._output = collector_for(group, task.run)
        most, starts = group.scaling.max_workers, []
        with self._events.broadcast_lock:
            for rank, worker in enumerate(self._workers):
                address = self._events.addresses[rank]
                assignment = protocol.RankAssignment(
                    ranks[rank], size, most, worker.metadata, name, address, shards[rank]
                )
                worker.bypass_ray()
                starts.append(self._output.begin(worker, functools.partial(_hang_up, address)))
                try:
                    starts.append(worker.execute_async(session.begin, task, assignment))
                except Exception as error:
                    error.add_note(
                        "The training function, its config and its datasets are pickled for the "
                        "workers. Make what can't be pickled inside the function."
                    )
                    raise
        try:
            gather(starts)
        except WorkerDiedError as death:
            if crash := self._output.crash_report(self._workers[death.rank]):
                death.args = (f"{death}\n{crash}", *death.args[1:])
            raise
        finally:
            for worker, start in zip(self._workers, starts[1::2], strict=True):
                if start.done() and not start.exception():
                    self._output.expect_end_mark(worker)

    @property
    def has_failed(self) -> bool:
        return bool(self._dead_ranks or self._failures)

    @property
    def _dead_ranks(self) -> set[int]:
        """The ranks that died before returning. A death after returning is no failure."""
        return self.lost - self.rounds.return_values.keys() if self.lost else self.lost

    def listen(self) -> None:
        """Handles one event, or waits briefly for one. Raises TrainingFailedError."""
        self._handle_event(PAUSE_SECONDS)
        if self.has_failed:
            self._raise_root_cause()
        try:
            self._stalls.check(self.rounds.next_number, self.rounds.awaited())
        except TrainingWorkerError as stall:
            self.stuck = set(stall.worker_failures) - self.rounds.return_values.keys()
            raise

    def drain(self) -> None:
        deadline = Deadline(_DRAIN_SECONDS)  # the other ranks may still be sending
        while self._handle_event(0.0) and not deadline.passed():
            pass

    def drain_ended(self) -> None:
        """Handles each rank's events up to its last, once all have left the function or died."""
        while self._ranks.difference(self._disconnected, self._failures, self.rounds.return_values):
            if not self._handle_event(_DRAIN_SECONDS):
                return

    def drain_to_end(self) -> None:
        """Handles the remaining events, after the workers have ended."""
        while len(self.lost) < len(self._workers) and self._handle_event(_DRAIN_SECONDS):
            pass

    def return_values(self) -> list[Any]:
        """The function's return values by rank. All ranks must have returned."""
        # Let pending calls finish: shutdown would kill a busy worker instead of letting it exit.
        alive, ends_within = self._ranks - self.lost, session.Session.ends_within
        ends = [self._call(r, session.on_session, ends_within, _ANSWER_SECONDS) for r in alive]
        wait_for_futures(ends, _ANSWER_SECONDS)
        self._output.await_shown(self._workers[rank] for rank in alive)
        if not self._unsent:
            return [value for _, value in sorted(self.rounds.return_values.items())]
        rank, failure = min(self._unsent.items(), key=lambda each: each[0])
        cause = failure.error()
        raise TrainingFailedError(
            f"training finished, but what {self._workers[rank].name} returned can't be sent to "
            f"the driver ({failure.message}); return plain data, or put it in a checkpoint",
            {rank: cause},
        ) from cause

    def _handle_event(self, seconds: float) -> bool:
        match self._events.get(seconds):
            case None:
                return False
            case rank, protocol.Reported() as report:
                self.rounds.add(rank, report)
                if report.shard and self._acknowledges:
                    self._call(rank, session.on_session, _acknowledge)
            case rank, protocol.Returned(value, knew_of_preemption, failure):
                if failure is not None:
                    self._unsent[rank] = failure
                self.rounds.return_values[rank] = value
                self.was_cut_short |= knew_of_preemption
            case rank, protocol.Raised(failure):
                self._failures.setdefault(rank, failure)
            case rank, protocol.Preempted():
                self.preempted.add(rank)
            case rank, protocol.Committed():
                self.has_committed = self._group.kept.is_in_use = True
            case rank, _:
                self.lost.add(rank)
                self._disconnected.add(rank)
        return True

    def _handle_event_or_await(self, futures: list[Future[Any]], seconds: float) -> None:
        """Returns as soon as a future is done, and soon after an event."""
        if not futures:
            self._handle_event(seconds)
        elif not self._handle_event(0.0):
            wait_for_any(futures, min(seconds, _EVENT_POLL_SECONDS))

    def _raise_root_cause(self) -> NoReturn:
        """Raises the root cause: a death if any, or else an error that no other error caused."""
        # After a death no stack is shown, and the only question is who else has died.
        question = int if self._dead_ranks else session.status
        answers: list[Future[Any]] = [worker.execute_async(question) for worker in self._workers]

        def poll(pause: float) -> list[Exception | Failure]:
            self._handle_event_or_await([a for a in answers if not a.done()], pause)
            self.lost |= {rank for rank, a in enumerate(answers) if a.done() and a.exception()}
            if not all(a.done() or rank in self.lost for rank, a in enumerate(answers)):
                return []  # a rank that has yet to answer may have died
            deaths = [self._death(rank, answers[rank]) for rank in self._dead_ranks]
            return [*deaths, *self._failures.values()]

        def is_explained(pause: float) -> bool:
            """Not while a rank on another host is silent, whatever was raised: DDP and Gloo
            report a lost peer as a plain RuntimeError.
            """
            poll(pause if has_silent_rank() else 0.0)
            return not has_silent_rank()

        def has_silent_rank() -> bool:
            return not (self._dead_ranks or all(answers[rank].done() for rank in far - self.lost))

        network = Place.here().network
        far = {rank for rank in self._ranks if self._workers[rank].place.network != network}
        diagnose(poll)
        wait_until(is_explained, _SILENT_RANK_SECONDS)
        if dead := sorted(self._dead_ranks):
            wait_for_futures([answers[rank] for rank in dead], PAUSE_SECONDS)
            deaths = {rank: self._death(rank, answers[rank]) for rank in dead}
            lines = ["; ".join(map(str, deaths.values()))]
            for rank in dead:
                if crash := self._output.crash_report(self._workers[rank]):
                    lines.append(f"{self._workers[rank].name} crashed. {crash}")
            raise TrainingWorkerError("\n".join(lines), deaths)

        first = root_cause(self._failures.values())
        rank, failure = next(each for each in self._failures.items() if each[1] is first)
        cause = failure.error()
        self.raised = rank, failure
        error = WorkerGroupError(f"{failure.origin} raised {failure.message}", {rank: cause})
        if "time" in failure.message.lower():  # every backend words a timeout in its own way
            for other in sorted(self._ranks - self._failures.keys()):
                status = stalls.answered(answers[other])
                error.add_note(stalls.describe(self._workers[other], status))
        raise error from cause

    def _death(self, rank: int, answer: Future[Any]) -> Exception:
        error = answer.exception() if answer.done() else None
        if isinstance(error, WorkerDiedError):
            return error
        message = "died or can't be reached; look for the cause in its output"
        return WorkerDiedError(f"{self._workers[rank].name} {message}", rank)

    def announce_preemption(self) -> int:
        """Turns `is_preempted()` true. Returns the first round that can be reported after that."""
        paused = [worker.execute_async(session.on_session, _pause) for worker in self._workers]
        wait_for_futures(paused, _PREEMPTION_ANSWER_SECONDS)
        counts = filter(None, map(stalls.answered, paused))
        calls, reported = map(max, zip((0, 0), *counts, strict=True))
        for worker in self._workers:
            worker.execute_async(session.on_session, _resume, calls + 1)
        return int(reported)

    def stop(self, interrupts_them: bool = False) -> None:
        """Each rank's function ends at its next Rankwise collective or report.

        If asked, or if the caller is handling a KeyboardInterrupt, they get one wherever they are.
        """
        if interrupts_them or isinstance(sys.exception(), KeyboardInterrupt):
            asked = [self._interrupt(rank) for rank in self._ranks - self.lost]
            wait_for_futures(asked, _INTERRUPT_ANSWER_SECONDS)
        for rank in self._ranks - self.lost:
            self._call(rank, session.on_session, session.Session.stop)

    def _interrupt(self, rank: int) -> Future[Any]:
        return self._call(rank, session.on_session, session.Session.interrupt)

    def _call(self, rank: int, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """Like `execute_async`, but a dismissed worker gives a failed future and doesn't raise."""
        try:
            return self._workers[rank].execute_async(function, *args)
        except ClosedError as error:
            refusal: Future[Any] = Future()
            refusal.set_exception(error)
            return refusal

    def await_end(self, seconds: float) -> set[int]:
        """Returns the ranks that are dead, or still in the training function."""
        alive = self._ranks - self.lost - self.preempted - self.stuck
        ends = {rank: self._call(rank, session.has_ended, seconds) for rank in alive}
        deadline = Deadline(seconds + _ANSWER_SECONDS)
        while not deadline.passed():
            if not (pending := [ends[r] for r in alive - self.lost if not ends[r].done()]):
                break
            self._handle_event_or_await(pending, PAUSE_SECONDS)
        ended = {rank for rank, end in ends.items() if stalls.answered(end)}
        return self._ranks - (ended - self.lost - self.preempted)

    def await_interrupted(self) -> set[int]:
        """Lets the functions unwind after Ctrl-C, until the time is up or it is pressed again.

        Call `stop` first. Returns the ranks that are dead, or still in the training function.
        """
        asked = {rank: self._interrupt(rank) for rank in self._ranks - self.lost}
        states: dict[int, InterruptState | None] = {}
        ended: set[int] = set()
        deadline, native = Deadline(self._config.unwind_timeout_s), Deadline(_NATIVE_WAIT_SECONDS)
        while asked.keys() - self.lost and not (deadline.passed() or interrupts.was_repeated()):
            pause = Deadline(_INTERRUPT_POLL_SECONDS)
            while self._handle_event(pause.pause()) and not pause.passed():
                pass
            for rank in [rank for rank, answer in asked.items() if answer.done()]:
                answer = asked.pop(rank)
                states[rank] = stalls.answered(answer)
                if states[rank] is InterruptState.ENDED:
                    ended.add(rank)
                elif not answer.exception():
                    asked[rank] = self._interrupt(rank)
            if native.passed() and InterruptState.SENT in states.values():
                self._group.kill(ended)  # Gloo gives up a wait only when its peer has gone
        return self._ranks - (ended - self.lost)

    def close(self) -> None:
        self._events.close()


def _hang_up(events: Address) -> None:
    """Closes a dead worker's end of its ring, which wakes the reader. It would look only later."""
    open_writer(Peer(-1, "the driver"), events).close()


def _acknowledge(running: session.Session) -> None:
    running.reporter.backpressure.acknowledge()


def _pause(running: session.Session) -> tuple[int, int]:
    return running.preemption.pause(), running.reporter.round


def _resume(running: session.Session, first_true_call: int) -> None:
    running.preemption.resume(first_true_call)
