"""Finding the ranks that hold the others up."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from rankwise.comm.runtime.platform import now
from rankwise.comm.runtime.threads import wait_for_futures
from rankwise.comm.runtime.workers import WorkerHandle
from rankwise.train._config import FailureConfig
from rankwise.train._errors import TrainingWorkerError, logger
from rankwise.train._protocol import Status
from rankwise.train._worker import session

_LONGEST_INTERVAL_SECONDS = 10.0
_ANSWER_SECONDS = 1.0
_IDLE_SHARE = 0.05  # of a core


class Stall(NamedTuple):
    ranks: list[int]
    seconds: float
    holds_up: str
    can_time_out: bool


def find_stall(
    statuses: Mapping[int, Status], silences: Mapping[int, float], awaited: list[int], wait: float
) -> Stall | None:
    """`silences` is how long ranks have not answered; a round has had to `wait` for `awaited`."""
    if silences:
        return Stall(sorted(silences), max(silences.values()), "training", True)
    waits = {rank: each.seconds_waited for rank, each in statuses.items() if each.seconds_waited}
    busy = [rank for rank, each in statuses.items() if each.is_running and rank not in waits]
    if waits and (absent := busy or [rank for rank in statuses if rank not in waits]):
        # No rank is to blame for a time in which it waited for the driver.
        since_held = min(each.seconds_since_held for each in statuses.values())
        return Stall(absent, min(max(waits.values()), since_held), "a collective", True)
    return Stall(awaited, wait, "a round of reports", False) if awaited else None


def describe(worker: WorkerHandle, status: Status | None) -> str:
    if status is None:
        return f"{worker.name} does not answer: it is frozen, or holds Python's lock in C code"
    if not status.is_running:
        return f"{worker.name} has left the training function"
    return f"{worker.name} is at:\n{status.stack}"


def answered(future: Future[Status]) -> Status | None:
    return future.result() if future.done() and not future.exception() else None


class StallWatch:
    def __init__(self, workers: Sequence[WorkerHandle], config: FailureConfig) -> None:
        self._workers, self._config = workers, config
        soonest = min(config.stall_warning_s, config.stall_timeout_s)
        self._interval = min(_LONGEST_INTERVAL_SECONDS, soonest / 2)
        self._looked_at = self._warned_at = now()
        self._questions: dict[int, tuple[Future[Status], float]] = {}
        self._round = (-1, 0.0)  # the one that is awaited, and since when
        self._still: tuple[object, float, float] = (None, 0.0, 0.0)

    def look(self, round_number: int, awaited: list[int]) -> None:
        """Warns of a stall, and raises TrainingWorkerError once it has lasted too long."""
        moment = now()
        if self._round[0] != round_number or not awaited:
            self._round = (round_number if awaited else -1, moment)
        if moment - self._looked_at < self._interval:
            return
        statuses, silences = self._ask()
        self._looked_at = now()
        standstill = self._standstill(statuses, round_number, moment)
        stall = find_stall(statuses, silences, awaited, moment - self._round[1]) or standstill
        if stall is None:
            return
        places = "\n".join(describe(self._workers[r], statuses.get(r)) for r in stall.ranks)
        text = f"{stall.holds_up} has been held up for {stall.seconds:.0f} s. {places}"
        # Nothing can come of waiting for ranks that have returned.
        is_hopeless = all(r in statuses and not statuses[r].is_running for r in stall.ranks)
        limit = self._config.stall_timeout_s
        if is_hopeless:
            limit = min(limit, self._config.stall_warning_s)
            text += "; make all ranks take equally many steps"
        if stall.can_time_out and stall.seconds >= limit:
            raise TrainingWorkerError(text, dict.fromkeys(stall.ranks, TimeoutError(text)))
        if min(stall.seconds, moment - self._warned_at) >= self._config.stall_warning_s:
            self._warned_at = moment
            logger.warning("%s", text)

    def _standstill(
        self, statuses: Mapping[int, Status], round_: int, moment: float
    ) -> Stall | None:
        """A wait in Gloo can't be told from its cause, so this names all ranks once none works."""
        running = {rank: each for rank, each in statuses.items() if each.is_running}
        state = (round_, {rank: each.stack for rank, each in running.items()})
        spent = sum(each.cpu_seconds for each in running.values())
        earlier, since, spent_by_then = self._still
        if state != earlier or spent - spent_by_then > _IDLE_SHARE * len(running) * (
            moment - since
        ):
            self._still = (state, moment, spent)
            return None
        return Stall(sorted(running), moment - since, "training", False) if running else None

    def _ask(self) -> tuple[dict[int, Status], dict[int, float]]:
        moment, fresh = now(), []
        for rank, worker in enumerate(self._workers):
            if rank not in self._questions:
                fresh.append(worker.execute_async(session.status))
                self._questions[rank] = (fresh[-1], moment)
        wait_for_futures(fresh, _ANSWER_SECONDS)
        statuses = {}
        for rank, (question, _) in list(self._questions.items()):
            if question.done():
                del self._questions[rank]
                statuses[rank] = answered(question) or Status(False, 0.0, "")
        return statuses, {rank: moment - since for rank, (_, since) in self._questions.items()}
