"""A run's settings, and the environment variables that override them. See `docs/train.md`."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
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


def _check_at_least(config: object, least: float, *fields: str, whole: bool = False) -> None:
    for field in fields:
        value = getattr(config, field)
        if not (isinstance(value, int if whole else int | float) and value >= least):
            kind = "a whole number" if whole else "a number"
            raise ValueError(f"{field} must be {kind} of at least {least:g}, not {value!r}")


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

    def _request(self) -> WorkerRequest:
        resources = {"CPU": 1} if self.resources_per_worker is None else self.resources_per_worker
        spread = env_flag("TRAIN_ENABLE_WORKER_SPREAD", False)
        return WorkerRequest(
            self.max_workers + self.num_spare_workers,
            {"GPU": 1, **resources} if self.use_gpu else resources,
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

    def __post_init__(self) -> None:
        if self.name is not None:
            check_folder_name("name", self.name)
        if self.storage_filesystem is not None and self.storage_path is None:
            raise ValueError("storage_filesystem needs a storage_path in it")
        for callback in self.callbacks or ():
            if not isinstance(callback, UserCallback):
                raise TypeError(f"a callback must be a UserCallback instance, not {callback!r}")


def check_folder_name(field: str, name: str) -> None:
    if not isinstance(name, str) or name in ("", ".", "..") or "/" in name or "\0" in name:
        raise ValueError(f"{field} must be one folder's name, with no slash, not {name!r}")
