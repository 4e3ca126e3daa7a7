"""A channel on one host: a ring in shared memory.

A message too large for the ring goes through a second, larger ring in the same segment, and a
marker takes its place. That spill ring is kept for the next large message.
"""

import mmap
import struct
from typing import NamedTuple

import msgspec

from rankwise.comm import _native
from rankwise.comm.runtime import platform
from rankwise.comm.runtime.channels.base import ChannelEnd, Peer, Reader, Writer

# The segment starts with the two ends' states, which `native/ring.c` knows too; the ring follows.
_WRITER_CLOSED, _WRITER_KNOWN, _WRITER_PROCESS = 1, 2, 8
_STATE_BYTES = 128
_PAIR = struct.Struct("QQ")


class RingAddress(msgspec.Struct, frozen=True, array_like=True, tag=True):
    segment: platform.SegmentAddress
    size: int
    reader: platform.Process


class _Spill(NamedTuple):
    offset: int
    size: int
    memory: mmap.mmap | None


class _RingEnd(ChannelEnd):
    def _map(self, segment: platform.Segment, size: int) -> None:
        self._segment = segment
        try:
            self._states = memoryview(segment.map(0, size))
        except BaseException:
            segment.close()
            raise
        self._spill = _Spill(0, size, None)
        self._is_closed = False
        self._attach_ring(self._states, isinstance(self, Writer))

    def close(self) -> None:
        self._is_closed = True
        super().close()
        self._segment.close()
        # Dropped, not unmapped: another thread may be asleep in this memory.
        self._states, self._spill = memoryview(bytearray(_STATE_BYTES)), _Spill(0, 0, None)

    def _map_spill(self, offset: int, size: int, is_new: bool) -> mmap.mmap:
        try:
            with platform.explaining_shortages():
                if is_new:
                    self._segment.reserve(offset, size)
                memory = self._segment.map(offset, size)
        except ValueError:
            if self._is_closed:  # another thread closed the segment
                raise self._closed() from None
            raise
        self._spill = _Spill(offset, size, memory)
        return memory


class RingReader(_RingEnd, Reader):
    def __init__(self, writer: Peer, size: int) -> None:
        super().__init__(writer)
        size = platform.whole_pages(size)
        self._map(platform.Segment.create(size), size)
        self.address = RingAddress(self._segment.address, size, platform.Process.current())

    def _peer_error(self) -> Exception | None:
        states = self._states
        dead = states[_WRITER_KNOWN] and not _is_alive(
            platform.Process(*_PAIR.unpack_from(states, _WRITER_PROCESS))
        )
        return self._left() if states[_WRITER_CLOSED] else self._lost() if dead else None

    def _spill_at(self, offset: int, size: int) -> mmap.mmap:
        spill = self._spill
        if (memory := spill.memory) is None or spill.offset != offset:
            if memory is not None:
                platform.release_pages(memory)  # the writer has moved to a larger ring
            memory = self._map_spill(offset, size, is_new=False)
        return memory


class RingWriter(_RingEnd, Writer):
    def __init__(self, reader: Peer, address: RingAddress) -> None:
        super().__init__(reader)
        try:
            self._map(platform.Segment.attach(address.segment), address.size)
        except (FileNotFoundError, ProcessLookupError):
            raise self._lost() from None
        self._reader = address.reader
        own = platform.Process.current()
        _PAIR.pack_into(self._states, _WRITER_PROCESS, own.pid, own.start_tick)
        self._states[_WRITER_KNOWN] = 1

    def _peer_error(self) -> Exception | None:
        return None if _is_alive(self._reader) else self._lost()

    def _spill_for(self, size: int) -> _Spill:
        needed = size + _native.RING_HEADER_BYTES
        offset, size, memory = self._spill
        if memory is None or size < needed:
            # Some slack, so that slowly growing messages don't each need a new ring.
            offset, size = offset + size, platform.whole_pages(needed + needed // 8)
            memory = self._map_spill(offset, size, is_new=True)
        return _Spill(offset, size, memory)


def _is_alive(process: platform.Process) -> bool:
    try:
        return process.is_alive()
    except OSError:
        with platform.explaining_shortages():
            raise
