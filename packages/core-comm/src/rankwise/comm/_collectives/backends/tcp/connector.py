"""Opens TCP connections between the ranks of one group, and lets nobody else in.

Each rank has a secret, which the others get at the rendezvous. A caller names itself and a lane,
and signs that with the secret of the rank that it calls; the answer is signed too. A greeting is
accepted once, so one that was overheard is of no use. What follows is not encrypted.
"""

import contextlib
import hmac
import os
import secrets
import socket
import struct
from collections.abc import Callable, Generator
from selectors import EVENT_READ, EVENT_WRITE

import msgspec

from rankwise.comm._collectives.backends.native.engine import Lane
from rankwise.comm._collectives.backends.tcp.loop import SocketLoop, Task
from rankwise.comm.runtime.platform import address_family, shortest_round_trip

# For a peer's kernel to acknowledge a byte, or a request to connect.
ACKNOWLEDGE_SECONDS = 3.5

_CLAIM = struct.Struct("<IB")  # the caller's rank, and the lane as the called rank sees it
_SIGNATURE_BYTES = 32
# Beyond what the ranks themselves may have open, a new connection displaces the oldest silent one.
_SPARE_GREETINGS = 64
_LATE_PROBES = 10  # one a second, after as many seconds of silence
_NEAR_SECONDS = 0.001  # for a round trip
_OTHER_END = {Lane.OUTGOING: Lane.INCOMING}


class Endpoint(msgspec.Struct, frozen=True, array_like=True):
    ip: str
    port: int
    secret: bytes

    def sign(self, role: bytes, claim: bytes) -> bytes:
        return hmac.digest(self.secret, role + claim, "sha256")


def listen(ip: str) -> tuple[socket.socket, Endpoint]:
    listener = socket.create_server((ip, 0), family=address_family(ip), backlog=socket.SOMAXCONN)
    listener.setblocking(False)
    return listener, Endpoint(ip, listener.getsockname()[1], secrets.token_bytes(32))


class Connector:
    """Runs on the loop's thread."""

    def __init__(
        self,
        loop: SocketLoop,
        rank: int,
        endpoints: list[Endpoint],
        on_link: Callable[[Lane, int, socket.socket], None],
        on_unreachable: Callable[[int, OSError], None],
    ) -> None:
        self._loop, self._rank, self._endpoints = loop, rank, endpoints
        self._on_link, self._on_unreachable = on_link, on_unreachable
        self._accepted: set[bytes] = set()
        self._ungreeted: dict[socket.socket, None] = {}  # oldest first

    def accept(self, listener: socket.socket) -> Task:
        with listener:
            while True:
                yield listener, EVENT_READ
                with contextlib.suppress(BlockingIOError, ConnectionError):
                    connection = listener.accept()[0]
                    self._make_room()
                    self._loop.advance(self._answer(connection))

    def _make_room(self) -> None:
        if len(self._ungreeted) >= len(Lane) * len(self._endpoints) + _SPARE_GREETINGS:
            del self._ungreeted[oldest := next(iter(self._ungreeted))]
            with contextlib.suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)  # which wakes its task

    def _answer(self, connection: socket.socket) -> Task:
        own = self._endpoints[self._rank]
        self._ungreeted[connection] = None
        try:
            _configure(connection)
            greeting = yield from _read(connection, _CLAIM.size + _SIGNATURE_BYTES)
            claim, signature = greeting[: _CLAIM.size], greeting[_CLAIM.size :]
            if claim in self._accepted or not hmac.compare_digest(
                signature, own.sign(b"call", claim)
            ):
                raise ConnectionRefusedError
            self._accepted.add(claim)
            connection.sendall(own.sign(b"answer", claim))
        except OSError:
            connection.close()
        else:
            peer, lane = _CLAIM.unpack(claim)
            self._hand_over(Lane(lane), peer, connection)
        finally:
            self._ungreeted.pop(connection, None)

    def call(self, lane: Lane, peer: int) -> Task:
        theirs, claim = self._endpoints[peer], _CLAIM.pack(self._rank, _OTHER_END.get(lane, lane))
        connection = socket.socket(address_family(theirs.ip))
        try:
            _configure(connection)
            connection.connect_ex((theirs.ip, theirs.port))
            yield connection, EVENT_WRITE
            if number := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(number, os.strerror(number))
            connection.sendall(claim + theirs.sign(b"call", claim))
            answer = yield from _read(connection, _SIGNATURE_BYTES)
            if not hmac.compare_digest(answer, theirs.sign(b"answer", claim)):
                raise ConnectionError("another program answered")
        except OSError as error:
            connection.close()
            self._on_unreachable(peer, error)
        else:
            self._hand_over(lane, peer, connection)

    def _hand_over(self, lane: Lane, peer: int, connection: socket.socket) -> None:
        if lane is Lane.CONTROL:  # it has heartbeats, which survive more loss than probes do
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 0)
        else:
            # Or the kernel would also give up on a peer that is merely late in reading.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)
            # For a host that vanishes after its rank has left, with bytes still undelivered.
            for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPCNT):
                connection.setsockopt(socket.IPPROTO_TCP, option, _LATE_PROBES)
            _avoid_pacing(connection)
        self._on_link(lane, peer, connection)


def _configure(connection: socket.socket) -> None:
    """Keepalive probes notice a cut while a greeting is awaited."""
    connection.setblocking(False)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_NODELAY, socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        connection.setsockopt(socket.IPPROTO_TCP, option, 1)
    milliseconds = int(ACKNOWLEDGE_SECONDS * 1000)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)


def _avoid_pacing(connection: socket.socket) -> None:
    """BBR spreads a burst out in time. That suits long paths, and can double a collective's time on
    a short one. Any other choice of the system's, such as DCTCP, is left alone.
    """
    name = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16)
    if name.startswith(b"bbr") and shortest_round_trip(connection) < _NEAR_SECONDS:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")  # always allowed


def _read(
    connection: socket.socket, size: int
) -> Generator[tuple[socket.socket, int], None, bytes]:
    data = b""
    while len(data) < size:
        yield connection, EVENT_READ
        if not (more := connection.recv(size - len(data))):
            raise ConnectionError("it closed the connection")
        data += more
    return data
