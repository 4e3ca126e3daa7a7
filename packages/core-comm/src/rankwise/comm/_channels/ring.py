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
_MARKER = struct.Struct("4Q")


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
        # A spilled message that is partly read: its frames, its position and its frame count.
        self._arriving: tuple[list[bytearray], int, int] | None = None

    def take(self, seconds: float) -> list[bytearray] | None:
        ring = self._ring
        if ring is None:
            raise self._closed()
        if self._arriving is None:
            frames = _native.ring_read(ring, 0.0 if self._states[_WRITER_CLOSED] else seconds, None)
            if frames is None:
                ending = self._writer_ending()
                if ending is None:
                    return None
                # It may have written once more before it went.
                if (frames := _native.ring_read(ring, 0.0, None)) is None:
                    raise ending
            if frames[0]:  # no message starts with an empty frame, and a marker does
                return frames
            self._expect(*_MARKER.unpack(frames[1]))
        return self._take_spilled(seconds)

    def _writer_ending(self) -> Exception | None:
        states = self._states
        dead = (
            states[_WRITER_KNOWN]
            and not Process(*_PAIR.unpack_from(states, _WRITER_PROCESS)).is_alive()
        )
        return self._left() if states[_WRITER_CLOSED] else self._lost() if dead else None

    def _expect(self, offset: int, size: int, position: int, count: int) -> None:
        if self._spill is None or (offset, size) != self._spill_extent:
            if self._spill is not None:
                self._spill.madvise(mmap.MADV_REMOVE)  # outgrown: give its pages back
            self._spill, self._spill_extent = self._segment.map(offset, size), (offset, size)
        self._arriving = ([], position, count)

    def _take_spilled(self, seconds: float) -> list[bytearray] | None:
        spill, arriving = self._spill, self._arriving
        if spill is None or arriving is None:
            raise self._closed()
        if not _native.ring_read_spilled(spill, *arriving, seconds):
            ending = self._writer_ending()
            if not _native.ring_read_spilled(spill, *arriving, 0.0):
                if ending is not None:
                    raise ending
                return None
        self._arriving = None
        return arriving[0]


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
        needed = size + _native.RING_HEADER_BYTES
        if self._spill is None or len(self._spill) < needed:
            # Some slack, so that slowly growing messages don't each need a new ring.
            extent = (sum(self._spill_extent), whole_pages(needed + needed // 8))
            self._segment.reserve(*extent)
            self._spill, self._spill_extent = self._segment.map(*extent), extent
        return _native.ring_spill(ring, self._spill, frames, *self._spill_extent, seconds)
