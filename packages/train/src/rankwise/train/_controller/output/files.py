"""A rank's log in the run folder. A failed write only warns, and is tried again."""

import os
import re
from abc import ABC, abstractmethod
from io import FileIO

from rankwise.train._errors import logger
from rankwise.train._storage.location import Location

FOLDER = "logs"
_MOST_UNWRITTEN_BYTES = 8 * 2**20
# A file on a disk is rotated at this size, or sooner if it is a large share of the free space.
_LARGEST_BYTES = 256 * 2**20
_SMALLEST_BYTES = 64 * 1024
_SHARE_OF_FREE_SPACE = 1 / 16
# At a URL nothing can be appended, so a part is uploaded again until it has this size.
_PART_BYTES = 256 * 1024


class RankLog(ABC):
    def __init__(self, run: Location, rank: int) -> None:
        self._folder, self._stem = run / FOLDER, f"rank-{rank}"
        self._content = bytearray()
        self._is_failing = self._has_warned = False

    def append(self, data: bytes) -> None:
        self._content += data
        if len(self._content) > _MOST_UNWRITTEN_BYTES:
            gap = b"[rankwise] output is missing here, as the log could not be written\n"
            self._content[: -_MOST_UNWRITTEN_BYTES // 2] = gap
        if not self._is_failing and self._is_due():
            self.flush()

    def flush(self) -> None:
        try:
            self._write()
            self._is_failing = False
        except Exception as error:
            self._is_failing = True
            if not self._has_warned:
                self._has_warned = True
                where = self._folder / self._stem
                logger.warning("cannot write the log %s (%r); training goes on", where, error)

    def close(self) -> None:
        self.flush()

    @abstractmethod
    def _is_due(self) -> bool: ...

    @abstractmethod
    def _write(self) -> None: ...


class AppendedRankLog(RankLog):
    """`rank-0.log` on a disk. `_content` holds what is not written yet."""

    _file: FileIO | None = None
    _next_check = _SMALLEST_BYTES

    def _is_due(self) -> bool:
        return True

    def _write(self) -> None:
        path = (self._folder / f"{self._stem}.log").path
        while self._content:
            if self._file is None:
                self._folder.make_folder()
                self._file, self._next_check = FileIO(path, "a"), _SMALLEST_BYTES
            if self._is_too_large(self._file):
                self._close_file()
                os.replace(path, f"{path}.1")
            else:
                del self._content[: self._file.write(self._content)]

    def _is_too_large(self, file: FileIO) -> bool:
        """A flood of output must leave room for checkpoints."""
        if (size := file.tell()) < self._next_check:
            return False
        self._next_check, disk = size + _SMALLEST_BYTES, os.fstatvfs(file.fileno())
        free = disk.f_bavail * disk.f_frsize if disk.f_blocks else float("inf")  # some don't say
        # On a disk that is full, the new file would stay empty, and the older one be lost for that.
        return size >= _LARGEST_BYTES or size > free * _SHARE_OF_FREE_SPACE > 0

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def close(self) -> None:
        super().close()
        self._close_file()


class UploadedRankLog(RankLog):
    """`rank-0.000000.log` and so on, at a URL. `_content` holds the last part."""

    _part: int | None = None
    _uploaded = b""

    def _is_due(self) -> bool:
        return len(self._content) >= _PART_BYTES

    def _write(self) -> None:
        if self._content == self._uploaded:
            return
        if self._part is None:
            self._folder.make_folder()
            pattern = re.compile(rf"{self._stem}\.(\d+)\.log")
            found = (pattern.fullmatch(each.name) for each in self._folder.children())
            self._part = max((int(each[1]) + 1 for each in found if each), default=0)
        content = bytes(self._content)
        (self._folder / f"{self._stem}.{self._part:06d}.log").write(content)
        if self._is_due():
            self._part += 1
            self._content.clear()
        self._uploaded = bytes(self._content)


def open_log(run: Location, rank: int) -> RankLog:
    return (AppendedRankLog if run.is_local else UploadedRankLog)(run, rank)
