"""One call of the training function on every rank, as the driver follows it."""

import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NoReturn

from rankwise.comm import ClosedError, WorkerDiedError
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Deadline, Failure, diagnose, root_cause
from rankwise.comm.runtime.threads import gather, wait_for_futures
from rankwise.comm.runtime.workers import local_ranks
from rankwise.train import _protocol as protocol
from rankwise.train._config import FailureConfig
from rankwise.train._errors import TrainingFailedError, TrainingWorkerError
from rankwise.train._executor import stalls
from rankwise.train._executor.inbox import Inbox
from rankwise.train._executor.relay import Relay
from rankwise.train._executor.rounds import Rounds
from rankwise.train._executor.training_group import TrainingGroup
from rankwise.train._worker import session

_ANSWER_SECONDS = 2.0
_NOTICE_SECONDS = 5.0
_DRAIN_SECONDS = 0.5


class Attempt:
    def __init__(
        self,
        roster: TrainingGroup,
        config: FailureConfig,
        first_round: int,
        show: Callable[[int, protocol.Printed], None],
    ) -> None:
        self._roster, self._show = roster, show
        self._workers = roster.group.workers
        self.rounds = Rounds(len(self._workers), first_round)
        self.preempted: set[int] = set()
        self.lost: set[int] = set()
        self.stuck: set[int] = set()
        self.was_cut_short = False
        self.raised: tuple[int, Failure] | None = None  # the rank and the error that ended it
        self._failures: dict[int, Failure] = {}
        self._unsent: dict[int, Failure] = {}
        self._acknowledges = False
        self._stalls = stalls.StallWatch(self._workers, config)
        self._relay = Relay(self._workers)
        self._inbox = Inbox(self._workers, self._relay)

    def begin(self, task: protocol.Task, shards: Sequence[dict[str, Any]]) -> None:
        roster, name, size = self._roster, secrets.token_hex(4), len(self._workers)
        self._shards = shards  # Ray ends a split dataset's coordinator once the driver lets go
        roster.backend.on_training_start(roster.group, roster.backend_config)
        ranks = local_ranks([worker.metadata for worker in self._workers])
        self._acknowledges = task.most_checkpoints_ahead is not None
        most, starts = roster.scaling.max_workers, []
        with self._relay.lock:
            for rank, worker in enumerate(self._workers):
                events = self._inbox.addresses[rank]
                seat = protocol.Seat(
                    ranks[rank], size, most, worker.metadata, name, events, shards[rank]
                )
                try:
                    starts.append(worker.execute_async(session.begin, task, seat))
                except Exception as error:
                    error.add_note(
                        "The training function, its config and its datasets are pickled for the "
                        "workers. Make what can't be pickled inside the function."
                    )
                    raise
        gather(starts)

    @property
    def has_failed(self) -> bool:
        return bool(self._casualties or self._failures)

    @property
    def _casualties(self) -> set[int]:
        """A rank that dies after it has returned harms nothing."""
        return self.lost - self.rounds.return_values.keys() if self.lost else self.lost

    def listen(self) -> None:
        """Takes in one event, or waits a moment. Raises TrainingFailedError."""
        self._absorb(PAUSE_SECONDS)
        if self.has_failed:
            self._explain()
        try:
            self._stalls.look(self.rounds.next_number, self.rounds.awaited())
        except TrainingWorkerError as stall:
            self.stuck = set(stall.worker_failures) - self.rounds.return_values.keys()
            raise

    def drain(self) -> None:
        deadline = Deadline(_DRAIN_SECONDS)  # the other ranks may still be sending
        while self._absorb(0.0) and not deadline.passed():
            pass

    def drain_to_end(self) -> None:
        """Once the workers have ended."""
        while len(self.lost) < len(self._workers) and self._absorb(_DRAIN_SECONDS):
            pass

    def return_values(self) -> list[Any]:
        """By rank, once all have returned."""
        # A worker that is still answering a call would be killed, and not left to exit.
        alive = set(range(len(self._workers))) - self.lost
        wait_for_futures([self._call(rank, int) for rank in alive], _ANSWER_SECONDS)
        if not self._unsent:
            return self.rounds.values_by_rank()
        rank, failure = min(self._unsent.items(), key=lambda each: each[0])
        cause = failure.error()
        raise TrainingFailedError(
            f"training finished, but what {self._workers[rank].name} returned can't be sent to "
            f"the driver ({failure.message}); return plain data, or put it in a checkpoint",
            {rank: cause},
        ) from cause

    def _absorb(self, seconds: float) -> bool:
        match self._inbox.get(seconds):
            case None:
                return False
            case rank, protocol.Reported() as report:
                self.rounds.add(rank, report)
                if report.shard and self._acknowledges:
                    self._call(rank, session.on_session, _acknowledge)
            case rank, protocol.Printed() as printed:
                self._show(rank, printed)
            case rank, protocol.Returned(value, knew_of_preemption, failure):
                if failure is not None:
                    self._unsent[rank] = failure
                self.rounds.return_values[rank] = value
                self.was_cut_short |= knew_of_preemption
            case rank, protocol.Raised(failure):
                self._failures.setdefault(rank, failure)
            case rank, protocol.Preempted():
                self.preempted.add(rank)
            case rank, _:
                self.lost.add(rank)
        return True

    def _explain(self) -> NoReturn:
        """A death comes before any error, and an error before its echoes."""
        answers = [worker.execute_async(session.status) for worker in self._workers]

        def poll(pause: float) -> list[Exception | Failure]:
            self._absorb(min(pause, 0.002))
            self.lost |= {rank for rank, a in enumerate(answers) if a.done() and a.exception()}
            if not all(a.done() or rank in self.lost for rank, a in enumerate(answers)):
                return []  # a rank that has yet to answer may have died
            deaths = [self._death(rank, answers[rank]) for rank in self._casualties]
            return [*deaths, *self._failures.values()]

        diagnose(poll)
        if casualties := sorted(self._casualties):
            wait_for_futures([answers[rank] for rank in casualties], PAUSE_SECONDS)
            deaths = {rank: self._death(rank, answers[rank]) for rank in casualties}
            raise TrainingWorkerError("; ".join(map(str, deaths.values())), deaths)

        first = root_cause(self._failures.values())
        rank, failure = next(each for each in self._failures.items() if each[1] is first)
        cause = failure.error()
        self.raised = rank, failure
        error = TrainingFailedError(f"{failure.origin} raised {failure.message}", {rank: cause})
        if "time" in failure.message.lower():  # every backend words a timeout in its own way
            for other in sorted(range(len(answers)) - self._failures.keys()):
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
        """Returns the first round that can hold a checkpoint made because of it."""
        held = [worker.execute_async(session.on_session, _hold) for worker in self._workers]
        wait_for_futures(held, _NOTICE_SECONDS)
        counts = [each.result() for each in held if each.done() and not each.exception()]
        asked, reported = map(max, zip((0, 0), *counts, strict=True))
        for worker in self._workers:
            worker.execute_async(session.on_session, _release, asked + 1)
        return int(reported)

    def stop(self) -> None:
        """Each rank's function ends at its next Rankwise collective or report."""
        for rank in set(range(len(self._workers))) - self.lost:
            self._call(rank, session.on_session, session.Session.stop)

    def _call(self, rank: int, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """Also for a worker that has been dismissed."""
        try:
            return self._workers[rank].execute_async(function, *args)
        except ClosedError as error:
            refusal: Future[Any] = Future()
            refusal.set_exception(error)
            return refusal

    def await_end(self, seconds: float) -> set[int]:
        """Returns the ranks that are dead, or still in the training function."""
        gone = self.lost | self.preempted | self.stuck
        alive = set(range(len(self._workers))) - gone
        ends = {rank: self._call(rank, session.has_ended, seconds) for rank in alive}
        deadline = Deadline(seconds + _ANSWER_SECONDS)
        while not deadline.passed() and not all(
            e.done() or r in self.lost for r, e in ends.items()
        ):
            self._absorb(0.002)
        ended = {
            r for r, end in ends.items() if end.done() and not end.exception() and end.result()
        }
        return set(range(len(self._workers))) - (ended - self.lost - self.preempted)

    def close(self) -> None:
        self._relay.close()
        self._inbox.close()


def _acknowledge(running: session.Session) -> None:
    running.backlog.acknowledge()


def _hold(running: session.Session) -> tuple[int, int]:
    return running.notice.hold(), running.reporter.round


def _release(running: session.Session, first_yes: int) -> None:
    running.notice.release(first_yes)
