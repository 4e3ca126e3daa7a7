"""The public calls for a training function: `report`, `get_context` and the like."""

import enum
import posixpath
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rankwise.train._config import check_folder_name
from rankwise.train._errors import storage_errors
from rankwise.train._storage.checkpoint import Checkpoint, checkpoint_at
from rankwise.train._storage.listing import list_checkpoints
from rankwise.train._storage.location import Location
from rankwise.train._storage.metrics import snapshot
from rankwise.train._worker import session
from rankwise.train._worker.calls import await_rounds
from rankwise.train._worker.keep import state as kept
from rankwise.train._worker.reporter import Delivery


class CheckpointUploadMode(enum.Enum):
    SYNC = "SYNC"
    ASYNC = "ASYNC"
    NO_UPLOAD = "NO_UPLOAD"  # the checkpoint was written straight into the run's folder


class CheckpointConsistencyMode(enum.Enum):
    """The two mean the same, since Rankwise validates no checkpoint."""

    COMMITTED = "COMMITTED"
    VALIDATED = "VALIDATED"


class ReportedCheckpointStatus(enum.Enum):
    """Always COMMITTED. The others are for scripts from Ray Train that compare with them."""

    COMMITTED = "COMMITTED"
    PENDING_VALIDATION = "PENDING_VALIDATION"
    VALIDATED = "VALIDATED"
    VALIDATION_TIMEOUT = "VALIDATION_TIMEOUT"
    VALIDATION_FAILED = "VALIDATION_FAILED"


@dataclass
class ReportedCheckpoint:
    checkpoint: Checkpoint
    metrics: dict[str, Any]
    status: ReportedCheckpointStatus


def report(
    metrics: Mapping[str, Any],
    checkpoint: Checkpoint | None = None,
    checkpoint_dir_name: str | None = None,
    checkpoint_upload_mode: CheckpointUploadMode = CheckpointUploadMode.SYNC,
    delete_local_checkpoint_after_upload: bool | None = None,
    *,
    sharded: bool | None = None,
    checkpoint_upload_fn: Callable[[Checkpoint, str], Checkpoint] | None = None,
) -> None:
    """Adds this rank's next report, and waits for no other rank.

    The checkpoint's folder may be deleted once this returns, unless a `checkpoint_upload_fn` is
    to read it in the background. With `sharded=True` the checkpoint is published only if every
    rank saves a shard. By default, earlier rounds decide which must.
    """
    running = session.current()
    if not isinstance(metrics, Mapping):
        raise TypeError(f"metrics must be a dict, not {type(metrics).__name__}")
    if checkpoint is None:
        with kept.reporting(running):
            running.reporter.report_metrics(snapshot(metrics))
        return
    if not isinstance(checkpoint, Checkpoint):
        raise TypeError(f"expected Checkpoint.from_directory(...), not {checkpoint!r}")
    name = "checkpoint" if checkpoint_dir_name is None else checkpoint_dir_name
    check_folder_name("checkpoint_dir_name", name)
    mode = CheckpointUploadMode(checkpoint_upload_mode)
    delivery = _delivery(mode, checkpoint_upload_fn, delete_local_checkpoint_after_upload)
    with kept.reporting(running) as mark:
        running.reporter.report_checkpoint(
            snapshot(metrics), checkpoint, name, sharded, delivery, mark
        )


def _delivery(
    mode: CheckpointUploadMode,
    upload: Callable[[Checkpoint, str], Checkpoint] | None,
    deletes: bool | None,
) -> Delivery:
    if not (upload is None or callable(upload)):
        raise TypeError(f"checkpoint_upload_fn must be a function, not {upload!r}")
    if mode is CheckpointUploadMode.NO_UPLOAD:
        if upload is not None:
            raise ValueError("NO_UPLOAD would never call checkpoint_upload_fn; leave one out")
        return Delivery(False, lambda written, _: written, False)
    in_background = mode is CheckpointUploadMode.ASYNC
    if deletes is None:  # only then can't the caller tell when the folder is free to delete
        deletes = in_background and upload is not None
    return Delivery(in_background, upload, deletes)


def get_all_reported_checkpoints(
    consistency_mode: CheckpointConsistencyMode = CheckpointConsistencyMode.VALIDATED,
    timeout_s: float | None = None,
) -> list[ReportedCheckpoint]:
    """The run's kept checkpoints, oldest first, once this rank's reports so far are published.

    After `timeout_s`, it gives those that are published by then.
    """
    running = session.current()
    CheckpointConsistencyMode(consistency_mode)
    if not (timeout_s is None or timeout_s >= 0):
        raise ValueError(f"timeout_s must be None or at least 0, not {timeout_s!r}")
    await_rounds(running, timeout_s)
    with storage_errors(f"read {running.task.run}", "run it again once that is fixed"):
        published = list_checkpoints(running.task.run)
    status = ReportedCheckpointStatus.COMMITTED
    return [
        ReportedCheckpoint(checkpoint_at(folder), record.metrics, status)
        for folder, record in published
    ]


def get_checkpoint() -> Checkpoint | None:
    """The checkpoint that this call of the training function is to resume from.

    It is None once `keep` has restored a commit, which loading a checkpoint would undo.
    """
    checkpoint = session.current().task.checkpoint
    return None if kept.was_restored() else checkpoint


def get_dataset_shard(dataset_name: str | None = None) -> Any:
    """This rank's part of one of the trainer's `datasets`. A sole dataset needs no name."""
    shards = session.current().assignment.shards
    if dataset_name is None and len(shards) == 1:
        return next(iter(shards.values()))
    if dataset_name not in shards:
        raise KeyError(f"the trainer's datasets are {list(shards)}, and none is {dataset_name!r}")
    return shards[dataset_name]


class RunStorage:
    """Where the run's folder is, under the names of Ray Train's StorageContext."""

    def __init__(self, run: Location) -> None:
        self.storage_filesystem = run.filesystem  # fsspec's
        self.experiment_fs_path = run.path
        self.storage_fs_path, self.experiment_dir_name = posixpath.split(run.path)

    def build_checkpoint_path_from_name(self, checkpoint_name: str) -> str:
        return posixpath.join(self.experiment_fs_path, checkpoint_name)


class TrainContext:
    def __init__(self, running: session.Session) -> None:
        self._session = running

    def get_experiment_name(self) -> str:
        return self._session.task.run.name

    def get_world_size(self) -> int:
        return self._session.assignment.world_size

    def get_world_rank(self) -> int:
        return self._session.assignment.ranks.world_rank

    def get_local_rank(self) -> int:
        return self._session.assignment.ranks.local_rank

    def get_local_world_size(self) -> int:
        return self._session.assignment.ranks.local_world_size

    def get_node_rank(self) -> int:
        return self._session.assignment.ranks.node_rank

    def get_storage(self) -> RunStorage:
        return RunStorage(self._session.task.run)

    def is_preempted(self) -> bool:
        """Whether to checkpoint now. Each rank's k-th call gives the same answer."""
        self._session.raise_if_stopped()
        return self._session.preemption.is_set()


def get_context() -> TrainContext:
    return TrainContext(session.current())
