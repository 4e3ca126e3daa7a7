"""Frames over a stream socket."""

import socket
import struct

_SIZE = struct.Struct("Q")


def socket_pair(kind: socket.SocketKind) -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair(type=kind)
    for end in pair:
        end.setblocking(True)  # whatever socket.setdefaulttimeout says
    return pair


def send_frames(stream: socket.socket, frames: list[bytearray]) -> None:
    stream.sendall(struct.pack(f"{len(frames) + 1}Q", len(frames), *map(len, frames)))
    for frame in frames:
        stream.sendall(frame)


def recv_frames(stream: socket.socket) -> list[bytearray]:
    (count,) = _SIZE.unpack(_recv_exactly(stream, _SIZE.size))
    sizes = _SIZE.iter_unpack(_recv_exactly(stream, count * _SIZE.size))
    return [_recv_exactly(stream, size) for (size,) in sizes]


def _recv_exactly(stream: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        received = stream.recv_into(rest)
        if not received:
            raise ConnectionResetError("the other process closed the socket")
        rest = rest[received:]
    return data
