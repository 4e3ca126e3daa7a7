"""Runs attempts until one ends well, keeping every worker that can be kept."""

import contextlib
import enum
import functools
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rankwise.comm._errors import name_ranks
from rankwise.comm._waiting import Deadline
from rankwise.train._backends.backend import BackendConfig
from rankwise.train._config import FailureConfig, RunConfig, ScalingConfig
from rankwise.train._controller.policy import Setbacks, should_grow
from rankwise.train._controller.publisher import Publisher
from rankwise.train._data.shards import shards_by_rank
from rankwise.train._errors import TrainingFailedError, TrainingWorkerError, logger
from rankwise.train._executor.attempt import Attempt
from rankwise.train._executor.executor import deaths_as_worker_errors
from rankwise.train._executor.roster import Roster
from rankwise.train._progress import Progress, print_line
from rankwise.train._protocol import Task
from rankwise.train._storage.run_folder import RunFolder


@dataclass(frozen=True)
class RunContext:
    run_config: RunConfig
    scaling_config: ScalingConfig
    backend_config: BackendConfig
    train_loop_config: Any


class _Ending(enum.Enum):
    FINISHED, PREEMPTED, GROWING = range(3)


class Controller:
    def __init__(
        self,
        function: Callable[[], Any],
        datasets: Mapping[str, Any],
        context: RunContext,
        roster: Roster,
        run: RunFolder,
        progress: Progress,
    ) -> None:
        self._function, self._datasets, self._context = function, datasets, context
        self._roster, self._run, self._progress = roster, run, progress
        self._config = context.run_config.failure_config or FailureConfig()
        self._callbacks = context.run_config.callbacks or ()
        self._setbacks = Setbacks()
        self._attempt: Attempt | None = None
        self._is_terminated = False

    def run(self) -> list[Any]:
        """The return values, by rank."""
        with self._noting_sigterm():
            try:
                while (return_values := self._try()) is None:
                    self._regroup()
                    self._exit_if_terminated()
                self._roster.forget(self._attempt.lost if self._attempt else ())
                return return_values
            except BaseException:
                self._roster.forget(self._abandon())
                raise
            finally:
                self._drop_attempt()

    def _try(self) -> list[Any] | None:
        """None if another attempt is to follow."""
        failure = None
        try:
            with deaths_as_worker_errors():
                ending = self._follow(*self._begin())
        except TrainingFailedError as error:
            if not error.worker_failures:
                raise
            failure, ending = error, None
            for callback in self._callbacks:
                callback.after_exception(self._context, error.worker_failures)
        attempt = self._attempt
        if attempt and ending is _Ending.FINISHED:
            return attempt.rounds.values_by_rank()
        self._exit_if_terminated()
        if ending is not _Ending.GROWING:
            self._count(failure, sorted(attempt.preempted) if attempt else [])
        return None

    def _exit_if_terminated(self) -> None:
        if self._is_terminated:
            self._progress.note("stopped by SIGTERM; run it again by this name to resume")
            raise SystemExit(128 + signal.SIGTERM)

    def _count(self, failure: TrainingFailedError | None, preempted: list[int]) -> None:
        self._setbacks = self._setbacks.after(bool(preempted))
        if preempted:
            failure = TrainingWorkerError(f"{name_ranks(preempted)} got SIGTERM")
        assert failure is not None
        if limit := self._setbacks.exceed(self._config):
            failure.add_note(f"FailureConfig's {limit} is {getattr(self._config, limit)}.")
            raise failure
        details = [*getattr(failure.__cause__, "__notes__", ()), *getattr(failure, "__notes__", ())]
        logger.warning("%s", "\n".join([f"recovering, because {failure}", *details]))
        self._progress.update(restarts=self._setbacks.failures + self._setbacks.preemptions)

    def _begin(self) -> tuple[Attempt, Publisher]:
        checkpoint, first_round = self._run.rewind()
        self._roster.assemble()
        nodes = [worker.metadata.node_id for worker in self._roster.group.workers]
        source = f"from {checkpoint._location}" if checkpoint else "from the start"
        self._progress.update(workers=len(nodes))
        self._progress.note(f"training on {len(nodes)} workers, {source}")
        context = self._context.backend_config.train_func_context
        task = Task(self._function, context, self._run.location, checkpoint, first_round)
        self._attempt = Attempt(self._roster, self._config, first_round, print_line)
        self._attempt.begin(task, shards_by_rank(self._datasets, nodes))
        publisher = Publisher(self._run, self._progress, self._callbacks, self._context, len(nodes))
        return self._attempt, publisher

    def _follow(self, attempt: Attempt, publisher: Publisher) -> _Ending:
        roster, start = self._roster, time.monotonic()
        grace: tuple[Deadline, int] | None = None  # and the round whose checkpoint ends it
        may_grow = functools.partial(should_grow, roster.scaling, len(roster.members))
        while not attempt.rounds.is_over:
            checkpointed = publisher.checkpointed_round
            try:
                attempt.listen()
            finally:
                # Also after a failure: what was complete by then is work that need not be redone.
                if attempt.has_failed:
                    attempt.drain()
                while round_ := attempt.rounds.take():
                    publisher.publish(round_)
            if grace is None and (attempt.preempted or self._is_terminated):
                grace = Deadline(self._config.preemption_grace_s), attempt.announce_preemption()
            if attempt.rounds.is_over:
                break
            if grace and (grace[0].passed() or publisher.checkpointed_round >= grace[1]):
                return _Ending.PREEMPTED
            roster.tend_spares(self._function)
            is_fresh = publisher.checkpointed_round > checkpointed and not grace
            if is_fresh and may_grow(len(roster.standing_by()), time.monotonic() - start):
                return _Ending.GROWING
        return _Ending.PREEMPTED if attempt.was_cut_short else _Ending.FINISHED

    def _regroup(self) -> None:
        roster, attempt = self._roster, self._attempt
        gone = self._abandon()
        if not roster.backend.supports_warm_restart:
            gone = set(roster.members)
        roster.dismiss(gone)  # first, so that their replacements start while the rest unwind
        if attempt is not None and roster.members:
            if stuck := attempt.await_end(self._config.unwind_timeout_s) - gone:
                logger.warning("%s did not unwind in time; replacing", name_ranks(sorted(stuck)))
            roster.dismiss(stuck)
        self._drop_attempt()
        roster.restart_backend()

    def _abandon(self) -> set[int]:
        """Tells the ranks to stop. Returns those that can't be used again."""
        if self._attempt is None:
            return set(self._roster.members)  # they may be stuck in a backend's start
        self._attempt.stop()
        return self._attempt.lost | self._attempt.preempted | self._attempt.stuck

    def _drop_attempt(self) -> None:
        if self._attempt is not None:
            self._attempt.close()
        self._attempt = None

    @contextlib.contextmanager
    def _noting_sigterm(self) -> Iterator[None]:
        def note(*_: object) -> None:
            self._is_terminated = True
            if self._attempt is None:  # there is no work to save
                raise SystemExit(128 + signal.SIGTERM)

        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGTERM, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)
