"""The `shm` backend: all ranks on one host, watched through the memory that they share."""

from typing import NoReturn

import msgspec

from rankwise.comm._collectives.backends.shm.group import ShmGroup, share_memory
from rankwise.comm._collectives.control.watch import Absence, News, Watch
from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.rendezvous import Rendezvous

# A notice is a state byte, written last, then a failure's length and the failure.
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
        """What a thread meets if another destroyed the communicator under it."""
        self.check_open()
        raise AttributeError(name)

    def _news(self) -> News:
        news: dict[int, Failure | Absence] = {}
        for rank, process in enumerate(self._processes):
            # In this order, so that what a rank wrote before it exited is seen.
            alive, notice = process.is_alive(), self.group.notice(rank)
            if notice[0] == _BROKEN:
                end = _FAILURE + int.from_bytes(notice[_LENGTH])
                news[rank] = msgspec.msgpack.decode(notice[_FAILURE:end], type=Failure)
            elif notice[0] == _LEFT:
                news[rank] = Absence.LEFT
            elif not alive:
                news[rank] = Absence.DIED
        return news

    def _tell(self, failure: Failure | None) -> None:
        notice = self.group.notice(self.rank)
        if failure is None:
            notice[0] = _LEFT
        else:
            text = msgspec.msgpack.encode(failure)
            notice[_LENGTH] = len(text).to_bytes(4)
            notice[_FAILURE : _FAILURE + len(text)] = text
            notice[0] = _BROKEN
            self.group.mark_broken()
        self.group.wake()
