"""Reads a run's metrics: `metrics.jsonl`, and the part files with lines that it still lacks."""

import json
import os
from typing import Any

from rankwise.train._errors import logger
from rankwise.train._storage.location import Location

METRICS = "metrics.jsonl"
PARTS = "metrics-parts"

HistoryEntry = dict[str, Any]  # its keys are round, time and metrics


def read_history(run: Location) -> list[HistoryEntry]:
    # The parts first: a live run deletes them only after the main file has taken them in.
    parts = [run / PARTS / each.name for each in (run / PARTS).children()]
    later = [entry for part in parts if part.name.endswith(".jsonl") for entry in _read(part)]
    entries = _read(run / METRICS)
    if not later:
        return entries
    newest = {entry["round"]: entry for entry in sorted(entries + later, key=_time_of)}
    return [newest[round_] for round_ in sorted(newest)]


def _time_of(entry: HistoryEntry) -> float:
    time = entry.get("time")
    return time if isinstance(time, int | float) else 0


def _read(file: Location) -> list[HistoryEntry]:
    if not (os.path.isfile(file.path) if file.is_local else file.exists()):
        return []
    try:
        content = file.read()
    except FileNotFoundError:
        return []
    entries = []
    for number, line in enumerate(content.splitlines(), start=1):
        try:
            entry = json.loads(line)
            entries.append({**entry, "round": int(entry["round"]), "metrics": {**entry["metrics"]}})
        except (ValueError, KeyError, TypeError, RecursionError, OverflowError):
            if line.strip():  # a kill in mid-write leaves a partial line
                logger.warning("line %d of %s is not a report, and is left out", number, file)
    return entries
