"""Writes a run's metrics, as JSON Lines and for TensorBoard, on a disk or at a URL.

A failed write only warns, and what can't be written yet stays in memory.
"""

import json
import os
import time
from abc import ABC, abstractmethod
from typing import Any

from rankwise.comm.runtime.failures import Deadline
from rankwise.train._errors import logger
from rankwise.train._storage import tensorboard
from rankwise.train._storage.history import METRICS, PARTS, HistoryEntry, read_history
from rankwise.train._storage.location import Location
from rankwise.train._storage.metrics import loggable, scalars

_RETRY_SECONDS = 5.0
# At a URL nothing can be appended. A file up to this size is simply uploaded again.
_SMALL_BYTES = 32 * 1024
# A larger one is uploaded again once it has grown by this factor, which keeps the total linear.
_GROWTH = 1.25


class LogFile(ABC):
    """Replaces the file at `location`. A failure only warns, and the next flush tries again."""

    def __init__(self, location: Location, content: bytes) -> None:
        self._location, self._content = location, bytearray(content)
        self._has_warned = False
        self._retry = Deadline(0)

    def append(self, content: bytes) -> None:
        self._content += content
        if self._location.is_local and self._retry.passed():
            self.flush()

    def flush(self, is_last: bool = False) -> None:
        try:
            self._write(is_last)
        except Exception as error:
            self._retry = Deadline(_RETRY_SECONDS)
            if is_last or not self._has_warned:
                outlook = "it is incomplete" if is_last else "training goes on, and so do retries"
                logger.warning("cannot write the log %s (%r); %s", self._location, error, outlook)
            self._has_warned = True

    @abstractmethod
    def _write(self, is_last: bool) -> None: ...

    def _replace(self) -> None:
        self._location._parent.make_folder()
        self._location.write(bytes(self._content))
        if self._location.name == METRICS and (parts := self._location._parent / PARTS).exists():
            parts.delete_folder()  # the file holds them now


class AppendedFile(LogFile):
    """A log on a local disk. `_content` holds only the bytes that are not written yet."""

    _descriptor: int | None = None

    def _write(self, is_last: bool) -> None:
        try:
            if self._descriptor is None:
                self._replace()
                self._descriptor = os.open(self._location.path, os.O_WRONLY | os.O_APPEND)
                self._content.clear()
            while self._content:
                del self._content[: os.write(self._descriptor, self._content)]
        finally:
            if is_last and self._descriptor is not None:
                descriptor, self._descriptor = self._descriptor, None
                os.close(descriptor)


class UploadedEvents(LogFile):
    """TensorBoard's events at a URL. Once a file is large, the next events go to a new one."""

    _uploaded = 0

    def _write(self, is_last: bool) -> None:
        if len(self._content) > self._uploaded:
            self._replace()
            if len(self._content) > _SMALL_BYTES:
                self._location = self._location._parent / tensorboard.new_file_name()
                self._content = bytearray(tensorboard.header())
            self._uploaded = len(self._content)


class UploadedHistory(LogFile):
    """`metrics.jsonl` at a URL. Between uploads of the whole, new lines go up as parts."""

    _whole = _uploaded = -1

    def _write(self, is_last: bool) -> None:
        size, parts = len(self._content), self._location._parent / PARTS
        is_due = is_last or size < _SMALL_BYTES or size > self._whole * _GROWTH
        if size > self._whole and (is_due or self._location.name != METRICS):
            self._replace()
            self._whole = size
        elif size > self._uploaded:
            parts.make_folder()
            (parts / _new_part_name()).write(bytes(self._content[self._uploaded :]))
        self._uploaded = size


def _new_part_name() -> str:
    return f"{time.time_ns()}.jsonl"


class Logs:
    """Holds each round once: a round that runs again after a recovery replaces its old entry."""

    def __init__(self, run: Location) -> None:
        self._run = run
        self.entries: list[HistoryEntry] = []
        self._files: list[LogFile] = []
        self._history = run / METRICS
        try:
            self.entries = read_history(run)
        except Exception as error:
            logger.warning("cannot read the log %s (%r); it is left as it is", self._history, error)
            self._history = run / PARTS / _new_part_name()

    def rewind(self, next_round: int) -> None:
        if self._run.is_local:
            self.close()
        else:
            for file in self._files[1:]:  # the history is about to be written anew
                file.flush()
        self.entries = [entry for entry in self.entries if entry["round"] < next_round]
        lines = b"".join(_line(entry, loggable(entry["metrics"])) for entry in self.entries)
        board = self._run / tensorboard.FOLDER / tensorboard.new_file_name()
        events = tensorboard.header() + tensorboard.restart(next_round)
        if self._run.is_local:
            self._files = [AppendedFile(self._history, lines), AppendedFile(board, events)]
            self.flush()
        else:
            self._files = [UploadedHistory(self._history, lines), UploadedEvents(board, events)]

    def add(self, round_: int, metrics: dict[str, Any]) -> None:
        history, board = self._files
        entry, plain = {"round": round_, "time": time.time(), "metrics": metrics}, loggable(metrics)
        self.entries.append(entry)
        history.append(_line(entry, plain))
        board.append(tensorboard.scalars(round_, scalars(plain)))

    def flush(self) -> None:
        for file in self._files:
            file.flush()

    def close(self) -> None:
        while self._files:
            self._files.pop(0).flush(is_last=True)


def _line(entry: HistoryEntry, metrics: dict[str, Any]) -> bytes:
    return json.dumps({**entry, "metrics": metrics}).encode() + b"\n"
