"""A channel on one host: a ring in shared memory.

A message too large for the ring goes through a second, larger ring in the same segment, and a
marker takes its place. That spill ring is kept for the next large message.
"""

import mmap
import struct

import msgspec

from rankwise.comm import _native
from rankwise.comm._channels.codec import Frames
from rankwise.comm._channels.ends import End, Peer, Reader, Writer
from rankwise.comm._process import Process
from rankwise.comm._segment import Segment, SegmentAddress, whole_pages

# The segment starts with the two ends' states; the ring follows.
_READER_CLOSED, _WRITER_CLOSED, _WRITER_KNOWN, _WRITER_PROCESS = 0, 1, 2, 8
_RING_OFFSET = 128
_PAIR = struct.Struct("QQ")
_MARKER_BYTES = 3 * 8 + _PAIR.size  # a frame count, two sizes and an extent


class RingAddress(msgspec.Struct, frozen=True, array_like=True, tag=True):
    segment: SegmentAddress
    size: int
    reader: Process


class _RingEnd(End):
    _own_flag: int

    def _map(self, segment: Segment, size: int) -> None:
        self._segment = segment
        self._states = memoryview(segment.map(0, size))
        self._ring: memoryview | None = self._states[_RING_OFFSET:]
        self._spill: mmap.mmap | None = None
        self._spill_extent = (0, size)

    def close(self) -> None:
        ring, self._ring = self._ring, None
        if ring is not None:
            self._states[self._own_flag] = 1
            _native.ring_wake(ring)
            self._segment.close()
            # Dropped, not unmapped: another thread may be asleep in this memory.
            self._states, self._spill = memoryview(bytes(_RING_OFFSET)), None


class RingReader(_RingEnd, Reader):
    _own_flag = _READER_CLOSED

    def __init__(self, writer: Peer, size: int) -> None:
        super().__init__(writer)
        size = whole_pages(size)
        self._map(Segment.create(size), size)
        self.address = RingAddress(self._segment.address, size, Process.current())

    def take(self, seconds: float) -> list[bytearray] | None:
        ring = self._ring
        if ring is None:
            raise self._closed()
        frames = _native.ring_read(ring, 0.0 if self._states[_WRITER_CLOSED] else seconds, None)
        if frames is None:
            ending = self._writer_ending()
            if ending is None:
                return None
            # It may have written once more before it went.
            if (frames := _native.ring_read(ring, 0.0, None)) is None:
                raise ending
        return frames if frames[0] else self._take_spilled(_PAIR.unpack(frames[1]))

    def _writer_ending(self) -> Exception | None:
        states = self._states
        dead = (
            states[_WRITER_KNOWN]
            and not Process(*_PAIR.unpack_from(states, _WRITER_PROCESS)).is_alive()
        )
        return self._left() if states[_WRITER_CLOSED] else self._lost() if dead else None

    def _take_spilled(self, extent: tuple[int, int]) -> list[bytearray] | None:
        if self._spill is None or extent != self._spill_extent:
            if self._spill is not None:
                self._spill.madvise(mmap.MADV_REMOVE)  # outgrown: give its pages back
            self._spill, self._spill_extent = self._segment.map(*extent), extent
        return _native.ring_read(self._spill, 0.0, None)


class RingWriter(_RingEnd, Writer):
    _own_flag = _WRITER_CLOSED

    def __init__(self, reader: Peer, address: RingAddress) -> None:
        super().__init__(reader)
        try:
            self._map(Segment.attach(address.segment), address.size)
        except (FileNotFoundError, ProcessLookupError):
            raise self._lost() from None
        self._reader = address.reader
        own = Process.current()
        _PAIR.pack_into(self._states, _WRITER_PROCESS, own.pid, own.start_tick)
        self._states[_WRITER_KNOWN] = 1

    def put(self, frames: Frames, seconds: float) -> bool:
        ring = self._ring
        if ring is None:
            raise self._closed()
        if self._states[_READER_CLOSED]:
            raise self._left()
        outcome = _native.ring_write(ring, frames, seconds)
        if outcome is True or (outcome and self._put_spilled(ring, frames, outcome, seconds)):
            return True
        if not self._reader.is_alive():
            raise self._lost()
        return False

    def _put_spilled(self, ring: memoryview, frames: Frames, size: int, seconds: float) -> bool:
        # Room for the marker comes first, so that a message is never left half written.
        if not _native.ring_has_room(ring, _MARKER_BYTES, seconds):
            return False
        needed = size + _native.RING_HEADER_BYTES
        if self._spill is None or len(self._spill) < needed:
            # Some slack, so that slowly growing messages don't each need a new ring.
            extent = (sum(self._spill_extent), whole_pages(needed + needed // 8))
            self._segment.reserve(*extent)
            self._spill, self._spill_extent = self._segment.map(*extent), extent
        if not _native.ring_write(self._spill, frames, seconds):
            return False
        # No message starts with an empty frame.
        return bool(_native.ring_write(ring, [b"", _PAIR.pack(*self._spill_extent)], 0.0))
