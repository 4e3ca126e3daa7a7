"""Runs attempts until one ends well, keeping every worker that can be kept."""

import contextlib
import enum
import functools
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rankwise.comm import CollectiveTimeoutError
from rankwise.comm.runtime.failures import Deadline, describe, name_ranks
from rankwise.comm.runtime.platform import now
from rankwise.comm.runtime.workers import WorkerHandle
from rankwise.train._backends.backend import BackendConfig
from rankwise.train._config import FailureConfig, RunConfig, ScalingConfig
from rankwise.train._controller.interrupts import Interrupts
from rankwise.train._controller.policy import Reuse, Setbacks, should_grow
from rankwise.train._controller.publisher import Publisher
from rankwise.train._data.shards import shards_by_rank
from rankwise.train._errors import (
    StorageAccessError,
    StorageError,
    TrainingFailedError,
    TrainingWorkerError,
    logger,
    only_warning,
)
from rankwise.train._executor.attempt import Attempt
from rankwise.train._executor.executor import deaths_as_worker_errors
from rankwise.train._executor.training_group import TrainingGroup
from rankwise.train._progress import Progress, print_line
from rankwise.train._protocol import Task
from rankwise.train._storage.checkpoint import Checkpoint
from rankwise.train._storage.run_folder import RunFolder

# Under `num_to_keep`, a rank with this many checkpoints that the driver has not got to waits.
_MOST_CHECKPOINTS_AHEAD = 4
# How long Ctrl-C waits for a checkpoint to be published, or for the workers to end.
CLOSING_SECONDS = 10.0
_INTERRUPTED_UNWIND_SECONDS = 1.0


@dataclass(frozen=True)
class RunContext:
    run_config: RunConfig
    scaling_config: ScalingConfig
    backend_config: BackendConfig
    train_loop_config: Any


class _Ending(enum.Enum):
    FINISHED, PREEMPTED, GROWING = range(3)


class _Unpublished(Exception):
    """Storage failed in the driver, which counts as it does in a worker."""


class Controller:
    def __init__(
        self,
        function: Callable[[], Any],
        datasets: Mapping[str, Any],
        context: RunContext,
        roster: TrainingGroup,
        run: RunFolder,
        progress: Progress,
        interrupts: Interrupts,
    ) -> None:
        self._function, self._datasets, self._context = function, datasets, context
        self._roster, self._run, self._progress = roster, run, progress
        self._config = context.run_config.failure_config or FailureConfig()
        self._callbacks = context.run_config.callbacks or ()
        self._interrupts = interrupts
        self._setbacks, self._reuse = Setbacks(), Reuse()
        self._attempt: Attempt | None = None
        self._publisher: Publisher | None = None
        self._used: set[WorkerHandle] = set()  # those that have had the function
        self._reused: set[WorkerHandle] = set()  # those that had it before this attempt
        self._suspects_reuse = False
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
            except Exception:
                self._roster.forget(self._abandon())
                raise
            except BaseException:
                with self._interrupts.patience(CLOSING_SECONDS):
                    self._save_what_is_whole()
                raise
            finally:
                self._drop_attempt()

    def _save_what_is_whole(self) -> None:
        """After Ctrl-C: ends the workers, and publishes the rounds that all had reported."""
        attempt, publisher, gone = self._attempt, self._publisher, self._abandon()
        if attempt is None or publisher is None:
            self._roster.forget(list(self._roster.members))
            return
        try:
            self._roster.forget(gone | attempt.await_end(_INTERRUPTED_UNWIND_SECONDS))
            self._roster.close()
        finally:
            attempt.drain_to_end()
            with only_warning("publish the last rounds"):
                while round_ := attempt.rounds.take():
                    publisher.publish(round_)

    def _try(self) -> list[Any] | None:
        """None if another attempt is to follow."""
        self._interrupts.check()
        checkpoint, first_round = self._run.rewind()
        self._reused = self._used = self._used & set(self._roster.members.values())
        failure = ending = None
        try:
            with deaths_as_worker_errors():
                ending = self._follow(*self._begin(checkpoint, first_round))
        except TrainingFailedError as error:
            if not error.worker_failures:
                raise
            failure = error
            for callback in self._callbacks:
                with self._interrupts.patience(0):
                    callback.after_exception(self._context, error.worker_failures)
        except _Unpublished as error:
            failure = TrainingFailedError(str(error))
            failure.__cause__ = error.__cause__
        except Exception as error:
            if self._publisher is not None or not self._reused:
                raise
            self._suspect_reuse(f"the backend's start raised {describe(error)}")
            return None
        attempt = self._attempt
        if attempt and ending is _Ending.FINISHED:
            return attempt.return_values()
        self._exit_if_terminated()
        if failure and self._may_come_of_reuse(failure):
            self._suspect_reuse(str(failure))
        elif ending is not _Ending.GROWING:
            self._count(failure, sorted(attempt.preempted) if attempt else [])
        return None

    def _may_come_of_reuse(self, failure: TrainingFailedError) -> bool:
        attempt = self._attempt
        if attempt is None or attempt.raised is None or attempt.preempted:
            return False
        if isinstance(failure.__cause__, StorageError | CollectiveTimeoutError):
            return False
        rank, raised = attempt.raised
        return self._reuse.may_explain(raised, self._roster.members[rank] in self._reused)

    def _suspect_reuse(self, cause: str) -> None:
        """The next attempt has no reused process, so its failure does count."""
        self._suspects_reuse = True
        logger.warning(
            "%s\nThat may come of running twice in one process, so all workers are replaced, "
            "and it counts as no failure. FailureConfig(warm_restart=False) always replaces them.",
            cause,
        )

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
        errors = (failure.__cause__, failure)
        notes = [n for each in errors for n in getattr(each, "__notes__", ()) if type(n) is str]
        logger.warning("%s", "\n".join([f"recovering, because {failure}", *notes]))
        self._progress.update(restarts=self._setbacks.failures + self._setbacks.preemptions)

    def _begin(self, checkpoint: Checkpoint | None, first_round: int) -> tuple[Attempt, Publisher]:
        self._roster.assemble()
        self._interrupts.check()
        self._used = set(self._roster.members.values())
        nodes = [worker.metadata.node_id for worker in self._roster.group.workers]
        source = f"from {checkpoint._location}" if checkpoint else "from the start"
        self._progress.update(workers=len(nodes))
        self._progress.note(f"training on {len(nodes)} workers, {source}")
        context = self._context.backend_config.train_func_context
        keeping = self._context.run_config.checkpoint_config
        ahead = _MOST_CHECKPOINTS_AHEAD if keeping and keeping.num_to_keep else None
        task = Task(self._function, context, self._run.location, checkpoint, first_round, ahead)
        self._attempt = Attempt(self._roster, self._config, first_round, print_line)
        self._attempt.begin(task, shards_by_rank(self._datasets, nodes))
        self._publisher = Publisher(self._run, self._progress, len(nodes))
        return self._attempt, self._publisher

    def _follow(self, attempt: Attempt, publisher: Publisher) -> _Ending:
        roster, start = self._roster, now()
        grace: tuple[Deadline, int] | None = None  # and the round whose checkpoint ends it
        may_grow = functools.partial(should_grow, roster.scaling, len(roster.members))
        while not attempt.rounds.is_over:
            self._interrupts.check()
            checkpointed = publisher.checkpointed_round
            try:
                attempt.listen()
            except Exception:
                # What was complete by then is work that need not be redone.
                if attempt.has_failed:
                    attempt.drain()
                self._publish(attempt, publisher)
                raise
            self._publish(attempt, publisher)
            if grace is None and (attempt.preempted or self._is_terminated):
                grace = Deadline(self._config.preemption_grace_s), attempt.announce_preemption()
            if attempt.rounds.is_over:
                break
            if grace and (grace[0].passed() or publisher.checkpointed_round >= grace[1]):
                return _Ending.PREEMPTED
            roster.tend_spares(self._function)
            is_fresh = publisher.checkpointed_round > checkpointed and not grace
            if is_fresh and may_grow(len(roster.spares()), now() - start):
                return _Ending.GROWING
        return _Ending.PREEMPTED if attempt.was_cut_short else _Ending.FINISHED

    def _publish(self, attempt: Attempt, publisher: Publisher) -> None:
        while round_ := attempt.rounds.take():
            try:
                with self._interrupts.patience(CLOSING_SECONDS):
                    metrics, checkpoint = publisher.publish(round_)
            except StorageAccessError as error:
                raise _Unpublished(str(error)) from error
            for callback in self._callbacks:
                with self._interrupts.patience(0):
                    callback.after_report(self._context, metrics, checkpoint)

    def _regroup(self) -> None:
        roster, attempt = self._roster, self._attempt
        gone = self._abandon()
        is_warm = roster.backend.supports_warm_restart and self._config.warm_restart
        if self._suspects_reuse or not is_warm:
            gone, self._suspects_reuse = set(roster.members), False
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
        self._attempt = self._publisher = None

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
