"""Frames over a stream of bytes."""

import functools
import socket
import struct
from collections.abc import Callable
from typing import Protocol

from rankwise.comm.runtime.workers import call_loop

_SIZE = struct.Struct("Q")


class ByteStream(Protocol):
    """The part of a stream socket that is used. It raises ConnectionError if the peer has gone."""

    def sendall(self, data: bytes | bytearray, /) -> None: ...

    def recv_into(self, buffer: memoryview, /) -> int: ...


def socket_pair(kind: socket.SocketKind) -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair(type=kind)
    for end in pair:
        end.setblocking(True)  # whatever socket.setdefaulttimeout says
    return pair


def send_frames(stream: ByteStream, frames: list[bytearray]) -> None:
    stream.sendall(struct.pack(f"{len(frames) + 1}Q", len(frames), *map(len, frames)))
    for frame in frames:
        stream.sendall(frame)


def recv_frames(stream: ByteStream) -> list[bytearray]:
    (count,) = _SIZE.unpack(_recv_exactly(stream, _SIZE.size))
    sizes = _SIZE.iter_unpack(_recv_exactly(stream, count * _SIZE.size))
    return [_recv_exactly(stream, size) for (size,) in sizes]


def serve(stream: ByteStream, on_close_while_busy: Callable[[], object]) -> None:
    receive, send = functools.partial(recv_frames, stream), functools.partial(send_frames, stream)
    call_loop.serve(call_loop.DriverLink(receive, send, on_close_while_busy))


def _recv_exactly(stream: ByteStream, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        received = stream.recv_into(rest)
        if not received:
            raise ConnectionResetError("the other process closed the socket")
        rest = rest[received:]
    return data
