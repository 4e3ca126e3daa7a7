"""Reports a folder that all ranks wrote together, whichever of them share a disk."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from rankwise.train._storage.checkpoint import Checkpoint
from rankwise.train._worker.api import CheckpointUploadMode, get_context, report


def choose_uploaders(listings: Sequence[Mapping[str, int]]) -> dict[str, int]:
    """The rank that uploads each file, given by rank the files that it sees and their times.

    The newest copy wins, since a node's disk may still hold one from before a recovery.
    """
    return {
        name: max(range(len(listings)), key=lambda rank: listings[rank].get(name, -1))
        for name in set().union(*listings)
    }


def find_uploaders(folder: Path) -> dict[str, int]:
    """Waits until all ranks have written to the folder. Every rank gets the same answer."""
    _barrier()
    files = filter(Path.is_file, folder.rglob("*"))
    own = {str(file.relative_to(folder)): file.stat().st_mtime_ns for file in files}
    listings = [own] * get_context().get_world_size()
    if len(listings) > 1:
        dist.all_gather_object(listings, own)
    return choose_uploaders(listings)


def report_folder(
    metrics: Mapping[str, Any],
    folder: Path,
    uploaders: Mapping[str, int],
    *,
    subfolder: str = "",
    mode: CheckpointUploadMode = CheckpointUploadMode.SYNC,
) -> None:
    """Once this returns on any rank, the folder may be deleted."""
    rank = get_context().get_world_rank()
    with tempfile.TemporaryDirectory() as links:  # `report` follows links, which saves a copy
        for name in (name for name in uploaders if uploaders[name] == rank):
            link = Path(links, subfolder, name)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(folder.absolute() / name)
        report(metrics, Checkpoint.from_directory(links), checkpoint_upload_mode=mode, sharded=True)
    _barrier()


def _barrier() -> None:
    if get_context().get_world_size() > 1:
        dist.barrier()
