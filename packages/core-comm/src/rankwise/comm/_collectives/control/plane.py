"""Control channels between every two ranks: they carry calls, signs of life and failures."""

import collections
import contextlib
import threading
from collections.abc import Callable

import msgspec

from rankwise.comm._collectives.calls import RECV, SEND, Call
from rankwise.comm._collectives.control.watch import Absence, News, Watch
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


class Presence(msgspec.Struct, tag=True):
    """The sender is alive, and has finished this many collectives."""

    finished: int


Note = Announcement | Presence | Failure
_encode = msgspec.msgpack.Encoder().encode
_decode: Callable[[bytearray], Note] = msgspec.msgpack.Decoder(Note).decode


class Link:
    """Both channels with one peer. Whichever thread waits reads for all."""

    def __init__(self, reader: Reader, writer: Writer) -> None:
        self._reader, self._writer = reader, writer
        self._changed = Notifier()
        # Nobody waits for this one, so an interrupt that leaves it held blocks no thread.
        self._reading = threading.Lock()
        self._writing = threading.RLock()  # a signal handler may call `abort`
        self.collectives: collections.deque[Announcement] = collections.deque()
        self.sends: collections.deque[Announcement] = collections.deque()
        self.receives: collections.deque[Announcement] = collections.deque()
        self.finished = 0
        self.heard_at = now()
        self.fate: Failure | Absence | None = None

    def post(self, note: Note, seconds: float) -> bool:
        """False if there is no room. A peer that has gone shows in `fate`, not here."""
        with self._writing:
            try:
                return self._writer.put([_encode(note)], seconds)
            except (ClosedError, PeerLostError):
                return True

    def listen(self, seconds: float, satisfied: Callable[[], object] = bool) -> bool:
        """Waits for one note, unless `satisfied()` already. Returns whether one was filed."""
        if self.fate is not None:
            self._changed.wait(seconds, satisfied)
            return False
        if not self._reading.acquire(blocking=False):
            self._changed.wait(seconds, lambda: satisfied() or not self._reading.locked())
            return False
        try:
            return not satisfied() and self.fate is None and self._read(seconds)
        finally:
            self._reading.release()
            self._changed.notify_all()

    def _read(self, seconds: float) -> bool:
        try:
            frames = self._reader.take(seconds)
        except (ClosedError, PeerLostError) as error:
            self.fate = Absence.LEFT if isinstance(error, ClosedError) else Absence.DIED
            return False
        if frames is None:
            return False
        note, self.heard_at = _decode(frames[0]), now()
        if isinstance(note, Failure):
            self.fate = note
        elif isinstance(note, Presence):
            self.finished = note.finished
        else:
            files = {SEND: self.sends, RECV: self.receives}
            files.get(note.call.kind, self.collectives).append(note)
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
        self.links: dict[int, Link] = {}
        with contextlib.ExitStack() as undo:
            readers = {
                rank: undo.enter_context(
                    contextlib.closing(
                        open_reader(peer, places[self.rank], places[rank], _RING_BYTES)
                    )
                )
                for rank, peer in peers.items()
            }
            addresses = rendezvous.gather(
                "mesh",
                {rank: reader.address for rank, reader in readers.items()},
                dict[int, Address],
            )
            for rank, peer in peers.items():
                writer = open_writer(peer, addresses[rank][self.rank])
                undo.callback(writer.close)
                self.links[rank] = Link(readers[rank], writer)
            rendezvous.on_give_up = self.break_with
            # A channel can't tell that its writer gave up before it connected.
            rendezvous.gather("linked", True, bool)
            undo.pop_all()

    def announce(self, call: Call, numbers: list[int], peer: int) -> None:
        note, since = Announcement(call, numbers), now()
        while not self.links[peer].post(note, PAUSE_SECONDS):
            self.check(call, since, [peer], lambda: [peer])

    def catch_up(self) -> None:
        for link in self.links.values():
            while link.listen(0.0):
                pass

    def _news(self) -> News:
        self.catch_up()
        return {rank: link.fate for rank, link in self.links.items() if link.fate is not None}

    def _tell(self, failure: Failure | None) -> None:
        for link in self.links.values():
            if failure is not None:
                link.post(failure, 0.0)
            link.stop_writing()

    def close(self) -> None:
        for link in self.links.values():
            link.close()
