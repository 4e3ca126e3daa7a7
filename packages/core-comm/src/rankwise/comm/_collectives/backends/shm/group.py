"""Moving data among the ranks of one host, through memory that they all map.

The memory holds the native group's slots, then a ring for each ordered pair of ranks, then a status
record for each rank. Its size depends only on the number of ranks.
"""

import contextlib
import functools
import struct
from array import array
from collections.abc import Callable, Collection, Sequence

import msgspec
import torch
from torch import Tensor

from rankwise.comm import _native
from rankwise.comm._collectives.calls import Call, PeerSlice, check_received, mismatch
from rankwise.comm._errors import PeerLostError, RankwiseError
from rankwise.comm.runtime.failures import PAUSE_SECONDS
from rankwise.comm.runtime.platform import Segment, SegmentAddress, now
from rankwise.comm.runtime.rendezvous import Rendezvous
from rankwise.comm.runtime.tensors import DTYPES, memory_of

# A slot, its source and its destination fit the second-level cache together.
SLOT_BYTES = 128 * 1024
STATUS_BYTES = 8192
_RING_BYTES_FOR_EACH_RANK = 512 * 1024
_SMALLEST_RING_BYTES = 16 * 1024
_ELEMENT_BYTES = [dtype.itemsize for dtype in DTYPES]
_INT64 = DTYPES.index(torch.int64)

_encode_call = msgspec.msgpack.Encoder().encode
_decode_call = msgspec.msgpack.Decoder(Call).decode

# Has the signature of `Watch.check`, and raises to end a wait.
WaitCheck = Callable[[Call, float, Collection[int], Callable[[], list[int]]], None]


class _Sizes:
    def __init__(self, ranks: int) -> None:
        pairs = ranks * (ranks - 1)
        share = _RING_BYTES_FOR_EACH_RANK // max(1, ranks - 1) // 4096 * 4096
        self.ring = max(_SMALLEST_RING_BYTES, share)
        self.rings_start = _native.GROUP_HEADER_BYTES + 2 * ranks * (
            _native.SLOT_HEADER_BYTES + SLOT_BYTES
        )
        self.statuses_start = self.rings_start + pairs * self.ring
        self.total = self.statuses_start + ranks * STATUS_BYTES


def bytes_needed(ranks: int) -> int:
    return _Sizes(ranks).total


def share_memory(rendezvous: Rendezvous, ranks: list[int]) -> memoryview:
    """Every rank of the world calls this, with the `ranks` of its own node."""
    segment = Segment.create(bytes_needed(len(ranks))) if rendezvous.rank == ranks[0] else None
    try:
        created = [segment.address] if segment else []
        (address,) = rendezvous.gather("memory", created, list[SegmentAddress])[ranks[0]]
        # If the segment's creator has given up or died, the next gather says why.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            segment = segment or Segment.attach(address)
        rendezvous.gather("attached", True, bool)
        if segment is None:
            raise PeerLostError(f"rank {ranks[0]} left while the group formed", ranks[0])
        return memoryview(segment.map())
    finally:
        if segment:
            segment.close()


class ShmGroup:
    def __init__(self, memory: memoryview, rank: int, size: int, check: WaitCheck) -> None:
        self._memory, self._rank, self._size, self._check = memory, rank, size, check
        self._sizes = _Sizes(size)
        self.native = _native.group_open(memory, rank, size, SLOT_BYTES, PAUSE_SECONDS)
        self._waiting = (0, 0.0)  # a round, and when this rank first paused in it

    def collective(
        self, call: Call, send: Tensor, recv: Tensor, slices: Sequence[PeerSlice] | None
    ) -> None:
        if not _native.collective(
            self.native,
            self.on_wait,
            call.kind,
            call.count,
            call.dtype,
            call.op,
            call.root,
            _ELEMENT_BYTES[call.dtype],
            send.data_ptr(),
            recv.data_ptr(),
            _pack(slices) if slices else None,
        ):
            raise self.mismatch()

    def gather(self, kind: int, numbers: list[int]) -> list[list[int]]:
        """Uses arrays, which take a tenth as long as tensors to create."""
        mine, count = array("q", numbers), len(numbers)
        everyones = mine * self._size
        send, recv = mine.buffer_info()[0], everyones.buffer_info()[0]
        call = (kind, count, _INT64, 0, 0, mine.itemsize)
        if not _native.collective(self.native, self.on_wait, *call, send, recv, None):
            raise self.mismatch()
        flat = everyones.tolist()
        return [flat[start : start + count] for start in range(0, len(flat), count)]

    def mismatch(self) -> RankwiseError:
        return mismatch(self._calls())

    def on_wait(self, round_: int) -> None:
        if self._waiting[0] != round_:
            self._waiting = (round_, now())
        self._check(self._calls()[self._rank], self._waiting[1], range(self._size), self._missing)

    def _calls(self) -> dict[int, Call]:
        """The calls of the ranks that have reached the current round."""
        calls = _native.group_calls(self.native)
        return {rank: Call(*fields) for rank, fields in enumerate(calls) if fields}

    def _missing(self) -> list[int]:
        return sorted(range(self._size) - self._calls().keys())

    def send(self, call: Call, tensor: Tensor, peer: int) -> None:
        ring, head = self._ring(self._rank, peer), _encode_call(call)
        has_room = functools.partial(_native.ring_has_room, ring, len(ring) // 3)
        for piece in self._pieces(tensor):
            while not _native.ring_write(ring, [head, piece], 0.0):
                self._wait(call, peer, has_room)

    def recv(self, call: Call, tensor: Tensor, peer: int) -> None:
        ring = self._ring(peer, self._rank)
        has_message = functools.partial(_native.ring_has_message, ring)
        for piece in self._pieces(tensor):
            while (frames := _native.ring_read(ring, 0.0, piece)) is None:
                self._wait(call, peer, has_message)
            check_received(peer, _decode_call(frames[0]), self._rank, call)

    def _wait(self, call: Call, peer: int, is_ready: Callable[[float], bool]) -> None:
        since = now()
        while not is_ready(PAUSE_SECONDS):
            self._check(call, since, [peer], lambda: [] if is_ready(0.0) else [peer])

    def has_message(self, peer: int, seconds: float) -> bool:
        return _native.ring_has_message(self._ring(peer, self._rank), seconds)

    def _pieces(self, tensor: Tensor) -> list[memoryview]:
        """Several pieces fit a ring, so both ranks copy at once. An empty tensor is one piece."""
        memory, step = memory_of(tensor), self._sizes.ring // 4
        return [memory[start : start + step] for start in range(0, len(memory) or 1, step)]

    def _ring(self, sender: int, receiver: int) -> memoryview:
        index = sender * (self._size - 1) + receiver - (receiver > sender)
        start = self._sizes.rings_start + index * self._sizes.ring
        return self._memory[start : start + self._sizes.ring]

    def status_record(self, rank: int) -> memoryview:
        start = self._sizes.statuses_start + rank * STATUS_BYTES
        return self._memory[start : start + STATUS_BYTES]

    def mark_broken(self) -> None:
        """Makes every rank run its `check` before its next collective."""
        self._memory[0] = 1

    def wake(self) -> None:
        _native.group_wake(self.native)


def _pack(slices: Sequence[PeerSlice]) -> bytes:
    return b"".join(struct.pack("4Q", *msgspec.structs.astuple(part)) for part in slices)
