"""Copies a checkpoint's folder to storage and back, with its empty folders and its modes."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

from rankwise.train._errors import StorageError, storage_errors
from rankwise.train._storage import manifest
from rankwise.train._storage.location import Location, portable
from rankwise.train._storage.manifest import MANIFEST, UNFINISHED, Manifest


class FolderContents(NamedTuple):
    files: dict[str, int]  # sizes, by relative path
    modes: dict[str, int]  # of the files and the folders, each folder before its content


def contents_of(folder: str) -> FolderContents:
    """Lists a user's folder. Links are followed, since their targets may vanish with the worker."""
    if not os.path.isdir(folder):
        raise NotADirectoryError(f"a checkpoint is a folder, and {folder} is a file")
    contents = FolderContents({}, {})
    for path, status in _below(folder, [os.stat(folder)]):
        name = portable(path[len(folder) :].lstrip("/"))
        # The folder may be an earlier checkpoint, whose manifest must not publish this one.
        if name not in (MANIFEST, UNFINISHED):
            contents.modes[name] = status.st_mode & 0o777
            if stat.S_ISREG(status.st_mode):
                contents.files[name] = status.st_size
    return contents


def _below(folder: str, above: list[os.stat_result]) -> Iterator[tuple[str, os.stat_result]]:
    for name in sorted(os.listdir(folder)):
        path = os.path.join(folder, name)
        if os.path.islink(path) and not os.path.exists(path):
            raise FileNotFoundError(f"{path} is a link to nothing; leave it out of the checkpoint")
        status = os.stat(path)
        is_folder = stat.S_ISDIR(status.st_mode)
        if not (is_folder or stat.S_ISREG(status.st_mode)):
            raise OSError(f"{path} is a pipe, socket or device; leave it out of the checkpoint")
        if any(os.path.samestat(status, each) for each in above):
            raise OSError(f"{path} is a link to a folder around it; leave it out of the checkpoint")
        yield path, status
        if is_folder:
            yield from _below(path, [*above, status])


def saving_to(folder: Location) -> AbstractContextManager[None]:
    return storage_errors(
        f"save the checkpoint {folder}",
        "earlier checkpoints are kept: make room or fix the storage, and run it again by its name",
    )


def upload(source: Location, contents: FolderContents, folder: Location) -> None:
    """Leaves subfolders writable, for other ranks' uploads. `commit` must follow."""
    folder.make_folder()
    (folder / UNFINISHED).write(b"")
    for name, mode in contents.modes.items():
        if name in contents.files:
            (folder / name).upload((source / name).path)
            (folder / name).set_mode(mode)
        else:
            (folder / name).make_folder()
            (folder / name).set_mode(mode | stat.S_IRWXU)


def commit(folder: Location, record: Manifest) -> None:
    """After all ranks' uploads: gives read-only subfolders their modes, and writes the manifest."""
    for name, mode in record.modes.items():
        if name not in record.files and ~mode & stat.S_IRWXU:
            (folder / name).set_mode(mode)
    with saving_to(folder):
        manifest.write_manifest(folder, record)


def download(folder: Location, target: Location) -> None:
    stored = _stored_contents(folder)
    if folder.is_local:
        shutil.copytree(folder.path, target.path, dirs_exist_ok=True)
    else:
        for name in stored.modes.keys() - stored.files.keys():  # a store may drop empty folders
            (target / name).make_folder()
        for each in folder.walk():
            if each.is_folder:
                (target / each.name).make_folder()
            else:
                (target / each.name).delete_file()  # an earlier copy may be read-only
                folder.filesystem.get_file((folder / each.name).path, (target / each.name).path)
    for name in sorted(stored.modes, reverse=True):  # a folder after its content
        (target / name).set_mode(stored.modes[name] & 0o777)


def _stored_contents(folder: Location) -> FolderContents:
    """What the manifest lists, if there is one. It is untrusted, so escaping paths are dropped."""
    try:
        record = manifest.parse_manifest(folder)
    except (FileNotFoundError, StorageError):
        return FolderContents({}, {})
    inside = (name for name in record.modes if not {"", ".", ".."} & set(name.split("/")))
    return FolderContents(record.files, {name: record.modes[name] for name in inside})
