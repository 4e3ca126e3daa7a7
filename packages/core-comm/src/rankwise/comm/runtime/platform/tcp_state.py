"""What the kernel knows of a TCP connection."""

import fcntl
import socket
import struct
import sys
import termios

# Fields of Linux's `tcp_info`.
_MILLISECONDS_SINCE_DATA_AND_ACK = struct.Struct("52x2I")
_SHORTEST_ROUND_TRIP_MICROSECONDS = struct.Struct("148xI")


def unsent_bytes(connection: socket.socket) -> int:
    """The bytes in the socket's send queue that the peer has not yet acknowledged."""
    return int.from_bytes(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)), sys.byteorder)


def silent_seconds(connection: socket.socket) -> float:
    """The time since the peer last sent data or an acknowledgement."""
    return min(_info(connection, _MILLISECONDS_SINCE_DATA_AND_ACK)) / 1e3


def shortest_round_trip(connection: socket.socket) -> float:
    """In seconds."""
    return _info(connection, _SHORTEST_ROUND_TRIP_MICROSECONDS)[0] / 1e6


def _info(connection: socket.socket, fields: struct.Struct) -> tuple[int, ...]:
    return fields.unpack(connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, fields.size))
