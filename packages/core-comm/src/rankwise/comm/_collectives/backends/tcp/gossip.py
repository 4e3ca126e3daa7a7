"""The control links. Each rank passes on what is new to it, so a few links inform the whole group.

A heartbeat goes down every link once a second, only so that the kernel has something to deliver: it
retransmits, and gives the link up if nothing is acknowledged. A frozen rank's kernel still answers.
"""

import contextlib
import socket
import struct
from collections.abc import Callable
from selectors import EVENT_READ

import msgspec

from rankwise.comm._collectives.backends.tcp.connector import SILENT_LINK_SECONDS
from rankwise.comm._collectives.backends.tcp.loop import Task
from rankwise.comm._collectives.backends.tcp.notices import Left, Lost, Notice, Position
from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.platform import now

HEARTBEAT_SECONDS = 1.0

_LENGTH = struct.Struct("<I")  # precedes each notice; a heartbeat is a length of zero
# In the kernel's `tcp_info`: milliseconds since data came, and since an acknowledgement did.
_LAST_HEARD = struct.Struct("52x2I")
_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(Notice).decode


class Gossip:
    """Runs on the loop's thread. Other threads only read `endings` and `positions`."""

    def __init__(self, on_news: Callable[[Notice], None]) -> None:
        self._on_news = on_news
        self.endings: dict[int, Left | Lost | Failure] = {}
        self.positions: dict[int, tuple[Position, float]] = {}  # with when each was heard
        self.peers: dict[socket.socket, int] = {}
        self.unsent: dict[socket.socket, bytearray] = {}
        self._heartbeat_at = 0.0

    def follow(self, peer: int, link: socket.socket) -> Task:
        self.peers[link] = peer
        # It may have missed these. `Lost` is left out, since a failed call is not passed on.
        endings = [Notice(*each) for each in self.endings.items() if not isinstance(each[1], Lost)]
        self.unsent[link], received = bytearray().join(map(_framed, endings)), bytearray()
        with link:
            while True:
                yield link, EVENT_READ
                try:
                    data = link.recv(1 << 16)
                except BlockingIOError:
                    continue
                except OSError:
                    data = b""
                if not data:
                    break
                received += data
                for body in _take_frames(received):
                    self.spread(_decode(body), link)
                    acknowledge(link)  # a rank that leaves waits for this
            del self.peers[link], self.unsent[link]
            if peer not in self.endings:
                self._drop_silent_links()
                self.spread(Notice(peer, Lost()))

    def _drop_silent_links(self) -> None:
        """A rank that can send but not receive would otherwise tell the others whom it blames."""
        for link in self.peers:
            with contextlib.suppress(OSError):
                info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_HEARD.size)
                if min(_LAST_HEARD.unpack(info)) > (SILENT_LINK_SECONDS - 0.5) * 1000:
                    link.shutdown(socket.SHUT_RDWR)

    def spread(self, notice: Notice, source: socket.socket | None = None) -> None:
        if self.learn(notice):
            frame = _framed(notice)
            for link, unsent in self.unsent.items():
                if link is not source:
                    unsent += frame

    def learn(self, notice: Notice) -> bool:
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
        """Sends what it can, and a heartbeat if one is due. Returns the time until the next."""
        moment = now()
        if is_due := moment >= self._heartbeat_at:
            self._heartbeat_at = moment + HEARTBEAT_SECONDS
        for link, unsent in self.unsent.items():
            if is_due and not unsent:
                unsent += _LENGTH.pack(0)
            if unsent:
                with contextlib.suppress(OSError):  # it is full; or broken, which `follow` will see
                    del unsent[: link.send(unsent, socket.MSG_NOSIGNAL)]
        return self._heartbeat_at - moment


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
