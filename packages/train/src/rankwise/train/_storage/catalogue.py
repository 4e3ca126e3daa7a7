"""Reading what a run folder holds."""

import json
from typing import NamedTuple

from rankwise.train._errors import StorageError, logger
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
_MOST_LISTINGS = 100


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
        run.make_folder()
        (run / RUN).write(json.dumps({"version": VERSION}).encode())


def published_in(run: Location) -> list[Published]:
    """The complete checkpoints, oldest first. A damaged one is left as it is."""
    earlier: list[Location] | None = None
    found: list[Published] = []
    # A live run may replace all that were listed before any is read.
    for _ in range(_MOST_LISTINGS):
        folders = run.folders()
        outcomes = [(folder, _read(folder)) for folder in folders]
        found = [Published(folder, each) for folder, each in outcomes if isinstance(each, Manifest)]
        if found or folders == earlier:
            break
        earlier = folders
    for folder, damage in outcomes:
        if isinstance(damage, Exception):
            logger.warning("the checkpoint %s is damaged, and not used: %s", folder.name, damage)
    return sorted(found, key=lambda each: (each.manifest.round, each.manifest.time))


def _read(folder: Location) -> Manifest | Exception | None:
    """None for a folder that is no checkpoint, or stopped being one while it was read."""
    try:
        try:
            return read_manifest(folder) if (folder / MANIFEST).exists() else None
        except Exception:
            if (folder / MANIFEST).exists():
                raise
            return None
    except (Damaged, PermissionError) as damage:
        return damage
