"""Lists a run's published checkpoints, even while the run is still pruning them."""

from typing import NamedTuple

from rankwise.train._errors import logger
from rankwise.train._storage.location import Location
from rankwise.train._storage.manifest import MANIFEST, Damaged, Manifest, read_manifest

_MOST_LISTINGS = 100


class PublishedCheckpoint(NamedTuple):
    folder: Location
    manifest: Manifest


def list_checkpoints(run: Location) -> list[PublishedCheckpoint]:
    """The complete checkpoints, oldest first. A damaged one is left as it is."""
    earlier: list[Location] | None = None
    # List again if a live run pruned every listed checkpoint before we could read one.
    for _ in range(_MOST_LISTINGS):
        folders = run.folders()
        outcomes = [(folder, _read(folder)) for folder in folders]
        found = [PublishedCheckpoint(f, each) for f, each in outcomes if isinstance(each, Manifest)]
        if found or folders == earlier:
            break
        earlier = folders
    for folder, damage in outcomes:
        if isinstance(damage, Exception):
            logger.warning("the checkpoint %s is damaged, and not used: %s", folder.name, damage)
    return sorted(found, key=lambda each: (each.manifest.round, each.manifest.time))


def _read(folder: Location) -> Manifest | Exception | None:
    """The manifest or the damage. None if the folder is no checkpoint, or was just pruned."""
    try:
        try:
            return read_manifest(folder) if (folder / MANIFEST).exists() else None
        except Exception:
            if (folder / MANIFEST).exists():
                raise
            return None
    except (Damaged, PermissionError) as damage:
        return damage
