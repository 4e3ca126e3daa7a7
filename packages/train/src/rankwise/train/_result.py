"""The result of a run: its metrics, checkpoints and return values."""

import os
import pickle
from dataclasses import dataclass, field
from typing import Any, Self

from rankwise.train._storage import listing, retention
from rankwise.train._storage.checkpoint import Checkpoint, checkpoint_at
from rankwise.train._storage.config_history import latest_config
from rankwise.train._storage.config_values import describe_config
from rankwise.train._storage.history import HistoryEntry, read_history
from rankwise.train._storage.location import Location
from rankwise.train._storage.manifest import check_run
from rankwise.train._storage.metrics import loggable, scalars


@dataclass(frozen=True, kw_only=True)
class Result:
    path: str
    filesystem: Any = field(repr=False)
    metrics: dict[str, Any] | None  # rank 0's last
    metrics_history: list[dict[str, Any]] = field(repr=False)
    checkpoint: Checkpoint | None  # the latest
    best_checkpoint: Checkpoint | None  # by the CheckpointConfig's score
    best_checkpoints: list[tuple[Checkpoint, dict[str, Any]]] = field(repr=False)  # oldest first
    return_values: list[Any] = field(repr=False)  # by rank
    error: None = field(default=None, repr=False)  # as in Ray Train; `fit` raises its errors
    config: Any = field(default=None, repr=False, compare=False)  # the train_loop_config

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], storage_filesystem: Any = None) -> Self:
        """Reads a result from a run folder. It has no return values and no `best_checkpoint`,
        and its `config` is the plain description that the folder holds."""
        run = Location.of(path, storage_filesystem)
        check_run(run)
        published = listing.list_checkpoints(run)  # first, so that a live run's history covers them
        return cls._of(run, read_history(run), published, None, [], latest_config(run))

    @classmethod
    def _of(
        cls,
        run: Location,
        entries: list[HistoryEntry],
        published: list[listing.PublishedCheckpoint],
        score: tuple[str, str] | None,
        return_values: list[Any],
        config: Any,
    ) -> Self:
        kept = [(checkpoint_at(each.folder), each.manifest.metrics) for each in published]
        return cls(
            path=run.path,
            filesystem=run.filesystem,
            metrics=entries[-1]["metrics"] if entries else None,
            metrics_history=[entry["metrics"] for entry in entries],
            checkpoint=kept[-1][0] if kept else None,
            best_checkpoint=_best(kept, *score) if score else None,
            best_checkpoints=kept,
            return_values=return_values,
            config=config,
        )

    def __getstate__(self) -> dict[str, Any]:
        """A config may hold what only cloudpickle takes, and must not keep a result from pickle."""
        try:
            pickle.dumps(self.config)
        except Exception:
            return vars(self) | {"config": describe_config(self.config)}
        return vars(self)

    @property
    def return_value(self) -> Any:
        """What the training function returned on rank 0."""
        return self.return_values[0] if self.return_values else None

    @property
    def metrics_dataframe(self) -> Any:
        """The history as a pandas DataFrame. It needs `pip install pandas`."""
        import pandas

        return pandas.json_normalize(self.metrics_history, sep="/")

    def get_best_checkpoint(self, metric: str, mode: str) -> Checkpoint:
        """The kept checkpoint with the highest ("max") or lowest ("min") `metric`."""
        if mode not in ("max", "min"):
            raise ValueError(f"mode must be max or min, not {mode!r}")
        best = _best(self.best_checkpoints, metric, mode)
        if best is None:
            names = {
                name for _, each in self.best_checkpoints for name, _ in scalars(loggable(each))
            }
            raise ValueError(f"no checkpoint has a number for {metric!r}; there is {sorted(names)}")
        return best


def _best(
    kept: list[tuple[Checkpoint, dict[str, Any]]], metric: str, mode: str
) -> Checkpoint | None:
    ranking: retention.Ranking[Checkpoint] = retention.Ranking(mode)
    for checkpoint, metrics in kept:
        ranking.add(checkpoint, retention.score_of(loggable(metrics), metric))
    return ranking.best
