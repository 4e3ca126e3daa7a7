"""The driver's changes to a run folder: locking, resuming, committing and pruning checkpoints."""

import contextlib
import fcntl
import os
import re

from rankwise.train._config import CheckpointConfig
from rankwise.train._errors import StorageError, logger, only_warning, storage_errors
from rankwise.train._storage import manifest, transfer
from rankwise.train._storage.checkpoint import Checkpoint, checkpoint_at
from rankwise.train._storage.listing import PublishedCheckpoint, list_checkpoints
from rankwise.train._storage.location import TEMPORARY_PREFIX, Location, portable
from rankwise.train._storage.logs import Logs
from rankwise.train._storage.manifest import MANIFEST, UNFINISHED, Manifest
from rankwise.train._storage.metrics import loggable
from rankwise.train._storage.retention import Ranking, score_of

_CHECKPOINT_NAME = re.compile(r".+_\d{6,}_[0-9a-f]{8}")  # with its round and its attempt


class RunFolder:
    def __init__(
        self, location: Location, config: CheckpointConfig, resume_from: Checkpoint | None
    ) -> None:
        self.location, self._config, self._resume_from = location, config, resume_from
        self._ranking: Ranking[PublishedCheckpoint] = Ranking(config.checkpoint_score_order)
        self._in_use: Checkpoint | None = None
        self._was_rewound = False
        if resume_from is not None:
            resume_from._check_exists()
            if (resume_from._location / MANIFEST).exists():
                manifest.read_manifest(resume_from._location)
        with contextlib.ExitStack() as owned:
            with storage_errors(f"write to {location}", "choose another storage_path"):
                manifest.mark_as_run(location)
                if location.is_local:
                    _lock(location, owned)
            self.logs = Logs(location)
            self._owned = owned.pop_all()

    @property
    def published(self) -> list[PublishedCheckpoint]:
        return self._ranking.oldest_first

    def rewind(self, next_round: int | None = None) -> tuple[Checkpoint | None, int]:
        """Returns the last complete checkpoint, and the next round: by default, the one after."""
        self._clear_unfinished()
        with storage_errors(f"read {self.location}", "run it again once that is fixed"):
            published = list_checkpoints(self.location)
        ranking: Ranking[PublishedCheckpoint] = Ranking(self._config.checkpoint_score_order)
        for each in published:
            ranking.add(each, self._score(each.manifest.metrics))
        latest = published[-1] if published else None
        self._ranking = ranking
        self._in_use = checkpoint_at(latest.folder) if latest else self._resume_from
        if next_round is None:
            next_round = latest.manifest.round + 1 if latest else 0
        self.logs.rewind(next_round)
        self._was_rewound = True
        return self._in_use, next_round

    def _clear_unfinished(self) -> None:
        with only_warning(f"look for unfinished checkpoints in {self.location}"):
            for folder in self.location.folders():
                with contextlib.suppress(PermissionError):  # another user's folder
                    if _is_unfinished(folder) and not _is_at(self._resume_from, folder):
                        logger.warning(
                            "the checkpoint %s was never completed, and is dropped", folder.name
                        )
                        self.discard(folder)

    def publish(self, folder: Location, record: Manifest) -> None:
        self.logs.flush()  # first, so that the history always covers a published checkpoint
        transfer.commit(folder, record)
        score = self._score(record.metrics)
        self._ranking.add(PublishedCheckpoint(folder, record), score)
        self.keep(folder)
        if (attribute := self._config.checkpoint_score_attribute) and score is None:
            logger.warning("%s has no number for %r, so it ranks last", folder.name, attribute)
        self._prune()

    def keep(self, folder: Location) -> None:
        """Removes the folder's "unfinished" marker, so that no clean-up deletes the folder."""
        with only_warning(f"delete {folder / UNFINISHED}"):
            (folder / UNFINISHED).delete_file()

    def discard(self, folder: Location) -> None:
        """Deletes a checkpoint. If that is interrupted, the run's next start finishes it."""
        with only_warning(f"delete {folder}"):
            manifest.withdraw(folder)
            folder.delete_folder(last=UNFINISHED)

    def _score(self, metrics: dict[str, object]) -> float | None:
        attribute = self._config.checkpoint_score_attribute
        return score_of(loggable(metrics), attribute) if attribute else None

    def _prune(self) -> None:
        def is_needed(each: PublishedCheckpoint) -> bool:
            return any(_is_at(kept, each.folder) for kept in (self._in_use, self._resume_from))

        for each in self._ranking.take_surplus(self._config.num_to_keep, is_needed):
            self.discard(each.folder)

    def close(self) -> None:
        """Call this only after the workers have ended."""
        with self._owned:
            if self._was_rewound:
                self._in_use = None
                self._clear_unfinished()
                self._prune()
            self.logs.close()  # last, as the disk may have room again


def _lock(run: Location, owned: contextlib.ExitStack) -> None:
    lock = os.open(run.path, os.O_RDONLY)
    owned.callback(os.close, lock)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StorageError(
            f"another run is using {run}; let it end, or give this one another name"
        ) from None
    except OSError as error:
        logger.warning("%s can't be locked (%s); run one driver at a time", run, error)


def _is_unfinished(folder: Location) -> bool:
    if (folder / MANIFEST).exists():
        return False
    if (folder / UNFINISHED).exists():
        return True
    # A worker may be stopped between making the folder and marking it.
    is_ours = _CHECKPOINT_NAME.fullmatch(folder.name) is not None
    return is_ours and all(each.name.startswith(TEMPORARY_PREFIX) for each in folder.children())


def _is_at(checkpoint: Checkpoint | None, folder: Location) -> bool:
    """Whether the checkpoint is in `folder`. Compares its unique name, as paths can be aliases."""
    if checkpoint is None:
        return False
    path = os.path.realpath(os.path.join("/", checkpoint.path))
    return portable(folder.name) in portable(path).split("/")
