"""A run's metrics, as JSON Lines and for TensorBoard."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rankwise.train._errors import logger

METRICS = "metrics.jsonl"
TENSORBOARD = "tensorboard"

Entry = dict[str, Any]  # its keys are round, time and metrics


def parse_entries(content: bytes, source: object) -> list[Entry]:
    entries = []
    for number, line in enumerate(content.splitlines(), start=1):
        try:
            entry = json.loads(line)
            entries.append({**entry, "round": int(entry["round"]), "metrics": {**entry["metrics"]}})
        except (ValueError, KeyError, TypeError, RecursionError):
            if line.strip():  # as a kill in mid-write leaves it
                logger.warning("line %d of %s is no report, and is left out", number, source)
    return entries


class Logs:
    """In a local folder. Each round is there once: those that are run again replace the old."""

    def __init__(self, folder: Path, entries: list[Entry], next_round: int) -> None:
        from tensorboardX import SummaryWriter  # slow to import, and workers never need it

        self.entries = [entry for entry in entries if entry["round"] < next_round]
        draft = folder / f".{METRICS}"
        self._file = draft.open("w", encoding="utf-8")
        self._file.writelines(map(_line, self.entries))
        self._file.flush()
        os.replace(draft, folder / METRICS)
        self._board = SummaryWriter(
            str(folder / TENSORBOARD),
            purge_step=next_round,
            flush_secs=10,
            # Its own names change only each second, and a recovery can be quicker.
            filename_suffix=f".{time.time_ns()}",
        )

    def add(self, round_: int, metrics: dict[str, Any]) -> None:
        self.entries.append({"round": round_, "time": time.time(), "metrics": metrics})
        self._file.write(_line(self.entries[-1]))
        self._file.flush()
        for name, value in scalars(metrics):
            self._board.add_scalar(name, value, round_)

    def close(self) -> None:
        self._file.close()
        self._board.close()


def _line(entry: Entry) -> str:
    return json.dumps(entry, default=repr) + "\n"


def scalars(metrics: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            yield from scalars(value, f"{prefix}{name}/")
        elif isinstance(value, int | float):
            yield f"{prefix}{name}", value
