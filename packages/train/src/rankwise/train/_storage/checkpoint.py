"""The public Checkpoint: a reference to a folder of files in any storage."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from fsspec.implementations.local import LocalFileSystem

from rankwise.train._errors import storage_errors
from rankwise.train._storage import transfer
from rankwise.train._storage.location import Location
from rankwise.train._storage.manifest import MANIFEST, is_withdrawn

METADATA = ".metadata.json"


class Checkpoint:
    """A folder of files, at a local path, at a URL, or at `path` in an fsspec `filesystem`."""

    _was_published = False

    def __init__(self, path: str | os.PathLike[str], filesystem: Any = None) -> None:
        self._location = Location.of(path, filesystem)

    @classmethod
    def from_directory(cls, path: str | os.PathLike[str]) -> Self:
        return cls(os.path.abspath(os.path.expanduser(path)), LocalFileSystem())

    @property
    def path(self) -> str:
        return self._location.path

    @property
    def filesystem(self) -> Any:
        return self._location.filesystem

    def to_directory(self, path: str | os.PathLike[str] | None = None) -> str:
        """Copies the files to a local folder, by default a new one, and returns its path."""
        self._check_exists()
        folder = _temporary_folder() if path is None else str(Path(path))
        target = Location.of(os.path.abspath(folder), LocalFileSystem())
        remedy = "make room there, or choose another folder (TMPDIR sets the default)"
        try:
            with storage_errors(f"copy {self._location} to {folder}", remedy):
                target.make_folder()
                transfer.download(self._location, target)
        except BaseException:
            if path is None:
                target.delete_folder()
            raise
        finally:
            self._check_exists()  # a live run may have deleted some of it meanwhile
        return folder

    @contextlib.contextmanager
    def as_directory(self) -> Iterator[str]:
        """A local folder to read from: the checkpoint's own, or else a temporary copy."""
        self._check_exists()
        if self._location.is_local:
            yield self.path
        else:
            with self._local_copy() as folder:
                yield folder

    @contextlib.contextmanager
    def _local_copy(self) -> Iterator[str]:
        folder = self.to_directory()
        try:
            yield folder
        finally:
            Location.of(folder, LocalFileSystem()).delete_folder()

    def get_metadata(self) -> dict[str, Any]:
        file = self._location / METADATA
        return dict(json.loads(file.read())) if file.exists() else {}

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        self._location.make_folder()
        (self._location / METADATA).write(json.dumps(metadata).encode())

    def update_metadata(self, metadata: dict[str, Any]) -> None:
        self.set_metadata(self.get_metadata() | metadata)

    def _check_exists(self) -> None:
        proof = self._location / MANIFEST if self._was_published else self._location
        if is_withdrawn(self._location) or not proof.exists():
            raise FileNotFoundError(
                f"there is no checkpoint at {self._location}; was it deleted by num_to_keep?"
            )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and str(self._location) == str(other._location)

    def __hash__(self) -> int:
        return hash(str(self._location))

    def __repr__(self) -> str:
        return f"Checkpoint({str(self._location)!r})"


def _temporary_folder() -> str:
    with storage_errors("make a temporary folder", "set TMPDIR to a folder that has room"):
        return tempfile.mkdtemp(prefix="checkpoint-")


def checkpoint_at(location: Location, was_published: bool = True) -> Checkpoint:
    checkpoint = Checkpoint(location.path, location.filesystem)
    checkpoint._was_published = was_published
    return checkpoint
