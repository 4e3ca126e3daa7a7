"""The workers that train: an elastic group with shared device masks and a started backend."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

from rankwise.comm import SetupError, WorkerDiedError, WorkerGroup
from rankwise.comm.runtime.failures import Deadline
from rankwise.comm.runtime.threads import gather
from rankwise.comm.runtime.workers import (
    ElasticWorkerGroup,
    WorkerHandle,
    current_members,
    unresponsive,
)
from rankwise.train._backends.backend import BackendConfig, call_ranks
from rankwise.train._config import FailureConfig, ScalingConfig, env_seconds
from rankwise.train._controller.kept import KeepCoordinator
from rankwise.train._controller.visible_devices import apply_masks, shared_masks, shared_variables
from rankwise.train._errors import TrainingFailedError, logger

# Failed starts in a row that are allowed per slot, since a dying node fails all its workers.
_FAILED_STARTS = 3


class TrainingGroup(ElasticWorkerGroup):
    def __init__(
        self,
        scaling: ScalingConfig,
        backend_config: BackendConfig,
        failures: FailureConfig,
        runtime_env: Mapping[str, Any] | None = None,
    ) -> None:
        self.scaling, self.backend_config = scaling, backend_config
        self.backend = backend_config.backend_cls()
        # Let SIGINT kill a worker: training recovers from a death, but not from an error raised
        # while the backend starts.
        request = dataclasses.replace(
            scaling._request(),
            timeout=failures.stall_timeout_s,
            interrupt_kills=True,
            runtime_env=runtime_env,
        )
        self._shared = shared_variables(request.resources, self.backend.share_cuda_visible_devices)
        self._warning_seconds = env_seconds(
            "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", scaling.start_timeout_s
        )
        self._masks: dict[WorkerHandle, dict[str, str]] = {}
        self._backend_is_up = False
        self.kept = KeepCoordinator(failures.stall_timeout_s)
        try:
            super().__init__(request, scaling.launcher)
        except SetupError as error:
            raise TrainingFailedError(str(error)) from None

    @property
    def worker_group(self) -> WorkerGroup:
        return current_members(self)

    def assemble(self, hook: Callable[[], object] | None = None) -> None:
        """Fills the ranks, runs the hook on the new members, and starts the backend."""
        while True:
            self._next_warning = Deadline(self._warning_seconds)
            workers = self.await_workers()
            wanted = shared_masks([worker.metadata for worker in workers], self._shared)
            # A device's runtime reads its mask once, so only a new process can get another.
            if all(
                self._masks.get(worker, {}).items() <= own.items()
                for worker, own in zip(workers, wanted, strict=True)
            ):
                break
            self.replace_ranks(list(self.members))
        newcomers = [worker for worker in workers if worker not in self.members.values()]
        self.assign_ranks(workers)
        applied = call_ranks(self.worker_group, apply_masks, [(own,) for own in wanted])
        self._masks = dict(zip(workers, applied, strict=True))
        if hook is not None:
            gather([worker.execute_async(hook) for worker in newcomers])
        self._backend_is_up = True
        self.backend.on_start(self.worker_group, self.backend_config)

    def replace_ranks(self, ranks: Collection[int]) -> None:
        self.kept.rescue([self.members[rank] for rank in ranks])
        super().replace_ranks(ranks)

    def on_failed_start(self, error: BaseException, earlier_failures: int) -> None:
        is_hopeless = earlier_failures >= _FAILED_STARTS * len(self.slots)
        if is_hopeless or not isinstance(error, WorkerDiedError):
            raise TrainingFailedError(f"the workers can't start: {error}") from error

    def on_waiting(self, running: int, seconds: float) -> None:
        limit = self.scaling.start_deadline_s
        is_late = limit is not None and seconds >= limit
        if not (is_late or self._next_warning.passed()):
            return
        shortage = (
            f"after {seconds:.0f} s, {running} of {self.scaling.min_workers} "
            f"workers run: {self.launcher.shortage() or 'the others are starting'}"
        )
        if is_late:
            raise TrainingFailedError(f"{shortage}; add nodes, or raise start_deadline_s")
        logger.warning("%s; still trying", shortage)
        self._next_warning = Deadline(max(self._warning_seconds, 1.0))

    def prepare_spares(self, function: object) -> None:
        """Sends spares the training function, so that they import the modules that it uses."""
        if self._shared:  # an import may start a device's runtime before its mask is set
            self.warm_up_spares(int)
        else:
            self.warm_up_spares(_warm_up, self.backend_config, function)

    def kill_unusable(self, ranks: Collection[int]) -> None:
        """Call before `close`, so that the backend's shutdown doesn't wait for these ranks."""
        self.kill(ranks if self.backend.supports_warm_restart or not ranks else list(self.members))

    def restart_backend(self) -> None:
        """Stops the backend, for `assemble` to start again. Replaces ranks that hang in this."""
        with contextlib.suppress(WorkerDiedError):  # the ping below finds which died
            self.stop_backend()
        silent = unresponsive(self.members.values())
        self.replace_ranks([rank for rank, worker in self.members.items() if worker in silent])

    def stop_backend(self) -> None:
        if self._backend_is_up:
            self._backend_is_up = False
            self.backend.on_shutdown(self.worker_group, self.backend_config)

    def close(self) -> None:
        try:
            self.stop_backend()
        except WorkerDiedError as error:
            logger.warning("the backend did not shut down cleanly: %s", error)
        finally:
            self.shutdown()
            self.kept.close()


def _warm_up(backend_config: BackendConfig, function: object) -> None:
    backend_config._warm_up()
