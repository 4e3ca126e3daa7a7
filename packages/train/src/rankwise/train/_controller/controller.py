"""Runs attempts until one succeeds. Between attempts, healthy workers keep their processes."""

import contextlib
import enum
import functools
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rankwise.comm import CollectiveTimeoutError
from rankwise.comm.runtime.failures import Deadline, describe, name_ranks
from rankwise.comm.runtime.platform import now
from rankwise.comm.runtime.workers import WorkerHandle
from rankwise.train._backends.backend import BackendConfig
from rankwise.train._config import FailureConfig, RunConfig, ScalingConfig
from rankwise.train._controller.attempt import Attempt
from rankwise.train._controller.interrupts import DeferredInterrupts
from rankwise.train._controller.policy import FailureCounts, ReuseDetector, should_grow
from rankwise.train._controller.progress import Progress
from rankwise.train._controller.publisher import Publisher
from rankwise.train._controller.run_folder import RunFolder
from rankwise.train._controller.worker_group import TrainingGroup
from rankwise.train._errors import (
    StorageAccessError,
    StorageError,
    TrainingFailedError,
    TrainingWorkerError,
    deaths_as_worker_errors,
    logger,
    only_warning,
)
from rankwise.train._storage.checkpoint import Checkpoint
from rankwise.train._worker.keep.plan import CommitInfo
from rankwise.train._worker.keep.state import KeepSetup, call_with_keep
from rankwise.train._worker.protocol import TrainTask

# With `num_to_keep`, a rank waits once this many of its checkpoints are queued at the driver.
_MOST_CHECKPOINTS_AHEAD = 4
# How long Ctrl-C waits for a checkpoint to be published, or for the workers to end.
CLOSING_SECONDS = 10.0


@dataclass(frozen=True)
class RunContext:
    run_config: RunConfig
    scaling_config: ScalingConfig
    backend_config: BackendConfig
    train_loop_config: Any


class _Ending(enum.Enum):
    FINISHED, PREEMPTED, GROWING = range(3)


class _PublishError(Exception):
    """Storage failed in the driver. It counts against `max_failures`, as it does in a worker."""


class Controller:
    def __init__(
        self,
        function: Callable[[], Any],
        shards_for: Callable[[list[str]], list[dict[str, Any]]],
        context: RunContext,
        group: TrainingGroup,
        run: RunFolder,
        progress: Progress,
        interrupts: DeferredInterrupts,
    ) -> None:
        """`shards_for` splits the datasets, given each rank's node."""
        self._function, self._shards_for, self._context = function, shards_for, context
        self._group, self._run, self._progress = group, run, progress
        self._config = context.run_config.failure_config or FailureConfig()
        self._callbacks = context.run_config.callbacks or ()
        self._interrupts = interrupts
        self._counts, self._reuse = FailureCounts(), ReuseDetector()
        self._attempt: Attempt | None = None
        self._publisher: Publisher | None = None
        self._used: set[WorkerHandle] = set()  # workers that have run the function
        self._reused: set[WorkerHandle] = set()  # workers that ran it before this attempt
        self._suspects_reuse = False
        self._is_terminated = False

    def run(self) -> list[Any]:
        """Trains to the end, and gives the function's return values by rank."""
        with self._handling_sigterm():
            try:
                while (return_values := self._run_attempt()) is None:
                    self._replace_workers()
                    self._exit_if_terminated()
                self._group.kill_unusable(self._attempt.lost if self._attempt else ())
                return return_values
            except Exception:
                self._group.kill_unusable(self._abandon())
                raise
            except BaseException:
                with self._interrupts.max_delay(CLOSING_SECONDS):
                    self._publish_last_rounds()
                raise
            finally:
                self._drop_attempt()

    def _publish_last_rounds(self) -> None:
        """After Ctrl-C: ends the workers, and publishes the rounds that all had reported."""
        attempt, publisher, gone = self._attempt, self._publisher, self._abandon()
        if attempt is None or publisher is None:
            self._group.kill_unusable(list(self._group.members))
            return
        try:
            self._group.kill_unusable(gone | attempt.await_interrupted())
            self._group.close()
        finally:
            attempt.drain_to_end()
            with only_warning("publish the last rounds"):
                while round_ := attempt.rounds.take():
                    publisher.publish(round_)

    def _run_attempt(self) -> list[Any] | None:
        """Runs one attempt. Gives its return values, or None if another attempt must follow."""
        self._interrupts.check()
        # With kept state, where to begin is known only once the workers are.
        start = None if self._group.kept.is_in_use else self._run.rewind()
        self._reused = self._used = self._used & set(self._group.members.values())
        failure = ending = None
        try:
            with deaths_as_worker_errors():
                ending = self._monitor(*self._begin(start))
        except TrainingFailedError as error:
            if not error.worker_failures:
                raise
            failure = error
            for callback in self._callbacks:
                with self._interrupts.max_delay(0):
                    callback.after_exception(self._context, error.worker_failures)
        except _PublishError as error:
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
        if failure and self._may_be_caused_by_reuse(failure):
            self._suspect_reuse(str(failure))
        elif ending is not _Ending.GROWING:
            self._count_failure(failure, sorted(attempt.preempted) if attempt else [])
        return None

    def _may_be_caused_by_reuse(self, failure: TrainingFailedError) -> bool:
        attempt = self._attempt
        if attempt is None or attempt.raised is None or attempt.preempted:
            return False
        if isinstance(failure.__cause__, StorageError | CollectiveTimeoutError):
            return False
        rank, raised = attempt.raised
        return self._reuse.may_explain(raised, self._group.members[rank] in self._reused)

    def _suspect_reuse(self, cause: str) -> None:
        """Counts no failure. The next attempt gets all new processes, so its failure will count."""
        self._suspects_reuse = True
        logger.warning(
            "%s\nThis may come from reusing a worker process, so all workers are replaced, and "
            "no failure is counted. FailureConfig(warm_restart=False) always replaces them.",
            cause,
        )

    def _exit_if_terminated(self) -> None:
        if self._is_terminated:
            self._progress.note("stopped by SIGTERM; run it again by this name to resume")
            raise SystemExit(128 + signal.SIGTERM)

    def _count_failure(self, failure: TrainingFailedError | None, preempted: list[int]) -> None:
        self._counts = self._counts.after(bool(preempted))
        if preempted:
            failure = TrainingWorkerError(f"{name_ranks(preempted)} got SIGTERM")
        assert failure is not None
        if limit := self._counts.exceeded_limit(self._config):
            failure.add_note(f"FailureConfig's {limit} is {getattr(self._config, limit)}.")
            raise failure
        errors = (failure.__cause__, failure)
        notes = [n for each in errors for n in getattr(each, "__notes__", ()) if type(n) is str]
        logger.warning("%s", "\n".join([f"recovering, because {failure}", *notes]))
        self._progress.update(restarts=self._counts.failures + self._counts.preemptions)

    def _begin(self, start: tuple[Checkpoint | None, int] | None) -> tuple[Attempt, Publisher]:
        self._group.assemble()
        self._interrupts.check()
        workers = self._group.worker_group.workers
        commit = self._group.kept.prepare(workers)
        checkpoint, first = start or self._run.rewind(commit and commit.rounds)
        self._used = set(self._group.members.values())
        self._announce(len(workers), checkpoint, commit, expected_commit=start is None)
        task = self._task(workers, checkpoint, commit, first)
        self._attempt = Attempt(self._group, self._config, first)
        self._attempt.begin(task, self._shards_for([each.metadata.node_id for each in workers]))
        self._publisher = Publisher(self._run, self._progress, workers)
        return self._attempt, self._publisher

    def _announce(
        self,
        size: int,
        checkpoint: Checkpoint | None,
        commit: CommitInfo | None,
        *,
        expected_commit: bool,
    ) -> None:
        source = f"from {checkpoint._location}" if checkpoint else "from the start"
        if commit:
            source = f"from step {commit.step}, which was kept in memory"
        elif expected_commit:
            remedy = "its last checkpoint" if checkpoint else "the start, as it has no checkpoint"
            logger.warning(
                "no whole copy of the kept state is left, so the run falls back to %s", remedy
            )
        self._progress.update(workers=size)
        self._progress.note(f"training on {size} workers, {source}")

    def _task(
        self,
        workers: Sequence[WorkerHandle],
        checkpoint: Checkpoint | None,
        commit: CommitInfo | None,
        first_round: int,
    ) -> TrainTask:
        ip = workers[0].place.listen_address([worker.place for worker in workers])
        # Longer than a stall may last, so that the driver names the late rank.
        setup = KeepSetup(commit, ip, 2 * self._config.stall_timeout_s + 60)
        function = functools.partial(call_with_keep, setup, self._function)
        context = self._context.backend_config.train_func_context
        retention = self._context.run_config.checkpoint_config
        ahead = _MOST_CHECKPOINTS_AHEAD if retention and retention.num_to_keep else None
        return TrainTask(function, context, self._run.location, checkpoint, first_round, ahead)

    def _monitor(self, attempt: Attempt, publisher: Publisher) -> _Ending:
        group, size, start = self._group, len(self._group.members), now()
        grace: tuple[Deadline, int] | None = None  # a checkpoint from this round on ends it early
        while not attempt.rounds.is_over:
            self._interrupts.check()
            checkpointed = publisher.checkpointed_round
            try:
                attempt.listen()
            except Exception:
                # Publish the rounds that were complete, so that they need not be redone.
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
            group.prepare_spares(self._function)
            if attempt.has_committed:
                group.kept.drop_rescued()
            is_saved = attempt.has_committed or publisher.checkpointed_round > checkpointed
            if (
                is_saved
                and not grace
                and should_grow(group.scaling, size, len(group.spares()), now() - start)
            ):
                return _Ending.GROWING
        return _Ending.PREEMPTED if attempt.was_cut_short else _Ending.FINISHED

    def _publish(self, attempt: Attempt, publisher: Publisher) -> None:
        while round_ := attempt.rounds.take():
            try:
                with self._interrupts.max_delay(CLOSING_SECONDS):
                    metrics, checkpoint = publisher.publish(round_)
            except StorageAccessError as error:
                raise _PublishError(str(error)) from error
            for callback in self._callbacks:
                with self._interrupts.max_delay(0):
                    callback.after_report(self._context, metrics, checkpoint)

    def _replace_workers(self) -> None:
        group, attempt = self._group, self._attempt
        gone = self._abandon()
        if attempt is not None:
            attempt.drain()
            group.kept.connect([w for rank, w in group.members.items() if rank not in attempt.lost])
        is_warm = group.backend.supports_warm_restart and self._config.warm_restart
        if self._suspects_reuse or not is_warm:
            gone, self._suspects_reuse = set(group.members), False
        group.replace_ranks(gone)  # first, so that their replacements start while the rest unwind
        if attempt is not None and group.members:
            if stuck := attempt.await_end(self._config.unwind_timeout_s) - gone:
                logger.warning("%s did not unwind in time; replacing", name_ranks(sorted(stuck)))
            group.replace_ranks(stuck)
        if attempt is not None and self._publisher is not None and group.kept.is_in_use:
            self._publish_kept_rounds(attempt, self._publisher)
        self._drop_attempt()
        group.restart_backend()

    def _publish_kept_rounds(self, attempt: Attempt, publisher: Publisher) -> None:
        """Committed steps are not run again, so this is the only chance for their reports."""
        attempt.drain_ended()
        try:
            self._publish(attempt, publisher)
        except _PublishError as error:
            logger.warning("%s", error)
        while round_ := attempt.rounds.take() or attempt.rounds.take_incomplete():
            with only_warning("publish the last rounds"):
                publisher.publish(round_)

    def _abandon(self) -> set[int]:
        """Tells the ranks to stop. Returns the ranks whose workers can't be reused."""
        if self._attempt is None:
            return set(self._group.members)  # they may be stuck in a backend's start
        self._attempt.stop()
        return self._attempt.lost | self._attempt.preempted | self._attempt.stuck

    def _drop_attempt(self) -> None:
        if self._attempt is not None:
            self._attempt.close()
        self._attempt = self._publisher = None

    @contextlib.contextmanager
    def _handling_sigterm(self) -> Iterator[None]:
        def on_sigterm(*_: object) -> None:
            self._is_terminated = True
            if self._attempt is None:  # there is no work to save
                raise SystemExit(128 + signal.SIGTERM)

        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGTERM, on_sigterm)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)
