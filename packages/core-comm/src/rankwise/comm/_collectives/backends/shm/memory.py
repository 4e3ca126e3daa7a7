"""The memory that the ranks of one host share.

It holds the engine's slots and a status record for each rank. Then comes a ring for each ordered
pair of ranks, which is reserved and mapped only when the pair first uses it.
"""

import contextlib

from rankwise.comm import _native
from rankwise.comm._collectives.backends.native.engine import Lane, NativeEngine
from rankwise.comm._errors import PeerLostError
from rankwise.comm.runtime.platform import Segment, SegmentAddress, whole_pages
from rankwise.comm.runtime.rendezvous import Rendezvous

_STATUS_BYTES = 8192
_RING_BYTES_FOR_EACH_RANK = 512 * 1024
_SMALLEST_RING_BYTES = 16 * 1024


def _slots_bytes(ranks: int) -> int:
    return _native.GROUP_HEADER_BYTES + 2 * ranks * _native.SLOT_BYTES


def bytes_needed(ranks: int) -> int:
    """What a group takes when it forms."""
    return whole_pages(_slots_bytes(ranks) + ranks * _STATUS_BYTES)


class NodeMemory:
    def __init__(self, rendezvous: Rendezvous, ranks: list[int]) -> None:
        """Every rank of the world calls this, with the `ranks` of its own node."""
        self.ranks, self._rank = ranks, rendezvous.rank
        size = bytes_needed(len(ranks))
        segment = Segment.create(size) if self._rank == ranks[0] else None
        try:
            created = [segment.address] if segment else []
            (address,) = rendezvous.gather("memory", created, list[SegmentAddress])[ranks[0]]
            # If the segment's creator has given up or died, the next gather says why.
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                segment = segment or Segment.attach(address)
            rendezvous.gather("attached", True, bool)
            if segment is None:
                raise PeerLostError(f"rank {ranks[0]} left while the group formed", ranks[0])
            self.view, self._segment = memoryview(segment.map(0, size)), segment
        except BaseException:
            if segment:
                segment.close()
            raise

    def status_record(self, rank: int) -> memoryview:
        start = _slots_bytes(len(self.ranks)) + self.ranks.index(rank) * _STATUS_BYTES
        return self.view[start : start + _STATUS_BYTES]

    def mark_broken(self) -> None:
        """Makes every rank pause before its next collective."""
        self.view[0] = 1

    def attach_ring(self, engine: NativeEngine, lane: Lane, peer: int) -> None:
        if engine.is_attached(lane, peer):
            return
        count = len(self.ranks)
        pair = (self._rank, peer) if lane is Lane.OUTGOING else (peer, self._rank)
        sender, receiver = map(self.ranks.index, pair)
        size = whole_pages(max(_SMALLEST_RING_BYTES, _RING_BYTES_FOR_EACH_RANK // (count - 1)))
        index = sender * (count - 1) + receiver - (receiver > sender)
        offset = bytes_needed(count) + index * size
        try:
            self._segment.reserve(offset, size)
            engine.attach(lane, peer, memoryview(self._segment.map(offset, size)))
        except ValueError:
            if self.view:  # or else another thread has closed it, as the next check will say
                raise

    def close(self) -> None:
        self.view = memoryview(b"")  # dropped, not unmapped: another thread may be in this memory
        self._segment.close()
