"""A small disk that only this process and its descendants see, and that can be filled."""

import contextlib
import ctypes
import errno
import os
from collections.abc import Iterator
from pathlib import Path

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_REC, _MS_PRIVATE, _MNT_DETACH = 0x4000, 0x40000, 2
_BYTES, _PAGE_BYTES = 4 * 2**20, 4096
_libc = ctypes.CDLL(None, use_errno=True)


class Unavailable(Exception):
    """This machine doesn't allow it."""


class Disk:
    def __init__(self, folder: Path) -> None:
        self._filler = folder / "another program's file"

    def fill(self) -> None:
        try:
            with self._filler.open("ab", buffering=0) as file:
                for _ in range(_BYTES // _PAGE_BYTES + 1):
                    file.write(bytes(_PAGE_BYTES))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
        else:
            raise RuntimeError(f"{self._filler.parent} has more room than it was mounted with")

    def free(self) -> None:
        self._filler.unlink(missing_ok=True)


@contextlib.contextmanager
def mounted(folder: Path) -> Iterator[Disk]:
    """This process must have one thread, and stays in the new namespace afterwards."""
    folder.mkdir()
    try:
        _unshare()
        _call("mount", None, b"/", None, _MS_REC | _MS_PRIVATE, None)
        _call("mount", b"tmpfs", bytes(folder), b"tmpfs", 0, f"size={_BYTES}".encode())
    except OSError as error:
        raise Unavailable(f"a full disk needs a mount namespace ({error})") from error
    try:
        yield Disk(folder)
    finally:
        _call("umount2", bytes(folder), _MNT_DETACH)


def _unshare() -> None:
    user, group = os.geteuid(), os.getegid()
    if user == 0:
        _call("unshare", _CLONE_NEWNS)
        return
    _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def _call(name: str, *arguments: object) -> None:
    if getattr(_libc, name)(*arguments):
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
