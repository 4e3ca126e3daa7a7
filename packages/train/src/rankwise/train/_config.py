"""A run's settings, and the environment variables that override them. See `docs/train.md`."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from rankwise.comm.runtime.workers import Labels, WorkerRequest
from rankwise.train._storage.checkpoint import Checkpoint

_FLAGS = {"1": True, "true": True, "0": False, "false": False}


def env_flag(variable: str, default: bool) -> bool:
    text = os.environ.get(variable, "").strip().lower()
    if text and text not in _FLAGS:
        raise ValueError(f"{variable} must be 0 or 1, not {text!r}")
    return _FLAGS.get(text, default)


def env_seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable, "").strip()
    try:
        value = float(text or default)
    except ValueError:
        value = math.nan
    if not value >= 0:
        raise ValueError(f"{variable} must be a number of seconds, not {text or default!r}")
    return value


def _check_at_least(config: object, least: float, *names: str, whole: bool = False) -> None:
    for name in names:
        value = getattr(config, name)
        if not (isinstance(value, int if whole else int | float) and value >= least):
            kind = "a whole number" if whole else "a number"
            raise ValueError(f"{name} must be {kind} of at least {least:g}, not {value!r}")


@dataclass
class ScalingConfig:
    num_workers: int | tuple[int, int] = 1
    _: KW_ONLY
    use_gpu: bool = False
    resources_per_worker: Mapping[str, float] | None = None
    placement_strategy: str = "PACK"
    label_selector: Labels = None
    launcher: str = "auto"
    num_spare_workers: int = 0
    start_timeout_s: float = 60.0
    start_deadline_s: float | None = None
    elastic_resize_monitor_interval_s: float = 60.0
    accelerator_type: str | None = None

    def __post_init__(self) -> None:
        _check_at_least(self, 0, "num_spare_workers", whole=True)
        _check_at_least(self, 0, "start_timeout_s", "elastic_resize_monitor_interval_s")
        if self.start_deadline_s is not None:
            _check_at_least(self, 0, "start_deadline_s")
        is_range = isinstance(self.num_workers, Sequence) and len(self.num_workers) == 2
        if (
            not (isinstance(self.num_workers, int) or is_range)
            or self.min_workers > self.max_workers
        ):
            raise ValueError(f"num_workers must be a number or (min, max), not {self.num_workers}")
        if not isinstance(self.min_workers, int) or self.min_workers < 1:
            raise ValueError(f"num_workers must be at least 1, not {self.num_workers}")
        if self.use_gpu and (self.resources_per_worker or {}).get("GPU") == 0:
            raise ValueError("use_gpu is True, but resources_per_worker asks for no GPU")
        if not isinstance(self.accelerator_type, str | None):
            raise TypeError(
                f'accelerator_type must be a name, such as "A100", not {self.accelerator_type!r}'
            )
        is_elastic = self.min_workers < self.max_workers
        if is_elastic and self.placement_strategy.startswith("STRICT"):
            raise ValueError("a strict placement_strategy needs a fixed num_workers")
        if (is_elastic or self.num_spare_workers) and isinstance(self.label_selector, Sequence):
            raise ValueError("with spares or (min, max) workers, label_selector must be one dict")
        self._request()

    @property
    def min_workers(self) -> int:
        return self.num_workers if isinstance(self.num_workers, int) else self.num_workers[0]

    @property
    def max_workers(self) -> int:
        return self.num_workers if isinstance(self.num_workers, int) else self.num_workers[1]

    @property
    def elasticity_enabled(self) -> bool:
        return not isinstance(self.num_workers, int)

    @property
    def num_cpus_per_worker(self) -> float:
        return self._resources().get("CPU", 0)

    @property
    def num_gpus_per_worker(self) -> float:
        return self._resources().get("GPU", 0)

    @property
    def additional_resources_per_worker(self) -> dict[str, float]:
        return {name: n for name, n in self._resources().items() if name not in ("CPU", "GPU")}

    @property
    def total_resources(self) -> dict[str, float]:
        """Of the most workers that the run may have, with its spares."""
        count = self.max_workers + self.num_spare_workers
        return {name: amount * count for name, amount in self._resources().items()}

    def _resources(self) -> dict[str, float]:
        implied: dict[str, float] = {"GPU": 1} if self.use_gpu else {}
        if self.accelerator_type:  # Ray gives each node one unit of its accelerators' type
            implied[f"accelerator_type:{self.accelerator_type}"] = 0.001
        given = {"CPU": 1} if self.resources_per_worker is None else self.resources_per_worker
        return {**implied, **given}

    def _request(self) -> WorkerRequest:
        spread = env_flag("TRAIN_ENABLE_WORKER_SPREAD", False)
        return WorkerRequest(
            self.max_workers + self.num_spare_workers,
            self._resources(),
            "SPREAD" if spread else self.placement_strategy,
            self.label_selector,
            gang=self.min_workers == self.max_workers,
            min_workers=self.min_workers,
            spares=self.num_spare_workers,
        )


@dataclass
class FailureConfig:
    max_failures: int = 0  # -1: no limit
    max_preemption_failures: int = -1
    preemption_grace_s: float = 30.0
    unwind_timeout_s: float = 10.0
    stall_warning_s: float = 60.0
    stall_timeout_s: float = 1800.0
    warm_restart: bool = True  # False: every recovery replaces all workers

    def __post_init__(self) -> None:
        _check_at_least(self, -1, "max_failures", "max_preemption_failures", whole=True)
        _check_at_least(self, 0, "preemption_grace_s", "unwind_timeout_s")
        _check_at_least(self, 0.1, "stall_warning_s", "stall_timeout_s")
        if not isinstance(self.warm_restart, bool):
            raise ValueError(f"warm_restart must be True or False, not {self.warm_restart!r}")


@dataclass
class CheckpointConfig:
    num_to_keep: int | None = None
    checkpoint_score_attribute: str | None = None
    checkpoint_score_order: Literal["max", "min"] = "max"

    def __post_init__(self) -> None:
        if self.num_to_keep is not None:
            _check_at_least(self, 1, "num_to_keep", whole=True)
        if self.checkpoint_score_order not in ("max", "min"):
            raise ValueError(
                f"checkpoint_score_order must be max or min, not {self.checkpoint_score_order!r}"
            )


@dataclass
class LoggingConfig:
    log_level: str = "INFO"  # of the logger `rankwise.train`, in the driver and the workers

    def __post_init__(self) -> None:
        levels = logging.getLevelNamesMapping()
        if str(self.log_level).upper() not in levels:
            raise ValueError(f"log_level must be one of {list(levels)}, not {self.log_level!r}")
        self.log_level = self.log_level.upper()


class UserCallback:
    """Runs in the driver. `run_context` has the trainer's `run_config`, `scaling_config`,
    `backend_config` and `train_loop_config`."""

    def after_report(
        self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Checkpoint | None
    ) -> None:
        """After each round. `metrics` is by rank, and empty for a rank that has returned."""

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        """After each failure, before any recovery."""


@dataclass
class RunConfig:
    name: str | None = None
    storage_path: str | os.PathLike[str] | None = None
    storage_filesystem: Any = None
    failure_config: FailureConfig | None = None
    checkpoint_config: CheckpointConfig | None = None
    callbacks: Sequence[UserCallback] | None = None
    # Not in the repr, which is often logged: its variables often hold tokens.
    worker_runtime_env: Mapping[str, Any] | None = field(default=None, repr=False)
    logging_config: LoggingConfig | None = None

    def __post_init__(self) -> None:
        if self.name is not None:
            check_folder_name("name", self.name)
        if self.storage_filesystem is not None and self.storage_path is None:
            raise ValueError("storage_filesystem needs a storage_path in it")
        WorkerRequest(1, {}, runtime_env=self.worker_runtime_env)  # which checks it
        for callback in self.callbacks or ():
            if not isinstance(callback, UserCallback):
                raise TypeError(f"a callback must be a UserCallback instance, not {callback!r}")


def check_folder_name(setting: str, name: str) -> None:
    if not isinstance(name, str) or name in ("", ".", "..") or "/" in name or "\0" in name:
        raise ValueError(f"{setting} must be one folder's name, with no slash, not {name!r}")
