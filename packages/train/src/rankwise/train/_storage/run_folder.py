"""The driver's hold on a run's folder: it publishes, logs and clears away."""

import contextlib
import fcntl
import os
import tempfile
from pathlib import Path
from typing import Any

from rankwise.train._config import CheckpointConfig
from rankwise.train._errors import StorageError, logger
from rankwise.train._storage import catalogue, retention
from rankwise.train._storage.catalogue import Published
from rankwise.train._storage.checkpoint import Checkpoint, checkpoint_at
from rankwise.train._storage.location import Location
from rankwise.train._storage.logs import Entry, Logs
from rankwise.train._storage.manifest import (
    MANIFEST,
    UNFINISHED,
    Manifest,
    read_manifest,
    write_manifest,
)


class RunFolder:
    def __init__(
        self, location: Location, config: CheckpointConfig, users_source: Checkpoint | None
    ) -> None:
        self.location, self._config, self._users_source = location, config, users_source
        self.published: list[Published] = []
        self._in_use: Checkpoint | None = None
        self._logs: Logs | None = None
        self._mirrored: dict[str, int] = {}
        if users_source is not None:
            users_source._check_exists()
            if (users_source._location / MANIFEST).exists():
                read_manifest(users_source._location)
        with contextlib.ExitStack() as owned:
            try:
                self._local = self._claim(owned)
            except OSError as error:
                raise StorageError(
                    f"cannot write to {location} ({error}); choose another storage_path"
                ) from error
            self._owned = owned.pop_all()

    def _claim(self, owned: contextlib.ExitStack) -> Path:
        """Returns the local folder for the logs."""
        location = self.location
        catalogue.mark_as_run(location)
        if not location.is_local:
            return Path(owned.enter_context(tempfile.TemporaryDirectory(prefix="rankwise-logs-")))
        lock = os.open(location.path, os.O_RDONLY)
        owned.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StorageError(
                f"another run is using {location}; let it end, or give this one another name"
            ) from None
        except OSError as error:
            logger.warning("%s can't be locked (%s); run one driver at a time", location, error)
        return Path(location.path)

    def rewind(self) -> tuple[Checkpoint | None, int]:
        """Goes back to the last complete checkpoint. Returns it, and the round after it."""
        self._clear_unfinished()
        self.published = catalogue.published_in(self.location)
        latest = self.published[-1] if self.published else None
        self._in_use = checkpoint_at(latest.folder) if latest else self._users_source
        next_round = latest.manifest.round + 1 if latest else 0
        entries = self.entries if self._logs else catalogue.entries_in(self.location)
        if self._logs:
            self._logs.close()
        self._logs, self._mirrored = Logs(self._local, entries, next_round), {}
        return self._in_use, next_round

    def _clear_unfinished(self) -> None:
        for folder in self.location.folders():
            is_unfinished = (folder / UNFINISHED).exists() and not (folder / MANIFEST).exists()
            if is_unfinished and not _is_at(self._users_source, folder):
                logger.warning("the checkpoint %s was never completed, and is dropped", folder.name)
                _delete(folder)

    @property
    def entries(self) -> list[Entry]:
        return self._logs.entries if self._logs else []

    def log(self, round_: int, metrics: dict[str, Any]) -> None:
        assert self._logs is not None
        self._logs.add(round_, metrics)

    def publish(self, folder: Location, manifest: Manifest) -> None:
        self._mirror_logs()  # first, so that a checkpoint's history is never lacking
        write_manifest(folder, manifest)
        self.published.append(Published(folder, manifest))
        attribute = self._config.checkpoint_score_attribute
        if attribute and retention.score_of(manifest.metrics, attribute) is None:
            logger.warning("%s has no number for %r, so it ranks last", folder.name, attribute)
        self._prune()

    def _ranking(self) -> list[int]:
        return retention.worst_to_best(
            [each.manifest.metrics for each in self.published],
            self._config.checkpoint_score_attribute,
            self._config.checkpoint_score_order,
        )

    def _prune(self) -> None:
        for index in sorted(retention.expendable(self._ranking(), self._config.num_to_keep))[::-1]:
            folder = self.published[index].folder
            if not any(_is_at(kept, folder) for kept in (self._in_use, self._users_source)):
                del self.published[index]
                _delete(folder)

    def _mirror_logs(self) -> None:
        if not self.location.is_local:
            for name, size in Location.of(self._local).files().items():
                if self._mirrored.get(name) != size:
                    (self.location / name).upload(self._local / name)
                    self._mirrored[name] = size

    def close(self) -> None:
        """Once the workers have ended."""
        with self._owned:
            if self._logs:
                self._logs.close()
                self._in_use = None
                self._mirror_logs()
                self._clear_unfinished()
                self._prune()


def _is_at(checkpoint: Checkpoint | None, folder: Location) -> bool:
    """By name, which is unique, because two spellings of a path may lead to one folder."""
    return checkpoint is not None and folder.name in os.path.realpath(checkpoint.path).split("/")


def _delete(folder: Location) -> None:
    """If this is cut short, the next start goes on with it."""
    try:
        (folder / UNFINISHED).write(b"")
        (folder / MANIFEST).delete()
        folder.delete()
    except OSError as error:
        logger.warning("%s could not be deleted: %s", folder, error)
