"""Reading what a run folder holds."""

import json
from typing import NamedTuple

from rankwise.train._errors import StorageError, logger
from rankwise.train._storage import logs
from rankwise.train._storage.location import Location
from rankwise.train._storage.manifest import (
    MANIFEST,
    VERSION,
    Damaged,
    Manifest,
    check_version,
    read_manifest,
)

RUN = "rankwise-run.json"


class Published(NamedTuple):
    folder: Location
    manifest: Manifest


def check_run(run: Location) -> None:
    try:
        check_version(run, json.loads((run / RUN).read())["version"])
    except FileNotFoundError:
        raise StorageError(f"{run} is no run's folder: it has no {RUN}") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise StorageError(f"{run / RUN} can't be read ({error!r}); restore it") from error


def mark_as_run(run: Location) -> None:
    if (run / RUN).exists():
        check_run(run)
    else:
        (run / RUN).write(json.dumps({"version": VERSION}).encode())


def published_in(run: Location) -> list[Published]:
    """The complete checkpoints, oldest first. A damaged one is left as it is."""
    found = []
    for folder in run.folders():
        if (folder / MANIFEST).exists():
            try:
                found.append(Published(folder, read_manifest(folder)))
            except Damaged as damage:
                logger.warning(
                    "the checkpoint %s is damaged, and not used: %s", folder.name, damage
                )
    return sorted(found, key=lambda each: (each.manifest.round, each.manifest.time))


def entries_in(run: Location) -> list[logs.Entry]:
    file = run / logs.METRICS
    return logs.parse_entries(file.read(), file) if file.exists() else []
