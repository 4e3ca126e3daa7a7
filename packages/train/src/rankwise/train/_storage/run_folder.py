"""The driver's hold on a run's folder: it publishes, logs and clears away."""

import contextlib
import fcntl
import os
from typing import Any

from rankwise.train._config import CheckpointConfig
from rankwise.train._errors import StorageError, logger, only_warning, storage_errors
from rankwise.train._metrics import loggable
from rankwise.train._storage import catalogue, transfer
from rankwise.train._storage.catalogue import Published
from rankwise.train._storage.checkpoint import Checkpoint, checkpoint_at
from rankwise.train._storage.history import Entry
from rankwise.train._storage.location import Location, portable
from rankwise.train._storage.logs import Logs
from rankwise.train._storage.manifest import (
    MANIFEST,
    UNFINISHED,
    Manifest,
    read_manifest,
    withdraw,
    write_manifest,
)
from rankwise.train._storage.retention import Ranking, score_of


class RunFolder:
    def __init__(
        self, location: Location, config: CheckpointConfig, users_source: Checkpoint | None
    ) -> None:
        self.location, self._config, self._users_source = location, config, users_source
        self._ranking: Ranking[Published] = Ranking(config.checkpoint_score_order)
        self._in_use: Checkpoint | None = None
        self._was_rewound = False
        if users_source is not None:
            users_source._check_exists()
            if (users_source._location / MANIFEST).exists():
                read_manifest(users_source._location)
        with contextlib.ExitStack() as owned:
            with storage_errors(f"write to {location}", "choose another storage_path"):
                catalogue.mark_as_run(location)
                if location.is_local:
                    _lock(location, owned)
            self._logs = Logs(location)
            self._owned = owned.pop_all()

    @property
    def published(self) -> list[Published]:
        return self._ranking.oldest_first

    @property
    def entries(self) -> list[Entry]:
        return self._logs.entries

    def rewind(self) -> tuple[Checkpoint | None, int]:
        """Goes back to the last complete checkpoint. Returns it, and the round after it."""
        self._clear_unfinished()
        with storage_errors(f"read {self.location}", "run it again once that is mended"):
            published = catalogue.published_in(self.location)
        ranking: Ranking[Published] = Ranking(self._config.checkpoint_score_order)
        for each in published:
            ranking.add(each, self._score(each.manifest))
        latest = published[-1] if published else None
        self._ranking = ranking
        self._in_use = checkpoint_at(latest.folder) if latest else self._users_source
        next_round = latest.manifest.round + 1 if latest else 0
        self._logs.rewind(next_round)
        self._was_rewound = True
        return self._in_use, next_round

    def _clear_unfinished(self) -> None:
        with only_warning(f"look for unfinished checkpoints in {self.location}"):
            for folder in self.location.folders():
                with contextlib.suppress(PermissionError):  # it is someone else's
                    if _is_unfinished(folder) and not _is_at(self._users_source, folder):
                        logger.warning(
                            "the checkpoint %s was never completed, and is dropped", folder.name
                        )
                        self.discard(folder)

    def log(self, round_: int, metrics: dict[str, Any]) -> None:
        self._logs.add(round_, metrics)

    def publish(self, folder: Location, manifest: Manifest) -> None:
        self._logs.flush()  # first, so that a checkpoint's history is never lacking
        transfer.finish_folders(folder, transfer.Contents(manifest.files, manifest.modes))
        with transfer.saving_to(folder):
            write_manifest(folder, manifest)
        score = self._score(manifest)
        self._ranking.add(Published(folder, manifest), score)
        self.keep(folder)
        if (attribute := self._config.checkpoint_score_attribute) and score is None:
            logger.warning("%s has no number for %r, so it ranks last", folder.name, attribute)
        self._prune()

    def keep(self, folder: Location) -> None:
        """Keeps a folder from being cleared away as unfinished."""
        with only_warning(f"delete {folder / UNFINISHED}"):
            (folder / UNFINISHED).delete_file()

    def discard(self, folder: Location) -> None:
        """If this is cut short, the next start goes on with it."""
        with only_warning(f"delete {folder}"):
            withdraw(folder)
            folder.delete_folder(last=UNFINISHED)

    def _score(self, manifest: Manifest) -> float | None:
        attribute = self._config.checkpoint_score_attribute
        return score_of(loggable(manifest.metrics), attribute) if attribute else None

    def _prune(self) -> None:
        def is_needed(each: Published) -> bool:
            return any(_is_at(kept, each.folder) for kept in (self._in_use, self._users_source))

        for each in self._ranking.take_surplus(self._config.num_to_keep, is_needed):
            self.discard(each.folder)

    def close(self) -> None:
        """Once the workers have ended."""
        with self._owned:
            if self._was_rewound:
                self._in_use = None
                self._clear_unfinished()
                self._prune()
            self._logs.close()  # last, as the disk may have room again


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
    return (folder / UNFINISHED).exists() and not (folder / MANIFEST).exists()


def _is_at(checkpoint: Checkpoint | None, folder: Location) -> bool:
    """By name, which is unique, because two spellings of a path may lead to one folder."""
    if checkpoint is None:
        return False
    path = os.path.realpath(os.path.join("/", checkpoint.path))
    return portable(folder.name) in portable(path).split("/")
