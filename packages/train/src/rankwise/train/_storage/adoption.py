"""Takes in a checkpoint that the user's own code wrote into the run's folder."""

import contextlib
import os
import posixpath
from collections.abc import Collection

from rankwise.train._storage.checkpoint import Checkpoint
from rankwise.train._storage.history import PARTS
from rankwise.train._storage.location import Location
from rankwise.train._storage.manifest import MANIFEST, UNFINISHED
from rankwise.train._storage.transfer import saving_to

_RUNS_OWN = ("logs", "tensorboard", PARTS)  # pruning a checkpoint would delete them


def adopt(run: Location, written: Checkpoint, suggested: str, used: Collection[str]) -> str:
    """Leaves the folder as `upload` would, for the driver to publish, and returns its name.

    `suggested` is a name that no checkpoint has had. `used` has the names reported earlier.
    """
    if not isinstance(written, Checkpoint):
        raise TypeError(
            f"checkpoint_upload_fn must return the Checkpoint that it wrote, not {written!r}"
        )
    parent, name = posixpath.split(_resolved(written.path, run))
    if parent != _resolved(run.path, run) or name in _RUNS_OWN:
        raise ValueError(
            f"{written} must be a folder of its own directly in {run}; get such a path from "
            "train.get_context().get_storage().build_checkpoint_path_from_name(name)"
        )
    folder = run / name
    with saving_to(folder):
        found, has_manifest = folder.describe(), (folder / MANIFEST).exists()
    if found is None or not found.is_folder:
        raise FileNotFoundError(f"{folder} was reported as a checkpoint, but is no folder")
    if name in used or (has_manifest and name != suggested):
        raise ValueError(f"{folder} is an earlier checkpoint; write each one to a new folder")
    with saving_to(folder):
        with contextlib.suppress(FileNotFoundError):  # another rank may be doing the same
            (folder / MANIFEST).delete_file()  # it was copied from an earlier checkpoint
        (folder / UNFINISHED).write(b"")
        if folder.is_local:
            _flush(folder)
    return name


def _resolved(path: str, run: Location) -> str:
    return os.path.realpath(path) if run.is_local else posixpath.normpath(f"/{path.strip('/')}")


def _flush(folder: Location) -> None:
    """So that a power cut can't leave a manifest without its files."""
    for parent, _, names in os.walk(folder.path):
        for path in filter(os.path.isfile, (os.path.join(parent, name) for name in names)):
            # Another rank's temporary file may be gone by now.
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                os.fsync(file.fileno())
