"""Detects the ranks that stall training, and shows their stacks."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from rankwise.comm.runtime.platform import now
from rankwise.comm.runtime.threads import wait_for_futures
from rankwise.comm.runtime.workers import WorkerHandle
from rankwise.train._config import FailureConfig
from rankwise.train._errors import TrainingWorkerError, logger
from rankwise.train._worker import session
from rankwise.train._worker.protocol import TrainStatus

T = TypeVar("T")

_LONGEST_INTERVAL_SECONDS = 10.0
_ANSWER_SECONDS = 1.0
_IDLE_SHARE = 0.05  # of a core


class Stall(NamedTuple):
    ranks: list[int]
    seconds: float
    holds_up: str
    can_time_out: bool


def find_stall(
    statuses: Mapping[int, TrainStatus],
    silences: Mapping[int, float],
    awaited: list[int],
    wait: float,
) -> Stall | None:
    """`silences` gives the seconds for which each unresponsive rank has not answered. The current
    round has waited `wait` seconds for the `awaited` ranks."""
    if silences:
        return Stall(sorted(silences), max(silences.values()), "training", True)
    waits = {rank: each.seconds_waited for rank, each in statuses.items() if each.seconds_waited}
    busy = [rank for rank, each in statuses.items() if each.is_running and rank not in waits]
    if waits and (absent := busy or [rank for rank in statuses if rank not in waits]):
        # Time that a rank spent blocked by the driver doesn't count as a stall.
        since_blocked = min(each.seconds_since_blocked for each in statuses.values())
        return Stall(absent, min(max(waits.values()), since_blocked), "a collective", True)
    return Stall(awaited, wait, "a round of reports", False) if awaited else None


def describe(worker: WorkerHandle, status: TrainStatus | None) -> str:
    if status is None:
        return f"{worker.name} does not answer: it is frozen, or holds the GIL in C code"
    if not status.is_running:
        return f"{worker.name} has left the training function"
    return f"{worker.name} is at:\n{status.stack}"


def answered(future: Future[T]) -> T | None:
    """The result, or None if the call is pending or has failed."""
    return future.result() if future.done() and not future.exception() else None


class StallDetector:
    def __init__(self, workers: Sequence[WorkerHandle], config: FailureConfig) -> None:
        self._workers, self._config = workers, config
        soonest = min(config.stall_warning_s, config.stall_timeout_s)
        self._interval = min(_LONGEST_INTERVAL_SECONDS, soonest / 2)
        self._checked_at = self._warned_at = now()
        self._requests: dict[int, tuple[Future[TrainStatus], float]] = {}
        self._round = (-1, 0.0)  # the awaited round's number, and since when
        self._idle: tuple[object, float, float] = (None, 0.0, 0.0)  # state, since when, CPU time

    def check(self, round_number: int, awaited: list[int]) -> None:
        """Warns of a stall, and raises TrainingWorkerError once it has lasted too long."""
        moment = now()
        if self._round[0] != round_number or not awaited:
            self._round = (round_number if awaited else -1, moment)
        if moment - self._checked_at < self._interval:
            return
        statuses, silences = self._poll_statuses()
        self._checked_at = now()
        idle = self._find_idle(statuses, round_number, moment)
        stall = find_stall(statuses, silences, awaited, moment - self._round[1]) or idle
        if stall is None:
            return
        places = "\n".join(describe(self._workers[r], statuses.get(r)) for r in stall.ranks)
        text = f"{stall.holds_up} has been held up for {stall.seconds:.0f} s. {places}"
        # A rank that has returned will never catch up, so give up sooner.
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

    def _find_idle(
        self, statuses: Mapping[int, TrainStatus], round_: int, moment: float
    ) -> Stall | None:
        """Blames all ranks once all are idle: under Gloo we can't see who waits for whom."""
        running = {rank: each for rank, each in statuses.items() if each.is_running}
        state = (round_, {rank: each.stack for rank, each in running.items()})
        spent = sum(each.cpu_seconds for each in running.values())
        earlier, since, spent_by_then = self._idle
        is_working = spent - spent_by_then > _IDLE_SHARE * len(running) * (moment - since)
        if state != earlier or is_working:
            self._idle = (state, moment, spent)
            return None
        return Stall(sorted(running), moment - since, "training", False) if running else None

    def _poll_statuses(self) -> tuple[dict[int, TrainStatus], dict[int, float]]:
        moment, fresh = now(), []
        for rank, worker in enumerate(self._workers):
            if rank not in self._requests:
                fresh.append(worker.execute_async(session.status))
                self._requests[rank] = (fresh[-1], moment)
        wait_for_futures(fresh, _ANSWER_SECONDS)
        statuses = {}
        for rank, (request, _) in list(self._requests.items()):
            if request.done():
                del self._requests[rank]
                statuses[rank] = answered(request) or TrainStatus(False, 0.0, "")
        return statuses, {rank: moment - since for rank, (_, since) in self._requests.items()}
