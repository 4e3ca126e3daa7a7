"""Records each `train_loop_config` that a run has had, and warns when it resumes with another."""

import json
from dataclasses import dataclass
from typing import Any

import msgspec

from rankwise.train._errors import logger, only_warning
from rankwise.train._storage.config_values import describe_config, differences
from rankwise.train._storage.listing import list_checkpoints
from rankwise.train._storage.location import Location

CONFIGS = "train-loop-config.json"
_MOST_LINES = 20


@dataclass(frozen=True)
class RecordedConfig:
    first_round: int
    config: Any


def record_config(run: Location, config: Any) -> None:
    """Compares with the config that the last checkpoint was made with. So a start with a wrong
    one, if stopped before it saves, leaves no trace."""
    with only_warning(f"record train_loop_config in {run / CONFIGS}"):
        current, records = describe_config({} if config is None else config), _read(run)
        if len(records) == 1 and not any(differences(records[0].config, current)):
            return  # without listing the checkpoints, which is slow at a URL
        published = list_checkpoints(run)
        next_round = published[-1].manifest.round + 1 if published else 0
        records = [each for each in records if each.first_round < next_round]
        lines = list(differences(records[-1].config, current)) if records else []
        if lines:
            logger.warning(
                "%s resumes from %s with a changed train_loop_config:\n  %s\n"
                "To start afresh, give the run another name.",
                run.name,
                published[-1].folder.name,
                "\n  ".join(_shortened(lines)),
            )
        if lines or not records:
            records.append(RecordedConfig(next_round, current))
        (run / CONFIGS).write(json.dumps([vars(each) for each in records], indent=1).encode())


def _shortened(lines: list[str]) -> list[str]:
    surplus = len(lines) - _MOST_LINES
    return lines if surplus <= 0 else [*lines[:_MOST_LINES], f"and {surplus} more"]


def latest_config(run: Location) -> Any:
    """None if the folder has no record."""
    with only_warning(f"read {run / CONFIGS}"):
        if records := _read(run):
            return records[-1].config
    return None


def _read(run: Location) -> list[RecordedConfig]:
    file = run / CONFIGS
    if not file.exists():
        return []
    content = file.read()
    try:
        return msgspec.convert(json.loads(content), list[RecordedConfig])
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        logger.warning("%s is damaged (%s), so the earlier config is unknown", file, error)
        return []
