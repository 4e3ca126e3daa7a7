"""Anonymous shared memory. It has no name, so it goes with its last user, however that ends."""

import ctypes
import mmap
import os
import secrets

import msgspec

from rankwise.comm._errors import RankwiseError

_LIBC = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1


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
    def create(cls, size: int) -> "Segment":
        name = f"rankwise-{secrets.token_hex(8)}"
        segment = cls(_memfd_create(name), name)
        try:
            segment.reserve(0, size)
        except RankwiseError:
            segment.close()
            raise
        return segment

    @classmethod
    def attach(cls, address: SegmentAddress) -> "Segment":
        """Raises FileNotFoundError if the creator has gone or has closed the segment."""
        path = f"/proc/{address.pid}/fd/{address.descriptor}"
        try:
            # The number may have been reused for something that must not be opened.
            if address.name not in os.readlink(path):
                raise FileNotFoundError(path)
            return cls(os.open(path, os.O_RDWR | os.O_CLOEXEC), address.name)
        except PermissionError as error:
            raise RankwiseError(
                f"process {address.pid} may not share memory with this one; run both as one user, "
                "or give them different RANKWISE_NODE_ID values so that they use sockets"
            ) from error

    def reserve(self, offset: int, size: int) -> None:
        """Takes the pages now: a shortage found on first touch would be a SIGBUS."""
        try:
            os.posix_fallocate(self._file.fileno(), offset, size)
        except OSError as error:
            raise RankwiseError(
                f"cannot reserve {offset + size:,} bytes of shared memory ({error.strerror}); "
                "raise the container's memory limit or `ulimit -f` by that much"
            ) from error

    def map(self, offset: int = 0, size: int = 0) -> mmap.mmap:
        """The mapping outlives `close`, and ends with its last reference."""
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        return mmap.mmap(self._file.fileno(), size, flags=flags, offset=offset)

    def close(self) -> None:
        self._file.close()


def _memfd_create(name: str) -> int:
    """Conda's Pythons are built against a glibc from before this call, so their `os` lacks it."""
    descriptor: int = _LIBC.memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return descriptor


def whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
