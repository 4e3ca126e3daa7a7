"""The `shm` transport. Ranks report their failures through shared memory too."""

from typing import NoReturn

import msgspec

from rankwise.comm._collectives.backends.shm.group import ShmGroup, share_memory
from rankwise.comm._collectives.control.watch import PeerExit, PeerStatuses, Watch
from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.rendezvous import Rendezvous

# A status record is a state byte, written last, then a failure's length and the failure.
_OPEN, _LEFT, _BROKEN = range(3)
_LENGTH, _FAILURE = slice(1, 5), 5


class ShmTransport(Watch):
    def __init__(self, rendezvous: Rendezvous) -> None:
        super().__init__(rendezvous.rank, rendezvous.timeout)
        self._processes = [member.process for member in rendezvous.members]
        memory = share_memory(rendezvous, list(range(rendezvous.world_size)))
        self.group = group = ShmGroup(memory, self.rank, rendezvous.world_size, self.check)
        self.collective, self.send, self.recv = group.collective, group.send, group.recv
        rendezvous.on_give_up = self.break_with

    @property
    def watch(self) -> Watch:
        return self

    def gather(self, kind: int, numbers: list[int]) -> list[list[int]]:
        return self.group.gather(kind, numbers)

    def has_message(self, peer: int, seconds: float) -> bool:
        """Whether `peer` has begun a send, after a wait of at most `seconds`."""
        return self.group.has_message(peer, seconds)

    def close(self) -> None:
        # Dropped, not unmapped: another thread may be asleep in this memory.
        del self.collective, self.send, self.recv, self.group

    def __getattr__(self, name: str) -> NoReturn:
        """Raises ClosedError in a thread that uses the transport after another has closed it."""
        self.check_open()
        raise AttributeError(name)

    def peer_statuses(self) -> PeerStatuses:
        statuses: dict[int, Failure | PeerExit] = {}
        for rank, process in enumerate(self._processes):
            # In this order, so that what a rank wrote before it exited is seen.
            alive, record = process.is_alive(), self.group.status_record(rank)
            if record[0] == _BROKEN:
                end = _FAILURE + int.from_bytes(record[_LENGTH])
                statuses[rank] = msgspec.msgpack.decode(record[_FAILURE:end], type=Failure)
            elif record[0] == _LEFT:
                statuses[rank] = PeerExit.LEFT
            elif not alive:
                statuses[rank] = PeerExit.DIED
        return statuses

    def _notify_peers(self, failure: Failure | None) -> None:
        record = self.group.status_record(self.rank)
        if failure is None:
            record[0] = _LEFT
        else:
            text = msgspec.msgpack.encode(failure)
            record[_LENGTH] = len(text).to_bytes(4)
            record[_FAILURE : _FAILURE + len(text)] = text
            record[0] = _BROKEN
            self.group.mark_broken()
        self.group.wake()
