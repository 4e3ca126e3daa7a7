"""DataParallelTrainer, whose `fit` sets up a run and hands it to the controller."""

import contextlib
import functools
import inspect
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rankwise.train._backends.backend import BackendConfig
from rankwise.train._config import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
from rankwise.train._controller.controller import CLOSING_SECONDS, Controller, RunContext
from rankwise.train._controller.interrupts import DeferredInterrupts
from rankwise.train._controller.progress import Progress
from rankwise.train._controller.run_folder import RunFolder
from rankwise.train._controller.worker_group import TrainingGroup
from rankwise.train._data.shards import DataConfig, check_datasets, is_ray_dataset, shards_by_rank
from rankwise.train._errors import StorageAccessError, logger
from rankwise.train._result import Result
from rankwise.train._storage.checkpoint import Checkpoint
from rankwise.train._storage.config_history import record_config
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
        dataset_config: DataConfig | None = None,
    ) -> None:
        self.train_loop_per_worker = train_loop_per_worker
        self.train_loop_config = train_loop_config
        self.scaling_config = scaling_config or ScalingConfig()
        self.run_config = run_config or RunConfig()
        self.backend_config = backend_config or BackendConfig()
        self.datasets = dict(datasets or {})
        self.data_config = dataset_config or DataConfig()
        self._resume_from = resume_from_checkpoint
        is_empty = isinstance(train_loop_config, Mapping) and len(train_loop_config) == 0
        if not (_takes_config(train_loop_per_worker) or train_loop_config is None or is_empty):
            logger.warning(
                "train_loop_config goes unused, as the training function takes no argument"
            )
        check_datasets(self.datasets)
        if self.scaling_config.launcher == "mp" and any(
            map(is_ray_dataset, self.datasets.values())
        ):
            raise ValueError("only Ray's workers can read a Ray Dataset; use launcher='ray'")
        if not isinstance(self.data_config, DataConfig):
            raise TypeError(f"dataset_config must be a rankwise DataConfig, not {dataset_config!r}")
        if not isinstance(resume_from_checkpoint, Checkpoint | None):
            raise TypeError("resume_from_checkpoint must be a Checkpoint, as in Checkpoint(path)")

    def fit(self) -> Result:
        """Trains to the end, from the run's last checkpoint if it has one.

        Raises TrainingFailedError once failures pass the FailureConfig's limit.
        """
        config, loop_config = self.run_config, self.train_loop_config
        context = RunContext(config, self.scaling_config, self.backend_config, loop_config)
        function = self.train_loop_per_worker
        if _takes_config(function):
            function = functools.partial(function, {} if loop_config is None else loop_config)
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

            if config.logging_config:
                owned.enter_context(_logging_at(config.logging_config.log_level))
                function = functools.partial(_call_at, config.logging_config.log_level, function)
            owned.callback(close, run := RunFolder(storage / name, retention, self._resume_from))
            with interrupts.max_delay(0):
                record_config(run.location, loop_config)
            owned.callback(close, progress := Progress(name))
            interrupts.check()
            group = TrainingGroup(
                self.scaling_config, self.backend_config, failures, config.worker_runtime_env
            )
            owned.callback(close, group)
            progress.note(f"saving to {run.location}")
            shards_for = functools.partial(shards_by_rank, self.data_config, self.datasets)
            values = Controller(
                function, shards_for, context, group, run, progress, interrupts
            ).run()
        metric = retention.checkpoint_score_attribute
        score = (metric, retention.checkpoint_score_order) if metric else None
        return Result._of(run.location, run.logs.entries, run.published, score, values, loop_config)


@contextlib.contextmanager
def _logging_at(level: str) -> Iterator[None]:
    earlier = logger.logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(earlier)


def _call_at(level: str, function: Callable[[], Any]) -> Any:
    with _logging_at(level):
        return function()


def _takes_config(function: Callable[..., Any]) -> bool:
    signature = inspect.signature(function)
    if not (_accepts(signature, 1) or _accepts(signature, 0)):
        raise ValueError(f"the training function must take no argument or one, not {signature}")
    return _accepts(signature, 1)


def _accepts(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True
