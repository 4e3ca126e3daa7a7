"""A channel between hosts: one ZeroMQ connection, encrypted with CURVE.

The reader makes a key pair for the channel. CURVE never sends the server's public key and drops a
client that doesn't know it, so that key, handed to the writer alone, is the channel's password.
The sockets are set up and closed here, and `native/zeromq.c` moves the messages.
"""

import atexit
import contextlib
import functools
import itertools
import math
import os
import re
import sys
import threading
import weakref

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from rankwise.comm import _native
from rankwise.comm._errors import PeerLostError, RankwiseError
from rankwise.comm.runtime.channels.base import ChannelEnd, Peer, Reader, Writer
from rankwise.comm.runtime.failures import wait_until
from rankwise.comm.runtime.platform import explaining_shortages, prepare_process
from rankwise.comm.runtime.threads import finalize

# TCP keepalive detects a cut network. A frozen process's kernel still answers the probes.
SILENT_LINK_SECONDS = 4
_CONNECT_SECONDS = 30
_QUEUED_MESSAGES = 16
_LINGER_MS = 2000
_GOODBYE = b""  # no message starts with an empty frame
_ENDPOINT = re.compile(r"tcp://([0-9.]+|\[[0-9a-f:.]+\]):[0-9]+")

_open_ends: "set[weakref.ref[_NetworkEnd]]" = set()
_monitors = itertools.count()


class NetworkAddress(msgspec.Struct, frozen=True, array_like=True, tag=True):
    endpoint: str
    key: bytes


@functools.cache
def _context(pid: int) -> zmq.Context[zmq.Socket[bytes]]:
    """A ZeroMQ context for each process, since a context doesn't survive a fork."""
    extension = sys.modules[zmq.backend.Socket.__module__].__file__ or ""
    if not _native.load_zeromq(os.fsencode(extension)):
        raise RankwiseError(
            f"libzmq's functions can't be found through {extension}; install pyzmq's own wheel, "
            "with `pip install --force-reinstall --only-binary pyzmq pyzmq`"
        )
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 65_535)
    atexit.register(_flush, context, pid)
    return context


def _flush(context: zmq.Context[zmq.Socket[bytes]], pid: int) -> None:
    """Runs at exit. ZeroMQ sends on its own thread, so the last messages would be lost."""
    if os.getpid() == pid:
        for end in filter(None, [ref() for ref in _open_ends.copy()]):
            end.close()
        context.destroy()


def _close_sockets(socket: zmq.Socket[bytes], events: zmq.Socket[bytes], pid: int) -> None:
    """The monitor goes first: an event with no receiver blocks ZeroMQ's thread, for all sockets."""
    if os.getpid() == pid and not socket.closed:
        socket.disable_monitor()
        events.close(linger=0)
        socket.close()


class _NetworkEnd(ChannelEnd):
    @explaining_shortages()
    def __init__(self, peer: Peer, socket_type: int) -> None:
        super().__init__(peer)
        prepare_process()
        context = _context(pid := os.getpid())
        self._socket, self._events = socket, events = (
            context.socket(socket_type),
            context.socket(zmq.PAIR),
        )
        # In case an interrupt keeps `close` from being called.
        finalize(self, _close_sockets, socket, events, pid, at_exit=False)
        self._public_key, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_publickey = self._public_key
        socket.set_hwm(_QUEUED_MESSAGES)
        socket.linger = _LINGER_MS
        socket.tcp_keepalive = socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = 1
        socket.tcp_keepalive_cnt = SILENT_LINK_SECONDS - 1
        socket.monitor(
            monitor := f"inproc://rankwise-{next(_monitors)}",
            zmq.EVENT_ACCEPTED
            | zmq.EVENT_HANDSHAKE_SUCCEEDED
            | zmq.EVENT_DISCONNECTED
            | zmq.EVENT_CLOSED,
        )
        events.connect(monitor)
        self._closing = threading.Lock()
        _open_ends.add(weakref.ref(self, _open_ends.discard))

    def _attach(self) -> None:
        """From here until `close`, only native code uses the sockets."""
        self._attach_socket(
            self._socket.underlying, self._events.underlying, isinstance(self, Writer)
        )

    def close(self) -> None:
        with self._closing:
            super().close()
            if not self._socket.closed:
                self._say_goodbye()
                _close_sockets(self._socket, self._events, os.getpid())

    def _say_goodbye(self) -> None:
        pass


class NetworkReader(_NetworkEnd, Reader):
    @explaining_shortages()
    def __init__(self, writer: Peer, ip: str) -> None:
        super().__init__(writer, zmq.PULL)
        self._socket.curve_server = True
        # Keepalive waits while the handshake's last bytes are unacknowledged. Nothing follows them.
        self._socket.tcp_maxrt = SILENT_LINK_SECONDS * 1000
        # Only for an IPv6 address: with the option on, ZeroMQ rewrites an IPv4 one as IPv6.
        self._socket.ipv6 = is_ipv6 = ":" in ip
        self._socket.bind(f"tcp://[{ip}]:0" if is_ipv6 else f"tcp://{ip}:0")
        self.address = NetworkAddress(self._socket.get_string(zmq.LAST_ENDPOINT), self._public_key)
        self._attach()


class NetworkWriter(_NetworkEnd, Writer):
    def __init__(self, reader: Peer, address: NetworkAddress) -> None:
        # The peer chose this address, and ZeroMQ would also accept the path of any Unix socket.
        if not _ENDPOINT.fullmatch(address.endpoint):
            raise PeerLostError(
                f"{reader.name} gave {address.endpoint!r}, which is no channel's address; run the "
                "same version of Rankwise on both ends",
                reader.rank,
            )
        super().__init__(reader, zmq.PUSH)
        self._socket.curve_serverkey = address.key
        self._socket.reconnect_ivl = -1  # a new connection could not replay what the old one lost
        self._socket.ipv6 = "[" in address.endpoint
        self._socket.connect(address.endpoint)
        try:
            self._await_handshake(address.endpoint)
        except BaseException:
            self._socket.linger = 0
            self.close()
            raise
        self._attach()

    def _await_handshake(self, endpoint: str) -> None:
        """Before the handshake, the reader can't tell a dead writer from a silent one."""
        wait_until(lambda pause: self._events.poll(math.ceil(pause * 1000)), _CONNECT_SECONDS)
        while self._events.poll(0):
            if recv_monitor_message(self._events)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                return
        raise PeerLostError(
            f"{self.peer.name} can't be reached at {endpoint}; check that it runs, and that no "
            "firewall stands between the hosts",
            self.peer.rank,
        )

    def _say_goodbye(self) -> None:
        self._socket.sndhwm = 0  # the goodbye must not wait for room
        with contextlib.suppress(zmq.Again):
            self._socket.send(_GOODBYE, zmq.NOBLOCK)
