"""Data-parallel training with checkpoints, and recovery in seconds."""

from rankwise.train import _version_check  # noqa: F401

# isort: split
from rankwise.train import _gaps, collective
from rankwise.train._backends.backend import Backend, BackendConfig
from rankwise.train._config import (
    CheckpointConfig,
    FailureConfig,
    LoggingConfig,
    RunConfig,
    ScalingConfig,
    UserCallback,
)
from rankwise.train._controller.trainer import DataParallelTrainer
from rankwise.train._data.sampler import ResumableSampler
from rankwise.train._data.shards import DataConfig
from rankwise.train._errors import (
    InactiveWorkerGroupError,
    TrainBackendError,
    TrainingFailedError,
    TrainingWorkerError,
    WorkerGroupError,
)
from rankwise.train._executor.executor import BackendExecutor
from rankwise.train._result import Result
from rankwise.train._storage.checkpoint import Checkpoint
from rankwise.train._worker.api import (
    CheckpointConsistencyMode,
    CheckpointUploadMode,
    ReportedCheckpoint,
    ReportedCheckpointStatus,
    TrainContext,
    get_all_reported_checkpoints,
    get_checkpoint,
    get_context,
    get_dataset_shard,
    report,
)
from rankwise.train._worker.keep.state import keep

__all__ = [
    "Backend",
    "BackendConfig",
    "BackendExecutor",
    "Checkpoint",
    "CheckpointConfig",
    "CheckpointConsistencyMode",
    "CheckpointUploadMode",
    "DataConfig",
    "DataParallelTrainer",
    "FailureConfig",
    "InactiveWorkerGroupError",
    "LoggingConfig",
    "ReportedCheckpoint",
    "ReportedCheckpointStatus",
    "Result",
    "ResumableSampler",
    "RunConfig",
    "ScalingConfig",
    "TrainBackendError",
    "TrainContext",
    "TrainingFailedError",
    "TrainingWorkerError",
    "UserCallback",
    "WorkerGroupError",
    "collective",
    "get_all_reported_checkpoints",
    "get_checkpoint",
    "get_context",
    "get_dataset_shard",
    "keep",
    "report",
]

_gaps.explain_in(__name__)
