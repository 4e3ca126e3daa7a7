"""A path in any fsspec file system.

Names are literal, so nothing here calls fsspec's `rm`, `copy`, `get` or `put`, which read `*`, `?`
and `[` as patterns. Nor `exists`, `isdir` or `find`, which treat any error as a missing file.
"""

import contextlib
import os
import posixpath
import secrets
import shutil
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.local import LocalFileSystem

from rankwise.train._storage import filesystems

TEMPORARY_PREFIX = ".rankwise-"
_BLOCK_BYTES = 4 * 2**20


class FileInfo(NamedTuple):
    name: str
    is_folder: bool
    size: int


def portable(name: str) -> str:
    """The same text in any locale. In an ASCII one, Python escapes each byte of a UTF-8 name."""
    return name.encode(errors="surrogateescape").decode(errors="surrogateescape")


def _native(name: str) -> str:
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        return os.fsdecode(name.encode(errors="surrogateescape"))
    return name


@dataclass(frozen=True)
class Location:
    filesystem: Any
    path: str

    @classmethod
    def of(cls, url: str | os.PathLike[str], filesystem: Any = None) -> "Location":
        filesystem, path = filesystems.resolve(url, filesystem)
        return cls(filesystem, _native(path) if isinstance(filesystem, LocalFileSystem) else path)

    def __truediv__(self, name: str) -> "Location":
        name = _native(name) if self.is_local else portable(name)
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
    def _uncached(self) -> Any:
        """Other processes write here too, so a cached listing is of no use."""
        self.filesystem.invalidate_cache()
        return self.filesystem

    def describe(self) -> FileInfo | None:
        """None if nothing is here. A link counts as its target."""
        try:
            if self.is_local:
                status = os.stat(self.path)
                return FileInfo(self.name, stat.S_ISDIR(status.st_mode), status.st_size)
            return _file_info(self._uncached.info(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def exists(self) -> bool:
        return self.describe() is not None

    def children(self) -> list[FileInfo]:
        """The entries of this folder, sorted by name. A missing folder has none."""
        try:
            if self.is_local:
                return sorted(filter(None, ((self / n).describe() for n in os.listdir(self.path))))
            entries = self._uncached.ls(self.path, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return []
        # An object store may list the empty object that stands for the folder itself.
        own = self.path.strip("/")
        return sorted(_file_info(each) for each in entries if each["name"].strip("/") != own)

    def folders(self) -> list["Location"]:
        return [self / child.name for child in self.children() if child.is_folder]

    def walk(self) -> Iterator[FileInfo]:
        """Everything below this folder, by relative path, with each folder before its content."""
        for child in self.children():
            yield child._replace(name=portable(child.name))
            for inner in (self / child.name).walk() if child.is_folder else ():
                yield inner._replace(name=f"{portable(child.name)}/{inner.name}")

    def files(self) -> dict[str, int]:
        """The size of each file below, by its relative path."""
        return {each.name: each.size for each in self.walk() if not each.is_folder}

    def read(self) -> bytes:
        return bytes(self._uncached.cat_file(self.path))

    def write(self, content: bytes) -> None:
        """Writes the file atomically."""
        with self._replacement() as path:
            self.filesystem.pipe_file(path, content)

    def upload(self, source: str) -> None:
        with self._replacement() as path:
            if isinstance(self.filesystem, ArrowFSWrapper):  # its `put_file` makes every parent
                with open(source, "rb") as file, self.filesystem.open(path, "wb") as stream:
                    shutil.copyfileobj(file, stream, _BLOCK_BYTES)
            else:
                self.filesystem.put_file(source, path)

    @contextlib.contextmanager
    def _replacement(self) -> Iterator[str]:
        """The path to write to, so that readers see the old content or all of the new."""
        if not filesystems.can_rename(self.filesystem):
            yield self.path
            return
        temporary = self._parent / f"{TEMPORARY_PREFIX}{secrets.token_hex(8)}"
        try:
            yield temporary.path
            if self.is_local:
                with open(temporary.path, "rb") as file:
                    os.fsync(file.fileno())
                os.replace(temporary.path, self.path)
            else:
                self._uncached.mv(temporary.path, self.path)
        except BaseException:
            with contextlib.suppress(Exception):  # a full disk needs the room back
                self.filesystem.rm_file(temporary.path)
            raise

    @property
    def _parent(self) -> "Location":
        return Location(self.filesystem, posixpath.dirname(self.path))

    def make_folder(self) -> None:
        """Ranks race to make each level, and some file systems then fail despite `exist_ok`."""
        can_race = not self.is_local and filesystems.can_rename(self.filesystem)
        for levels_left in reversed(range(self.path.count("/") + 1 if can_race else 1)):
            try:
                self._uncached.makedirs(self.path, exist_ok=True)
                return
            except Exception:
                if not levels_left:
                    raise

    def set_mode(self, mode: int) -> None:
        """Sets permission bits where possible: FAT and many network mounts refuse."""
        if self.is_local:
            with contextlib.suppress(OSError):
                os.chmod(self.path, mode)

    def delete_file(self) -> None:
        if self.exists():
            self.filesystem.rm_file(self.path)

    def delete_folder(self, last: str = "") -> None:
        """Deletes recursively, without following links. The file named `last` goes last."""
        if self.is_local and os.path.islink(self.path):
            os.unlink(self.path)
            return
        if self.is_local and not os.access(self.path, os.R_OK | os.W_OK | os.X_OK):
            self.set_mode(stat.S_IRWXU)
        for child in sorted(self._deletable(), key=lambda each: each.name == last):
            if child.is_folder:
                (self / child.name).delete_folder()
            else:
                self.filesystem.rm_file((self / child.name).path)
        # In an object store, a folder goes with its last file.
        with contextlib.suppress(OSError if not self.is_local else FileNotFoundError):
            self._uncached.rmdir(self.path)

    def _deletable(self) -> list[FileInfo]:
        if not (self.is_local and self.exists()):
            return self.children()
        with os.scandir(self.path) as entries:
            return [FileInfo(e.name, e.is_dir(follow_symlinks=False), 0) for e in entries]


def _file_info(info: dict[str, Any]) -> FileInfo:
    name = posixpath.basename(info["name"].rstrip("/"))
    return FileInfo(name, info["type"] == "directory", info.get("size") or 0)
