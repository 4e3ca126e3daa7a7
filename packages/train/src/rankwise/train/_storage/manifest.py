"""The file that publishes a checkpoint. `docs/train-storage.md` describes the format."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import msgspec

from rankwise.train._errors import StorageError
from rankwise.train._storage.location import Location

VERSION = 1
MANIFEST = "rankwise-manifest.json"
# In a folder that is being written or deleted. Rankwise clears away no folder that lacks it.
UNFINISHED = "rankwise-unfinished"


class Damaged(StorageError):
    """A checkpoint is not as it was published."""


@dataclass(frozen=True)
class Manifest:
    round: int
    time: float
    world_size: int
    metrics: dict[str, Any]
    files: dict[str, int]  # sizes, by relative path
    shard_ranks: list[int]  # those that gave a file which no other did


def write_manifest(folder: Location, manifest: Manifest) -> None:
    text = json.dumps({"version": VERSION, **asdict(manifest)}, indent=1, default=repr)
    (folder / MANIFEST).write(text.encode())
    (folder / UNFINISHED).delete()


def read_manifest(folder: Location) -> Manifest:
    """Raises Damaged unless each file is there, with its size."""
    try:
        content = json.loads((folder / MANIFEST).read())
        check_version(folder, content["version"])
        manifest = msgspec.convert(content, Manifest)
    except (ValueError, KeyError, TypeError, RecursionError, msgspec.ValidationError) as error:
        raise Damaged(f"{folder / MANIFEST} can't be read ({error})") from error
    found = folder.files()
    for name, size in manifest.files.items():
        if found.get(name) != size:
            state = f"has {found[name]} bytes, not {size}" if name in found else "is missing"
            raise Damaged(f"{folder / name} {state}")
    return manifest


def check_version(folder: Location, version: int) -> None:
    if version > VERSION:
        raise StorageError(
            f"{folder} has format version {version}, and this release reads up to {VERSION}; "
            "upgrade rankwise-train"
        )
