"""Anonymous shared memory (memfd). The kernel frees it when its last user exits or dies."""

import ctypes
import mmap
import os
import re
import secrets

import msgspec

from rankwise.comm._errors import RankwiseError
from rankwise.comm.runtime.platform.limits import explaining_shortages, prepare_process

_LIBC = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1
_NAME = re.compile(r"rankwise-[0-9a-f]{16}")


class SegmentAddress(msgspec.Struct, frozen=True, array_like=True):
    """Valid on one host, while the segment's creator keeps it open."""

    pid: int
    descriptor: int
    name: str


class Segment:
    def __init__(self, descriptor: int, name: str) -> None:
        self._file = os.fdopen(descriptor, "r+b", buffering=0)
        self.address = SegmentAddress(os.getpid(), descriptor, name)

    @classmethod
    @explaining_shortages()
    def create(cls, size: int) -> "Segment":
        prepare_process()
        name = f"rankwise-{secrets.token_hex(8)}"
        segment = cls(_memfd_create(name), name)
        try:
            segment.reserve(0, size)
        except RankwiseError:
            segment.close()
            raise
        return segment

    @classmethod
    @explaining_shortages()
    def attach(cls, address: SegmentAddress) -> "Segment":
        """Raises FileNotFoundError unless the address is that of a segment which is still open."""
        path = f"/proc/{address.pid}/fd/{address.descriptor}"
        try:
            # A peer chose the address, and the number may since have been reused. O_PATH pins the
            # file without opening it, so the one that is checked is the one that is then opened.
            pinned = os.open(path, os.O_PATH)
            try:
                own_path = f"/proc/self/fd/{pinned}"
                if not _is_segment(os.readlink(own_path), address.name):
                    raise FileNotFoundError(f"{path} is not Rankwise's segment {address.name!r}")
                return cls(os.open(own_path, os.O_RDWR), address.name)
            finally:
                os.close(pinned)
        except PermissionError as error:
            raise RankwiseError(
                f"process {address.pid} may not share memory with this one; run both as one user, "
                "or give them different RANKWISE_NODE_ID values so that they use sockets"
            ) from error

    def reserve(self, offset: int, size: int) -> None:
        """Allocates the pages now, since running out of memory on first touch would be a SIGBUS."""
        try:
            os.posix_fallocate(self._file.fileno(), offset, size)
        except OSError as error:
            if error.errno is None:  # raised by a signal handler, as a TimeoutError may be
                raise
            raise RankwiseError(
                f"cannot reserve {offset + size:,} bytes of shared memory ({error.strerror}); "
                "raise the container's memory limit or `ulimit -f` by that much"
            ) from error

    @explaining_shortages()
    def map(self, offset: int = 0, size: int = 0) -> mmap.mmap:
        """The mapping outlives `close`, and ends with its last reference."""
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        return mmap.mmap(self._file.fileno(), size, flags=flags, offset=offset)

    def close(self) -> None:
        self._file.close()


def _is_segment(link: str, name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and link == f"/memfd:{name} (deleted)"


def _memfd_create(name: str) -> int:
    """Conda's Pythons are built against an old glibc, so they lack `os.memfd_create`."""
    descriptor: int = _LIBC.memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return descriptor


def whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


def release_pages(memory: mmap.mmap) -> None:
    """Gives a mapping's memory back to the kernel, for every process that maps it."""
    memory.madvise(mmap.MADV_REMOVE)
