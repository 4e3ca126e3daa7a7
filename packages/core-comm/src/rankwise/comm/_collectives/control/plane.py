"""Control channels between every two ranks, for call signatures, heartbeats and failures."""

import collections
import contextlib
import threading
from collections.abc import Callable

import msgspec

from rankwise.comm._collectives.calls import RECV, SEND, Call
from rankwise.comm._collectives.control.watch import PeerExit, PeerStatuses, Watch
from rankwise.comm._errors import ClosedError, PeerLostError
from rankwise.comm.runtime.channels import Address, Peer, Reader, Writer, open_reader, open_writer
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Failure
from rankwise.comm.runtime.platform import now
from rankwise.comm.runtime.rendezvous import Rendezvous
from rankwise.comm.runtime.threads import Notifier

_RING_BYTES = 32 * 1024


class Announcement(msgspec.Struct, tag=True):
    call: Call
    numbers: list[int]


class Heartbeat(msgspec.Struct, tag=True):
    """The sender is alive, and has finished this many collectives."""

    finished: int


ControlMessage = Announcement | Heartbeat | Failure
_encode = msgspec.msgpack.Encoder().encode
_decode: Callable[[bytearray], ControlMessage] = msgspec.msgpack.Decoder(ControlMessage).decode


class PeerConnection:
    """Both channels with one peer. Whichever thread is waiting reads for all threads."""

    def __init__(self, reader: Reader, writer: Writer) -> None:
        self._reader, self._writer = reader, writer
        self._changed = Notifier()
        # Never acquired with blocking, so an interrupt that leaves it held blocks no thread.
        self._reading = threading.Lock()
        self._writing = threading.RLock()  # a signal handler may call `abort`
        self.collectives: collections.deque[Announcement] = collections.deque()
        self.sends: collections.deque[Announcement] = collections.deque()
        self.receives: collections.deque[Announcement] = collections.deque()
        self.finished = 0
        self.heard_at = now()
        self.status: Failure | PeerExit | None = None

    def post(self, message: ControlMessage, seconds: float) -> bool:
        """False if the channel is full. A peer that has gone is reported by `status`, not here."""
        with self._writing:
            try:
                return self._writer.put([_encode(message)], seconds)
            except (ClosedError, PeerLostError):
                return True

    def listen(self, seconds: float, satisfied: Callable[[], object] = bool) -> bool:
        """Waits for one message, unless `satisfied()`. Returns whether this call read one."""
        if self.status is not None:
            self._changed.wait(seconds, satisfied)
            return False
        if not self._reading.acquire(blocking=False):
            self._changed.wait(seconds, lambda: satisfied() or not self._reading.locked())
            return False
        try:
            return not satisfied() and self.status is None and self._read(seconds)
        finally:
            self._reading.release()
            self._changed.notify_all()

    def _read(self, seconds: float) -> bool:
        try:
            frames = self._reader.take(seconds)
        except (ClosedError, PeerLostError) as error:
            self.status = PeerExit.LEFT if isinstance(error, ClosedError) else PeerExit.DIED
            return False
        if frames is None:
            return False
        message, self.heard_at = _decode(frames[0]), now()
        if isinstance(message, Failure):
            self.status = message
        elif isinstance(message, Heartbeat):
            self.finished = message.finished
        else:
            queues = {SEND: self.sends, RECV: self.receives}
            queues.get(message.call.kind, self.collectives).append(message)
        return True

    def stop_writing(self) -> None:
        with self._writing:
            self._writer.close()

    def close(self) -> None:
        self.stop_writing()
        self._reader.close()


class ControlPlane(Watch):
    def __init__(self, rendezvous: Rendezvous) -> None:
        super().__init__(rendezvous.rank, rendezvous.timeout)
        places = [member.place for member in rendezvous.members]
        peers = {
            rank: Peer(rank, f"rank {rank}") for rank in range(len(places)) if rank != self.rank
        }
        self.connections: dict[int, PeerConnection] = {}
        with contextlib.ExitStack() as undo:
            readers = {}
            for rank, peer in peers.items():
                readers[rank] = open_reader(peer, places[self.rank], places[rank], _RING_BYTES)
                undo.callback(readers[rank].close)
            own = {rank: reader.address for rank, reader in readers.items()}
            addresses = rendezvous.gather("control", own, dict[int, Address])
            for rank, peer in peers.items():
                writer = open_writer(peer, addresses[rank][self.rank])
                undo.callback(writer.close)
                self.connections[rank] = PeerConnection(readers[rank], writer)
            rendezvous.on_give_up = self.break_with
            # A channel can't tell that its writer gave up before it connected.
            rendezvous.gather("connected", True, bool)
            undo.pop_all()

    def announce(self, call: Call, numbers: list[int], peer: int) -> None:
        message, since = Announcement(call, numbers), now()
        while not self.connections[peer].post(message, PAUSE_SECONDS):
            self.check(call, since, [peer], lambda: [peer])

    def catch_up(self) -> None:
        for connection in self.connections.values():
            while connection.listen(0.0):
                pass

    def peer_statuses(self) -> PeerStatuses:
        self.catch_up()
        return {
            rank: connection.status
            for rank, connection in self.connections.items()
            if connection.status is not None
        }

    def _notify_peers(self, failure: Failure | None) -> None:
        for connection in self.connections.values():
            if failure is not None:
                connection.post(failure, 0.0)
            connection.stop_writing()

    def close(self) -> None:
        for connection in self.connections.values():
            connection.close()
