"""The control links. Each rank passes news on to its neighbours, and so the whole group hears it.

A heartbeat goes down a link once a second, only so that the kernel has something to deliver: it
retransmits, and gives the link up if nothing is acknowledged. A frozen rank's kernel still answers.
"""

import contextlib
import socket
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from selectors import EVENT_READ

import msgspec

from rankwise.comm._collectives.backends.tcp.connector import ACKNOWLEDGE_SECONDS
from rankwise.comm._collectives.backends.tcp.loop import Task
from rankwise.comm._collectives.backends.tcp.notices import Left, Lost, Notice, Position, neighbours
from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.platform import now, silent_seconds, unsent_bytes

HEARTBEAT_SECONDS = 1.0
_RETRY_SECONDS = 0.02
_HEARD_SECONDS = ACKNOWLEDGE_SECONDS - 0.5  # a link that has been silent for longer may be cut

_LENGTH = struct.Struct("<I")  # precedes each notice; a heartbeat is a length of zero
_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(Notice).decode


@dataclass
class ControlLink:
    connection: socket.socket
    peer: int
    queued: bytearray  # notices, which wait until the link is known to work both ways
    unsent: bytearray = field(default_factory=bytearray)

    def flush(self, beats: bool) -> None:
        # A rank that can send but not receive must not tell the others whom it blames.
        if self.queued and silent_seconds(self.connection) < _HEARD_SECONDS:
            self.unsent += self.queued
            self.queued.clear()
        elif not self.unsent and (beats or (self.queued and not unsent_bytes(self.connection))):
            self.unsent += _LENGTH.pack(0)
        if self.unsent:
            with contextlib.suppress(OSError):  # it is full; or broken, which `follow` will see
                del self.unsent[: self.connection.send(self.unsent, socket.MSG_NOSIGNAL)]

    def undelivered_bytes(self) -> int:
        return len(self.queued) + len(self.unsent) + unsent_bytes(self.connection)


class Gossip:
    """Runs on the loop's thread. Other threads read the news, and add to `awaited`."""

    def __init__(self, rank: int, size: int, on_news: Callable[[Notice], None]) -> None:
        self._rank, self._neighbours, self._on_news = rank, neighbours(rank, size), on_news
        self.endings: dict[int, Left | Lost | Failure] = {}
        self.positions: dict[int, tuple[Position, float]] = {}  # with when each was heard
        self.links: dict[socket.socket, ControlLink] = {}
        self.awaited: set[int] = set()  # these get the next heartbeat, as neighbours always do
        self._heartbeat_at = 0.0
        self._has_backlog = False

    def follow(self, peer: int, connection: socket.socket) -> Task:
        missed = [Notice(rank, news) for rank, news in self.endings.items()]
        link = ControlLink(connection, peer, bytearray().join(map(_framed, missed)))
        self.links[connection], self._has_backlog, received = link, True, bytearray()
        with connection:
            while True:
                yield connection, EVENT_READ
                try:
                    data = connection.recv(1 << 16)
                except BlockingIOError:
                    continue
                except OSError:
                    data = b""
                if not data:
                    break
                received += data
                for body in _take_frames(received):
                    self.spread(_decode(body), link)
                acknowledge(connection)  # a rank that leaves waits for this
            del self.links[connection]
            self.spread(Notice(peer, Lost()))

    def spread(self, notice: Notice, source: ControlLink | None = None) -> None:
        """This rank's own news goes down every link, so that none closes without a word."""
        if not self._learn(notice):
            return
        frame, is_own = _framed(notice), source is None and notice.rank == self._rank
        for link in self.links.values():
            if link is not source and (is_own or link.peer in self._neighbours):
                link.queued += frame
        self._has_backlog = True

    def _learn(self, notice: Notice) -> bool:
        """Returns whether the notice was new. A rank's own last word replaces `Lost`."""
        rank, news = notice.rank, notice.news
        if isinstance(news, Position):
            if rank in self.positions and self.positions[rank][0].serial >= news.serial:
                return False
            self.positions[rank] = (news, now())
        elif rank in self.endings and (
            isinstance(news, Lost) or not isinstance(self.endings[rank], Lost)
        ):
            return False
        else:
            self.endings[rank] = news
        self._on_news(notice)
        return True

    def flush(self) -> float:
        """Sends what it can, and heartbeats if they are due. Returns how soon to call it again."""
        moment, beaten = now(), set[int]()
        if moment >= self._heartbeat_at:
            self._heartbeat_at = moment + HEARTBEAT_SECONDS
            beaten, self.awaited = self._neighbours | self.awaited.copy(), set()
        if beaten or self._has_backlog:
            for link in self.links.values():
                link.flush(link.peer in beaten)
            self._has_backlog = any(link.queued or link.unsent for link in self.links.values())
        return _RETRY_SECONDS if self._has_backlog else self._heartbeat_at - moment


def acknowledge(link: socket.socket) -> None:
    """Has the kernel send the acknowledgement that it would hold back for 40 ms."""
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)


def _framed(notice: Notice) -> bytes:
    body = _encode(notice)
    return _LENGTH.pack(len(body)) + body


def _take_frames(received: bytearray) -> list[bytearray]:
    """Removes the whole frames, and returns those that are no heartbeats."""
    bodies = []
    while len(received) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
        if len(received) < end:
            break
        bodies.append(received[_LENGTH.size : end])
        del received[:end]
    return [body for body in bodies if body]
