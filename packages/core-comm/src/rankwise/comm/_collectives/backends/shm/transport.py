"""The `shm` transport. Ranks report their failures through shared memory too."""

import msgspec

from rankwise.comm._collectives.backends.native.engine import Lane, LinkState, Pause, open_engine
from rankwise.comm._collectives.backends.native.transport import NativeTransport
from rankwise.comm._collectives.backends.shm.memory import NodeMemory
from rankwise.comm._collectives.calls import Call
from rankwise.comm._collectives.control.watch import PeerExit, PeerStatuses
from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.rendezvous import Rendezvous

# A status record is a state byte, written last, then a failure's length and the failure.
_OPEN, _LEFT, _BROKEN = range(3)
_LENGTH, _FAILURE = slice(1, 5), 5


class ShmTransport(NativeTransport):
    def __init__(self, rendezvous: Rendezvous) -> None:
        super().__init__(rendezvous.rank, rendezvous.world_size, rendezvous.timeout)
        self._processes = [member.process for member in rendezvous.members]
        self._memory = memory = NodeMemory(rendezvous, list(range(self.size)))
        self._records = [memory.status_record(rank) for rank in memory.ranks]
        self.engine = open_engine(self, self.rank, [memory.ranks], memory.view, tcp=False)
        rendezvous.on_give_up = self.break_with

    def has_message(self, peer: int, seconds: float) -> bool:
        self.check_open()
        self._memory.attach_ring(self.engine, Lane.INCOMING, peer)
        return self.engine.incoming(peer, seconds) == LinkState.READABLE

    def _pause(self, call: Call, reason: Pause, lane: Lane, peer: int, since: float) -> float:
        if lane is Lane.COLLECTIVES:
            return self.check(call, since, range(self.size), self.engine.absent)
        if reason is Pause.UNCONNECTED:
            self.check_open()
            self._memory.attach_ring(self.engine, lane, peer)
            return since

        def missing() -> list[int]:
            return [] if lane is Lane.INCOMING and self.has_message(peer, 0.0) else [peer]

        return self.check(call, since, [peer], missing)

    def close(self) -> None:
        self.engine.close()
        self._records = []
        self._memory.close()

    def peer_statuses(self) -> PeerStatuses:
        statuses: dict[int, Failure | PeerExit] = {}
        for rank, record in enumerate(self._records):
            # First, so that what a rank wrote before it exited is seen.
            alive = self._processes[rank].is_alive()
            if record[0] == _BROKEN:
                end = _FAILURE + int.from_bytes(record[_LENGTH])
                statuses[rank] = msgspec.msgpack.decode(record[_FAILURE:end], type=Failure)
            elif record[0] == _LEFT:
                statuses[rank] = PeerExit.LEFT
            elif not alive:
                statuses[rank] = PeerExit.DIED
        return statuses

    def _notify_peers(self, failure: Failure | None) -> None:
        record = self._records[self.rank]
        if failure is None:
            record[0] = _LEFT
        else:
            text = msgspec.msgpack.encode(failure)
            record[_LENGTH] = len(text).to_bytes(4)
            record[_FAILURE : _FAILURE + len(text)] = text
            record[0] = _BROKEN
            self._memory.mark_broken()
        self.engine.raise_alarm()
