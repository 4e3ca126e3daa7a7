"""A run's metrics, as JSON Lines and for TensorBoard. A log that fails only warns."""

import json
import time
from typing import Any

from rankwise.train._errors import logger
from rankwise.train._metrics import loggable, scalars
from rankwise.train._storage import tensorboard
from rankwise.train._storage.history import METRICS, PARTS, Entry, read_history
from rankwise.train._storage.location import Location
from rankwise.train._storage.log_files import (
    AppendedFile,
    LogFile,
    UploadedEvents,
    UploadedHistory,
    new_part_name,
)


class Logs:
    """Each round is there once: those that are run again replace the old."""

    def __init__(self, run: Location) -> None:
        self._run = run
        self.entries: list[Entry] = []
        self._files: list[LogFile] = []
        self._history = run / METRICS
        try:
            self.entries = read_history(run)
        except Exception as error:
            logger.warning("cannot read the log %s (%r); it is left as it is", self._history, error)
            self._history = run / PARTS / new_part_name()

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


def _line(entry: Entry, metrics: dict[str, Any]) -> bytes:
    return json.dumps({**entry, "metrics": metrics}).encode() + b"\n"
