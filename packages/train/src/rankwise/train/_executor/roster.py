"""The workers that train: waiting for them, ranking them, and starting the backend on them."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any

from rankwise.comm import WorkerGroup, _clock
from rankwise.comm._errors import UnplaceableError, WorkerDiedError
from rankwise.comm._waiting import Deadline, wait_for_any, wait_for_futures
from rankwise.comm._workers.pool import Pool
from rankwise.comm._workers.results import gather
from rankwise.comm._workers.worker import Worker
from rankwise.comm.devices._layout import rank_order
from rankwise.train import _environment
from rankwise.train._backends.backend import BackendConfig
from rankwise.train._config import FailureConfig, ScalingConfig
from rankwise.train._errors import TrainingFailedError, logger
from rankwise.train._executor import masks
from rankwise.train._executor.seating import seat

# Once there are enough workers, how long the rest get before training starts without them.
_STRAGGLER_SECONDS = 5.0
_ROLL_CALL_SECONDS = 5.0
# Starts that may fail in a row for each slot. A node that dies takes all of its workers along.
_FAILED_STARTS = 3


class Roster:
    def __init__(
        self, scaling: ScalingConfig, backend_config: BackendConfig, failures: FailureConfig
    ) -> None:
        self.scaling, self.backend_config = scaling, backend_config
        self.backend = backend_config.backend_cls()
        # A death is recovered from at any moment, and an error in the backend's start is not.
        request = dataclasses.replace(
            scaling._request(), timeout=failures.stall_timeout_s, interrupt_kills=True
        )
        self._shared = masks.shared_variables(
            request.resources, self.backend.share_cuda_visible_devices
        )
        self._patience = _environment.seconds(
            "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", scaling.start_timeout_s
        )
        try:
            self.pool = Pool(request, scaling.launcher)
        except UnplaceableError as error:
            raise TrainingFailedError(str(error)) from None
        self.members: dict[int, Worker] = {}  # by rank
        self._masks: dict[Worker, dict[str, str]] = {}
        self._warm_ups: dict[Worker, Future[None]] = {}
        self._backend_is_up = False

    @property
    def group(self) -> WorkerGroup:
        return WorkerGroup._of(self.pool, [self.members[rank] for rank in sorted(self.members)])

    def assemble(self, hook: Callable[[], object] | None = None) -> None:
        """Fills the ranks, runs the hook on the newcomers, and starts the backend."""
        while True:
            newcomers = self._await_newcomers()
            workers = seat(self.members, newcomers, self.scaling.max_workers)
            wanted = masks.shared_masks([worker.metadata for worker in workers], self._shared)
            # A runtime reads its mask once, so only a new process can get another.
            if all(
                self._masks.get(worker, {}).items() <= own.items()
                for worker, own in zip(workers, wanted, strict=True)
            ):
                break
            self.dismiss(list(self.members))
        self.members = dict(enumerate(workers))
        gather([worker._take_rank(rank) for rank, worker in self.members.items()])
        applied = [
            worker.execute_async(masks.apply_masks, own)
            for worker, own in zip(workers, wanted, strict=True)
        ]
        self._masks = dict(zip(workers, gather(applied), strict=True))
        if hook is not None:
            gather([worker.execute_async(hook) for worker in newcomers])
        self._backend_is_up = True
        self.backend.on_start(self.group, self.backend_config)

    def standing_by(self) -> list[Worker]:
        """The workers that run and have no rank: the warm ones first, then by slot."""
        ready = [w for w in self._outsiders() if w._started.done() and not w._started.exception()]
        return sorted(ready, key=lambda worker: worker not in self._warm_ups)

    def _outsiders(self) -> list[Worker]:
        members = set(self.members.values())
        return [worker for worker in self.pool.workers if worker not in members]

    def _await_newcomers(self) -> list[Worker]:
        scaling, start = self.scaling, _clock.now()
        deadline, warning = Deadline(scaling.start_deadline_s), Deadline(self._patience)
        stragglers: Deadline | None = None
        failed_starts = 0
        self._replace_the_silent()
        while True:
            failed_starts += self._replace_failed_starts(failed_starts)
            ready = self.standing_by()
            # The first slots are the ones that PACK puts side by side, so the spares are the last.
            if not self._masks and scaling.min_workers == scaling.max_workers:
                ready = [w for w in ready if w in self.pool.workers[: scaling.max_workers]]
            count = len(self.members) + len(ready)
            if count >= scaling.min_workers:
                stragglers = stragglers or Deadline(_STRAGGLER_SECONDS)
                if count >= scaling.max_workers or stragglers.passed():
                    ready = ready[: scaling.max_workers - len(self.members)]
                    return [ready[i] for i in rank_order([worker.metadata for worker in ready])]
            elif deadline.passed():
                raise TrainingFailedError(
                    f"{self._shortage(count, start)}; add nodes, or raise start_deadline_s"
                )
            elif warning.passed():
                logger.warning("%s; still trying", self._shortage(count, start))
                warning = Deadline(max(self._patience, 1.0))
            starting = [w._started for w in self._outsiders() if not w._started.done()]
            wait_for_any(starting, deadline.pause() or 0.1)

    def _shortage(self, count: int, start: float) -> str:
        return (
            f"after {_clock.now() - start:.0f} s, {count} of {self.scaling.min_workers} "
            f"workers run: {self.pool.launch.shortage() or 'the others are starting'}"
        )

    def _replace_failed_starts(self, earlier: int) -> int:
        failed = [w for w in self._outsiders() if w._started.done() and w._started.exception()]
        for worker in failed:
            error = worker._started.exception()
            is_hopeless = earlier >= _FAILED_STARTS * len(self.pool.workers)
            if is_hopeless or not isinstance(error, WorkerDiedError):
                raise TrainingFailedError(f"the workers can't start: {error}") from error
            self.pool.replace(worker)
        return len(failed)

    def _replace_the_silent(self) -> None:
        """A worker may have died while it stood by, as with the node of one that trained."""
        warm = [w for w in self.standing_by() if w in self._warm_ups and self._warm_ups[w].done()]
        for worker in _silent(warm):
            self.pool.replace(worker)

    def tend_spares(self, function: object) -> None:
        """Receiving the training function makes each import the modules that it names."""
        if len(self.pool.workers) == len(self.members):
            self._warm_ups = {}
            return
        self._replace_failed_starts(0)  # as when Ray sent one to a node that had just died
        # An import may start a device's runtime, which would then miss the mask that is to come.
        call: tuple[Any, ...] = (
            (int,) if self._shared else (_warm_up, self.backend_config, function)
        )
        self._warm_ups = {
            worker: self._warm_ups.get(worker) or worker.execute_async(*call)
            for worker in self.standing_by()
        }

    def dismiss(self, ranks: Collection[int]) -> None:
        """Ends these ranks' processes, and starts others in their slots."""
        for rank in ranks:
            self.pool.replace(self.members.pop(rank))

    def forget(self, ranks: Collection[int]) -> None:
        """Before `close`, so that the backend doesn't call ranks that can't answer."""
        for rank in (
            ranks if self.backend.supports_warm_restart or not ranks else list(self.members)
        ):
            if worker := self.members.pop(rank, None):  # a recovery may have dismissed it
                worker._end(at_once=True)

    def restart_backend(self) -> None:
        """Stops it, for `assemble` to start. Ranks that are still stopping it are replaced."""
        with contextlib.suppress(WorkerDiedError):  # the roll call finds which
            self.stop_backend()
        silent = _silent(list(self.members.values()))
        self.dismiss([rank for rank, worker in self.members.items() if worker in silent])

    def stop_backend(self) -> None:
        if self._backend_is_up:
            self._backend_is_up = False
            self.backend.on_shutdown(self.group, self.backend_config)

    def close(self) -> None:
        try:
            self.stop_backend()
        except WorkerDiedError as error:
            logger.warning("the backend did not shut down in good order: %s", error)
        finally:
            self.pool.shutdown()


def _silent(workers: list[Worker]) -> list[Worker]:
    """Those that are dead, or don't answer a roll call in time."""
    answers = {worker: worker.execute_async(int) for worker in workers}
    wait_for_futures(answers.values(), _ROLL_CALL_SECONDS)
    return [worker for worker, a in answers.items() if not a.done() or a.exception()]


def _warm_up(backend_config: BackendConfig, function: object) -> None:
    backend_config._warm_up()
