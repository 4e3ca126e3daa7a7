"""The files that mark a run and publish a checkpoint. `docs/train-storage.md` has the format."""

import json
import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from rankwise.train._errors import StorageError
from rankwise.train._storage.location import Location, portable
from rankwise.train._storage.metrics import loggable

VERSION = 1
RUN_FILE = "rankwise-run.json"
MANIFEST = "rankwise-manifest.json"
# Marks a folder that is being written (an empty file) or deleted (not empty). Rankwise cleans up
# only folders with this marker, and its own empty ones.
UNFINISHED = "rankwise-unfinished"


class Damaged(StorageError):
    """A checkpoint is not as it was published."""


class KeptMark(NamedTuple):
    """Where `train.keep` stood when a checkpoint was reported."""

    step: int
    fingerprint: int  # of the weights, to tell whether a resumed function has loaded them


@dataclass(frozen=True)
class Manifest:
    round: int
    time: float
    world_size: int
    metrics: dict[str, Any]
    files: dict[str, int]  # sizes, by relative path
    shard_ranks: list[int]  # the ranks that saved a file that no other rank did
    modes: dict[str, int] = field(default_factory=dict)  # of files and folders; may be left out
    kept: KeptMark | None = None


def write_manifest(folder: Location, manifest: Manifest) -> None:
    content = {"version": VERSION, **vars(manifest), "metrics": loggable(manifest.metrics)}
    (folder / MANIFEST).write(json.dumps(content, indent=1).encode())


def withdraw(folder: Location) -> None:
    """Unpublishes a checkpoint, and marks its folder as being deleted."""
    if folder.is_local and (folder / MANIFEST).exists():  # this works on a full disk too
        os.replace((folder / MANIFEST).path, (folder / UNFINISHED).path)
    elif (folder / MANIFEST).exists():
        (folder / UNFINISHED).write(b"deleted")
        (folder / MANIFEST).delete_file()


def is_withdrawn(folder: Location) -> bool:
    marker = (folder / UNFINISHED).describe()
    return marker is not None and marker.size > 0 and not (folder / MANIFEST).exists()


def parse_manifest(folder: Location) -> Manifest:
    text = (folder / MANIFEST).read()
    try:
        content = json.loads(text)
        check_version(folder, content["version"])
        return msgspec.convert(content, Manifest)
    except (ValueError, KeyError, TypeError, RecursionError, msgspec.ValidationError) as error:
        raise Damaged(f"{folder / MANIFEST} can't be read ({error})") from error


def read_manifest(folder: Location) -> Manifest:
    """Raises Damaged unless each file is there, with its size."""
    manifest, found = parse_manifest(folder), folder.files()
    for stored_name, size in manifest.files.items():
        name = portable(stored_name)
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


def check_run(run: Location) -> None:
    try:
        check_version(run, json.loads((run / RUN_FILE).read())["version"])
    except FileNotFoundError:
        raise StorageError(f"{run} is not a run folder: it has no {RUN_FILE}") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise StorageError(f"{run / RUN_FILE} can't be read ({error!r}); restore it") from error


def mark_as_run(run: Location) -> None:
    if (run / RUN_FILE).exists():
        check_run(run)
    else:
        run.make_folder()
        (run / RUN_FILE).write(json.dumps({"version": VERSION}).encode())
