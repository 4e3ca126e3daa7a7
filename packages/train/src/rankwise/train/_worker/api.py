"""The public calls for a training function: `report`, `get_context` and the like."""

import enum
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rankwise.train._config import check_folder_name
from rankwise.train._errors import only_warning
from rankwise.train._storage.checkpoint import Checkpoint
from rankwise.train._storage.metrics import snapshot
from rankwise.train._worker import session
from rankwise.train._worker.protocol import TrainTask


class CheckpointUploadMode(enum.Enum):
    SYNC = "SYNC"
    ASYNC = "ASYNC"


def report(
    metrics: Mapping[str, Any],
    checkpoint: Checkpoint | None = None,
    checkpoint_dir_name: str | None = None,
    checkpoint_upload_mode: CheckpointUploadMode = CheckpointUploadMode.SYNC,
    delete_local_checkpoint_after_upload: bool | None = None,
    *,
    sharded: bool | None = None,
) -> None:
    """Adds this rank's next report, and waits for no other rank.

    The checkpoint's folder may be deleted once this returns. With `sharded=True` the checkpoint
    is published only if every rank saves a shard. By default, earlier rounds decide which must.
    """
    running = session.current()
    running.raise_if_stopped()
    if not isinstance(metrics, Mapping):
        raise TypeError(f"metrics must be a dict, not {type(metrics).__name__}")
    if checkpoint is None:
        running.reporter.report_metrics(snapshot(metrics))
        return
    if not isinstance(checkpoint, Checkpoint):
        raise TypeError(f"expected Checkpoint.from_directory(...), not {checkpoint!r}")
    name = "checkpoint" if checkpoint_dir_name is None else checkpoint_dir_name
    check_folder_name("checkpoint_dir_name", name)
    in_background = CheckpointUploadMode(checkpoint_upload_mode) is CheckpointUploadMode.ASYNC
    running.reporter.report_checkpoint(snapshot(metrics), checkpoint, name, sharded, in_background)
    if delete_local_checkpoint_after_upload and _is_scratch(checkpoint, running.task):
        with only_warning(f"delete {checkpoint.path}"):
            checkpoint._location.delete_folder()


def _is_scratch(checkpoint: Checkpoint, task: TrainTask) -> bool:
    """Whether the folder is local, and overlaps neither the run nor the checkpoint resumed from."""
    path = Path("/", checkpoint.path).resolve()
    kept = [Path("/", each.path).resolve() for each in (task.run, task.checkpoint) if each]
    return checkpoint._location.is_local and not any(
        path.is_relative_to(each) or each.is_relative_to(path) for each in kept
    )


def get_checkpoint() -> Checkpoint | None:
    """The checkpoint that this call of the training function is to resume from."""
    return session.current().task.checkpoint


def get_dataset_shard(dataset_name: str | None = None) -> Any:
    """This rank's part of one of the trainer's `datasets`. A sole dataset needs no name."""
    shards = session.current().assignment.shards
    if dataset_name is None and len(shards) == 1:
        return next(iter(shards.values()))
    if dataset_name not in shards:
        raise KeyError(f"the trainer's datasets are {list(shards)}, and none is {dataset_name!r}")
    return shards[dataset_name]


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

    def is_preempted(self) -> bool:
        """Whether to checkpoint now. Each rank's k-th call gives the same answer."""
        self._session.raise_if_stopped()
        return self._session.preemption.is_set()


def get_context() -> TrainContext:
    return TrainContext(session.current())
