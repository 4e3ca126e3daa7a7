"""A channel on one host: a ring in shared memory.

A message too large for the ring goes through a second, larger ring in the same segment, and a
marker takes its place. That spill ring is kept for the next large message.
"""

import mmap
import struct
from typing import Any, NamedTuple

import msgspec

from rankwise.comm import _native
from rankwise.comm.runtime import platform
from rankwise.comm.runtime.channels.base import ChannelEnd, Peer, Reader, Writer
from rankwise.comm.runtime.channels.codec import Frames

# The segment starts with the two ends' states; the ring follows.
_READER_CLOSED, _WRITER_CLOSED, _WRITER_KNOWN, _WRITER_PROCESS = 0, 1, 2, 8
_RING_OFFSET = 128
_PAIR = struct.Struct("QQ")
_MARKER = struct.Struct("4Q")


class RingAddress(msgspec.Struct, frozen=True, array_like=True, tag=True):
    segment: platform.SegmentAddress
    size: int
    reader: platform.Process


class _Spill(NamedTuple):
    offset: int
    size: int
    memory: mmap.mmap | None


class _RingEnd(ChannelEnd):
    _own_flag: int

    def _map(self, segment: platform.Segment, size: int) -> None:
        self._segment = segment
        try:
            self._states = memoryview(segment.map(0, size))
        except BaseException:
            segment.close()
            raise
        self._ring: memoryview | None = self._states[_RING_OFFSET:]
        self._written = self._ring[:8].cast("Q")  # the ring's first counter
        self._spill = _Spill(0, size, None)

    def close(self) -> None:
        ring = self._ring
        if ring is not None:
            self._states[self._own_flag] = 1
            self._ring = None
            _native.ring_wake(ring)
            self._segment.close()
            # Dropped, not unmapped: another thread may be asleep in this memory.
            self._states, self._spill = memoryview(bytearray(_RING_OFFSET)), _Spill(0, 0, None)
            self._written = self._states.cast("Q")

    def _map_spill(self, offset: int, size: int, is_new: bool) -> mmap.mmap:
        try:
            with platform.explaining_shortages():
                if is_new:
                    self._segment.reserve(offset, size)
                memory = self._segment.map(offset, size)
        except ValueError:
            if self._ring is None:  # another thread closed the segment
                raise self._closed() from None
            raise
        self._spill = _Spill(offset, size, memory)
        return memory


class RingReader(_RingEnd, Reader):
    _own_flag = _READER_CLOSED

    def __init__(self, writer: Peer, size: int) -> None:
        super().__init__(writer)
        size = platform.whole_pages(size)
        self._map(platform.Segment.create(size), size)
        self.address = RingAddress(self._segment.address, size, platform.Process.current())
        # A message or marker that was read from the ring, but not yet consumed by the caller.
        self._held: list[Any] = []

    def take(self, seconds: float) -> list[bytearray] | None:
        ring = self._ring
        if ring is not None and not (self._held or self._states[_WRITER_CLOSED]):
            frames = _native.ring_read(ring, seconds, None)
            if frames is None:
                seconds = 0.0
            elif frames[0]:  # no message starts with an empty frame, and a marker does
                return frames
            else:
                self._held.append(frames)
        if (frames := self.peek(seconds)) is not None:
            self._held.clear()
        return frames

    def peek(self, seconds: float) -> list[bytearray] | None:
        ring, held = self._ring, self._held
        if ring is None:
            raise self._closed()
        wait = 0.0 if self._states[_WRITER_CLOSED] else seconds
        frames = held[0] if held else _native.ring_read_onto(ring, wait, held)
        if frames is None:
            if (error := self._writer_error()) is None:
                return None
            if not _native.ring_has_message(ring, 0.0):  # it may have written before it ended
                raise error
            return self.peek(0.0)
        return frames if frames[0] else self._read_spilled(frames, seconds)

    def advance(self) -> None:
        self._held.clear()

    def _writer_error(self) -> Exception | None:
        states = self._states
        dead = states[_WRITER_KNOWN] and not _is_alive(
            platform.Process(*_PAIR.unpack_from(states, _WRITER_PROCESS))
        )
        return self._left() if states[_WRITER_CLOSED] else self._lost() if dead else None

    def _read_spilled(self, marker: list[Any], seconds: float) -> list[bytearray] | None:
        """Resumes where an earlier call stopped. The frames read so far are kept in `marker`."""
        offset, size, position, count = _MARKER.unpack(marker[1])
        if len(marker) == 2:
            marker.append([])
        spill = self._spill
        if (memory := spill.memory) is None or spill.offset != offset:
            if memory is not None:
                platform.release_pages(memory)  # the writer has moved to a larger ring
            memory = self._map_spill(offset, size, is_new=False)
        frames: list[bytearray] = marker[2]
        if not _native.ring_read_spilled(memory, frames, position, count, seconds):
            error = self._writer_error()
            if not _native.ring_read_spilled(memory, frames, position, count, 0.0):
                if error is not None:
                    raise error
                return None
        self._held[0] = frames
        return frames


class RingWriter(_RingEnd, Writer):
    _own_flag = _WRITER_CLOSED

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

    def put(self, frames: Frames, seconds: float) -> bool:
        ring = self._ring
        if ring is None:
            raise self._closed()
        if self._states[_READER_CLOSED]:
            raise self._left()
        outcome = _native.ring_write(ring, frames, seconds)
        if outcome is True or (outcome and self._put_spilled(ring, frames, outcome, seconds)):
            return True
        if not _is_alive(self._reader):
            raise self._lost()
        return False

    def position(self) -> int:
        return self._written[0]

    def _put_spilled(self, ring: memoryview, frames: Frames, size: int, seconds: float) -> bool:
        needed = size + _native.RING_HEADER_BYTES
        offset, size, memory = self._spill
        if memory is None or size < needed:
            # Some slack, so that slowly growing messages don't each need a new ring.
            offset, size = offset + size, platform.whole_pages(needed + needed // 8)
            memory = self._map_spill(offset, size, is_new=True)
        return _native.ring_spill(ring, memory, frames, offset, size, seconds)


def _is_alive(process: platform.Process) -> bool:
    try:
        return process.is_alive()
    except OSError:
        with platform.explaining_shortages():
            raise
