"""DataParallelTrainer, whose `fit` sets up a run and hands it to the controller."""

import contextlib
import functools
import inspect
import secrets
import time
from collections.abc import Callable, Mapping
from typing import Any

from rankwise.train._backends.backend import BackendConfig
from rankwise.train._config import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
from rankwise.train._controller.controller import CLOSING_SECONDS, Controller, RunContext
from rankwise.train._controller.interrupts import DeferredInterrupts
from rankwise.train._controller.progress import Progress
from rankwise.train._controller.run_folder import RunFolder
from rankwise.train._controller.worker_group import TrainingGroup
from rankwise.train._data.shards import check_datasets, is_ray_dataset, shards_by_rank
from rankwise.train._errors import StorageAccessError, logger
from rankwise.train._result import Result
from rankwise.train._storage.checkpoint import Checkpoint
from rankwise.train._storage.location import Location

DEFAULT_STORAGE = "~/rankwise_results"


class DataParallelTrainer:
    """Runs a function on every worker. The function takes `train_loop_config`, or nothing."""

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        train_loop_config: Any = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        backend_config: BackendConfig | None = None,
        datasets: Mapping[str, Any] | None = None,
        resume_from_checkpoint: Checkpoint | None = None,
    ) -> None:
        self._function = _with_config(train_loop_per_worker, train_loop_config)
        self._context = RunContext(
            run_config or RunConfig(),
            scaling_config or ScalingConfig(),
            backend_config or BackendConfig(),
            train_loop_config,
        )
        self._datasets = dict(datasets or {})
        check_datasets(self._datasets)
        if self._context.scaling_config.launcher == "mp" and any(
            map(is_ray_dataset, self._datasets.values())
        ):
            raise ValueError("only Ray's workers can read a Ray Dataset; use launcher='ray'")
        if not isinstance(resume_from_checkpoint, Checkpoint | None):
            raise TypeError("resume_from_checkpoint must be a Checkpoint, as in Checkpoint(path)")
        self._resume_from = resume_from_checkpoint

    def fit(self) -> Result:
        """Trains to the end, from the run's last checkpoint if it has one.

        Raises TrainingFailedError once failures pass the FailureConfig's limit.
        """
        context, config = self._context, self._context.run_config
        name = config.name or f"run-{time.strftime('%Y-%m-%d-%H%M%S')}-{secrets.token_hex(2)}"
        path = config.storage_path or DEFAULT_STORAGE
        try:
            storage = Location.of(path, config.storage_filesystem)
        except FileNotFoundError as error:
            raise StorageAccessError(
                f"cannot find {path} ({error}); if the working directory was deleted, give "
                "storage_path in full"
            ) from error
        retention = config.checkpoint_config or CheckpointConfig()
        failures = config.failure_config or FailureConfig()
        with DeferredInterrupts() as interrupts, contextlib.ExitStack() as owned:

            def close(part: RunFolder | Progress | TrainingGroup) -> None:
                with interrupts.max_delay(CLOSING_SECONDS):
                    part.close()

            owned.callback(close, run := RunFolder(storage / name, retention, self._resume_from))
            owned.callback(close, progress := Progress(name))
            interrupts.check()
            group = TrainingGroup(context.scaling_config, context.backend_config, failures)
            owned.callback(close, group)
            progress.note(f"saving to {run.location}")
            shards_for = functools.partial(shards_by_rank, self._datasets)
            values = Controller(
                self._function, shards_for, context, group, run, progress, interrupts
            ).run()
        metric = retention.checkpoint_score_attribute
        score = (metric, retention.checkpoint_score_order) if metric else None
        return Result._of(run.location, run.logs.entries, run.published, score, values)


def _with_config(function: Callable[..., Any], config: Any) -> Callable[[], Any]:
    signature = inspect.signature(function)
    if _accepts(signature, 1):
        return functools.partial(function, {} if config is None else config)
    if not _accepts(signature, 0):
        raise ValueError(f"the training function must take no argument or one, not {signature}")
    if config is not None and not (isinstance(config, Mapping) and len(config) == 0):
        logger.warning("train_loop_config goes unused, as the training function takes no argument")
    return function


def _accepts(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True
