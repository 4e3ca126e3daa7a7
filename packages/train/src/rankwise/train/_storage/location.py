"""A path in any fsspec file system."""

import contextlib
import os
import posixpath
import secrets
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.local import LocalFileSystem


@dataclass(frozen=True)
class Location:
    filesystem: Any
    path: str

    @classmethod
    def of(cls, url: str | os.PathLike[str], filesystem: Any = None) -> "Location":
        """`filesystem` is fsspec's or pyarrow's. Without one, `url` is a URL or a local path."""
        if filesystem is None:
            return cls(*fsspec.url_to_fs(os.fspath(url)))
        if not isinstance(filesystem, fsspec.AbstractFileSystem):
            filesystem = ArrowFSWrapper(filesystem)
        return cls(filesystem, filesystem._strip_protocol(os.fspath(url)))

    def __truediv__(self, name: str) -> "Location":
        return Location(self.filesystem, posixpath.join(self.path, name))

    def __str__(self) -> str:
        return self.path if self.is_local else str(self.filesystem.unstrip_protocol(self.path))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, LocalFileSystem)

    @property
    def _fresh(self) -> Any:
        """Other processes write here too, so a cached listing is of no use."""
        self.filesystem.invalidate_cache()
        return self.filesystem

    def exists(self) -> bool:
        return bool(self._fresh.exists(self.path))

    def folders(self) -> list["Location"]:
        entries = self._fresh.ls(self.path, detail=True)
        names = [entry["name"].rstrip("/") for entry in entries if entry["type"] == "directory"]
        return [self / posixpath.basename(name) for name in sorted(names)]

    def files(self) -> dict[str, int]:
        """The size of each file below, by its relative path."""
        if self.is_local:  # fsspec would give the size of a link, and not of its target
            found = (
                Path(folder, name)
                for folder, _, names in os.walk(self.path, followlinks=True)
                for name in names
            )
            return {str(path.relative_to(self.path)): path.stat().st_size for path in found}
        listing = self._fresh.find(self.path, detail=True)
        return {posixpath.relpath(name, self.path): info["size"] for name, info in listing.items()}

    def read(self) -> bytes:
        return bytes(self._fresh.cat_file(self.path))

    def write(self, content: bytes) -> None:
        """Whole or not at all."""
        with self._replacement() as temporary, self.filesystem.open(temporary, "wb") as file:
            file.write(content)

    def upload(self, source: Path) -> None:
        """Whole or not at all."""
        with self._replacement() as temporary:
            self.filesystem.put_file(str(source), temporary)

    @contextlib.contextmanager
    def _replacement(self) -> Iterator[str]:
        self._parent._make_folder()
        temporary = (self._parent / f".rankwise-{secrets.token_hex(8)}").path
        yield temporary
        if self.is_local:
            with open(temporary, "rb") as file:
                os.fsync(file.fileno())
            os.replace(temporary, self.path)
        else:
            self._fresh.mv(temporary, self.path)

    @property
    def _parent(self) -> "Location":
        return Location(self.filesystem, posixpath.dirname(self.path))

    def _make_folder(self) -> None:
        """Ranks race to make each level, and some file systems then fail despite `exist_ok`."""
        for levels_left in reversed(range(self.path.count("/") + 1)):
            try:
                self._fresh.makedirs(self.path, exist_ok=True)
                return
            except Exception:
                if not levels_left:
                    raise

    def download(self, folder: Path) -> None:
        if self.is_local:
            shutil.copytree(self.path, folder, dirs_exist_ok=True)
            return
        for name in self.files():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            self.filesystem.get_file((self / name).path, str(folder / name))

    def delete(self) -> None:
        if not self.exists():
            return
        if self.is_local and os.path.isdir(self.path):  # fsspec reads [ and * as a pattern
            shutil.rmtree(self.path)
        elif self.filesystem.isdir(self.path):
            self.filesystem.rm(self.path, recursive=True)
        else:
            self.filesystem.rm_file(self.path)
