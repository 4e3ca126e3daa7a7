"""Calls to an actor through Rankwise's own channels.

Ray hands an actor its tasks on the main thread, so none arrives while a function runs there. The
actor therefore stays in one task, `serve`, and takes its calls from a channel.
"""

import contextlib
from collections.abc import Callable, Iterator

from rankwise.comm._errors import ClosedError, PeerLostError
from rankwise.comm.runtime.channels import Address, Peer, Reader, Writer, open_reader, open_writer
from rankwise.comm.runtime.failures import PAUSE_SECONDS
from rankwise.comm.runtime.platform import Place
from rankwise.comm.runtime.workers.local import framing

# A piece fits a ring. A whole message might spill, and that memory would be kept.
_PIECE_BYTES = 64 * 1024
# Pauses start short, so that a peer that is already dead is noticed at once.
_FIRST_PAUSE_SECONDS = 0.002


class ChannelStream:
    """Two channels as a stream of bytes. A wait calls `check`, which may raise, at each pause."""

    def __init__(self, reader: Reader, writer: Writer, check: Callable[[], object]) -> None:
        self._reader, self._writer, self._check = reader, writer, check
        self._unread = memoryview(b"")

    def sendall(self, data: bytes | bytearray, /) -> None:
        with as_connection_error():
            for start in range(0, len(data), _PIECE_BYTES):
                piece = memoryview(data)[start : start + _PIECE_BYTES]
                while not self._writer.put([piece], PAUSE_SECONDS):
                    self._check()

    def recv_into(self, buffer: memoryview, /) -> int:
        self._unread = self._unread or memoryview(take(self._reader, self._check)[0])
        size = min(len(buffer), len(self._unread))
        buffer[:size], self._unread = self._unread[:size], self._unread[size:]
        return size


def take(reader: Reader, check: Callable[[], object]) -> list[bytearray]:
    pause = _FIRST_PAUSE_SECONDS
    with as_connection_error():
        while (frames := reader.take(pause)) is None:
            check()
            pause = min(2 * pause, PAUSE_SECONDS)
    return frames


@contextlib.contextmanager
def as_connection_error() -> Iterator[None]:
    try:
        yield
    except (ClosedError, PeerLostError) as error:
        raise ConnectionResetError(str(error)) from None


def serve(replies: Address, here: Place, there: Place) -> None:
    """Runs in the actor. Its first reply is the address for requests."""
    driver = Peer(-1, "the driver")
    with (
        contextlib.closing(open_writer(driver, replies)) as writer,
        contextlib.closing(open_reader(driver, here, there)) as reader,
    ):
        writer.send(reader.address)
        # Ray kills an actor whose driver has gone, so neither hook has anything to do.
        framing.serve(ChannelStream(reader, writer, check=int), on_close_while_busy=int)
