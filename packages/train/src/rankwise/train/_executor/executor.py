"""Runs training functions one call at a time, with no controller and so no recovery."""

import atexit
import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from rankwise.comm import WorkerGroup
from rankwise.comm.runtime.failures import name_ranks
from rankwise.train._backends.backend import BackendConfig
from rankwise.train._config import FailureConfig, ScalingConfig
from rankwise.train._controller.attempt import Attempt
from rankwise.train._controller.worker_group import TrainingGroup
from rankwise.train._errors import (
    InactiveWorkerGroupError,
    TrainBackendError,
    TrainingFailedError,
    TrainingWorkerError,
    deaths_as_worker_errors,
    storage_errors,
)
from rankwise.train._storage.checkpoint import Checkpoint, checkpoint_at
from rankwise.train._storage.location import Location
from rankwise.train._storage.manifest import UNFINISHED, mark_as_run
from rankwise.train._worker.protocol import Reported, TrainTask


class Report(NamedTuple):
    metrics: dict[str, Any]
    checkpoint: Checkpoint | None


class BackendExecutor:
    """Extra keywords go to ScalingConfig. Reported checkpoints go to `storage_path`, or else to
    a temporary folder that lasts until `shutdown`."""

    def __init__(
        self,
        backend_config: BackendConfig,
        num_workers: int = 1,
        resources_per_worker: Mapping[str, float] | None = None,
        *,
        storage_path: str | os.PathLike[str] | None = None,
        **scaling: Any,
    ) -> None:
        self._backend_config, self._storage_path = backend_config, storage_path
        self._scaling = ScalingConfig(
            num_workers=num_workers, resources_per_worker=resources_per_worker, **scaling
        )
        self._owned = contextlib.ExitStack()
        self._group: TrainingGroup | None = None
        self._attempt: Attempt | None = None
        self._failure: TrainingFailedError | None = None
        self._is_paused = self._was_interrupted = False

    def start(self, initialization_hook: Callable[[], object] | None = None) -> None:
        """Starts the workers, runs the hook on each, and starts the backend."""
        if self._group is not None:
            raise TrainBackendError("the executor has started already; call shutdown() first")
        with contextlib.ExitStack() as owned:
            path = self._storage_path or owned.enter_context(tempfile.TemporaryDirectory())
            self._storage = Location.of(path)
            with storage_errors(f"write to {self._storage}", "choose another storage_path"):
                mark_as_run(self._storage)
            group = TrainingGroup(self._scaling, self._backend_config, FailureConfig())
            owned.callback(group.close)
            atexit.register(self._unwind_at_exit)  # after the group's own hook, so it runs first
            owned.callback(atexit.unregister, self._unwind_at_exit)
            with deaths_as_worker_errors():
                group.assemble(initialization_hook)
            self._group, self._hook, self._owned = group, initialization_hook, owned.pop_all()

    @property
    def worker_group(self) -> WorkerGroup:
        return self._active().worker_group

    def start_training(self, train_func: Callable[[], Any]) -> None:
        group = self._active()
        if self._attempt is not None:
            if self._failure is None:
                raise TrainBackendError("training has begun already; call finish_training() first")
            if stuck := self._attempt.await_end(FailureConfig().unwind_timeout_s):
                raise TrainingWorkerError(
                    f"{name_ranks(sorted(stuck))} died, or did not leave the failed training "
                    "function; call shutdown() and start()"
                )
            self._drop_attempt()
            # Stopping the ranks broke their communicators.
            group.replace_ranks([] if group.backend.supports_warm_restart else list(group.members))
            group.restart_backend()
            group.assemble(self._hook)
        self._attempt = Attempt(group, FailureConfig(), 0)
        task = TrainTask(train_func, self._backend_config.train_func_context, self._storage)
        try:
            with self._current_attempt() as attempt:
                attempt.begin(task, [{}] * len(group.members))
        except BaseException:
            if self._failure is None:
                self._drop_attempt()
            raise

    def get_next_results(self) -> list[Report | None] | None:
        """The next round by rank, with None for a rank that has returned. None once all have."""
        with self._current_attempt() as attempt:
            if self._is_paused:
                raise TrainBackendError("reporting is paused; call finish_training()")
            while (round_ := attempt.rounds.take()) is None:
                if attempt.rounds.is_over:
                    return None
                self._listen(attempt)
        return [report and self._public_report(report) for report in round_.reports]

    def _public_report(self, report: Reported) -> Report:
        if report.shard is None or report.shard.has_failed:
            return Report(report.metrics, None)
        folder = self._storage / report.shard.folder
        (folder / UNFINISHED).delete_file()
        return Report(report.metrics, checkpoint_at(folder, was_published=False))

    def pause_reporting(self) -> None:
        """Drops this training's further reports."""
        with self._current_attempt():
            self._is_paused = True

    def finish_training(self) -> list[Any]:
        """Waits for the function's return values, by rank. Unread reports are dropped."""
        with self._current_attempt() as attempt:
            while not attempt.rounds.is_over:
                if attempt.rounds.take() is None:
                    self._listen(attempt)
        self._drop_attempt()
        return attempt.return_values()

    def shutdown(self) -> None:
        """Stops the workers. Calling it again is harmless.

        After Ctrl-C, a running function first gets a KeyboardInterrupt, and time to unwind.
        """
        try:
            self._end_training(self._was_interrupted or _is_interrupt(sys.exception()))
        finally:
            self._drop_attempt()
            self._group = None
            self._owned.close()

    def _unwind_at_exit(self) -> None:
        if _is_interrupt(getattr(sys, "last_value", None)):
            self._end_training(is_interrupted=True)

    def _end_training(self, is_interrupted: bool) -> None:
        attempt, group = self._attempt, self._group
        if attempt is None or group is None:
            return
        unusable = set(group.members)  # if Ctrl-C comes now
        try:
            attempt.stop(is_interrupted)
            unusable = attempt.await_interrupted() if is_interrupted else attempt.lost
        finally:
            group.kill_unusable(unusable | attempt.stuck)

    def _active(self) -> TrainingGroup:
        if self._group is None:
            raise InactiveWorkerGroupError("the executor has no workers; call start() first")
        return self._group

    def _listen(self, attempt: Attempt) -> None:
        if self._failure is not None:
            raise self._failure
        attempt.listen()
        if attempt.preempted:
            raise TrainingWorkerError(f"{name_ranks(sorted(attempt.preempted))} got SIGTERM")

    @contextlib.contextmanager
    def _current_attempt(self) -> Iterator[Attempt]:
        self._active()
        if self._attempt is None:
            raise TrainBackendError("training has not begun; call start_training() first")
        self._was_interrupted = False
        try:
            with deaths_as_worker_errors():
                yield self._attempt
        except KeyboardInterrupt:
            self._was_interrupted = True
            raise
        except TrainingFailedError as failure:
            self._failure = failure
            self._attempt.stop()
            raise

    def _drop_attempt(self) -> None:
        if self._attempt is not None:
            self._attempt.close()
        self._attempt, self._failure, self._is_paused = None, None, False


def _is_interrupt(error: object) -> bool:
    return isinstance(error, KeyboardInterrupt)
