"""The Reader and Writer interfaces of every channel. Use each from one thread at a time."""

from abc import ABC, abstractmethod
from typing import Any

import msgspec

from rankwise.comm._errors import ClosedError, PeerLostError
from rankwise.comm.runtime.channels.codec import Frames, decode, encode
from rankwise.comm.runtime.failures import Deadline


class Peer(msgspec.Struct, frozen=True):
    """The process at the other end, as error messages name it."""

    rank: int
    name: str


class ChannelEnd(ABC):
    def __init__(self, peer: Peer) -> None:
        self.peer = peer

    @abstractmethod
    def close(self) -> None:
        """Idempotent. Messages that were already written are still delivered."""

    def _lost(self) -> PeerLostError:
        return PeerLostError(f"{self.peer.name} died or can't be reached", self.peer.rank)

    def _left(self) -> ClosedError:
        return ClosedError(f"{self.peer.name} closed the channel")

    def _closed(self) -> ClosedError:
        return ClosedError(f"the channel with {self.peer.name} is closed")


class Reader(ChannelEnd):
    _peeked: list[bytearray] | None = None

    @abstractmethod
    def take(self, seconds: float) -> list[bytearray] | None:
        """The next message, or None after at most `seconds`.

        After the last message, raises ClosedError if the writer closed or PeerLostError if it died.
        """

    def peek(self, seconds: float) -> list[bytearray] | None:
        """Like `take`, but returns the same message until `advance`. Don't mix it with `take`.

        On a ring, an interrupt at any point loses nothing.
        """
        if self._peeked is None:
            self._peeked = self.take(seconds)
        return self._peeked

    def advance(self) -> None:
        self._peeked = None

    def recv(self, timeout: float | None = None) -> Any:
        deadline = Deadline(timeout)
        while (frames := self.take(deadline.pause())) is None:
            if deadline.passed():
                raise TimeoutError(f"{self.peer.name} sent nothing for {timeout:g} s")
        return decode(frames)


class Writer(ChannelEnd):
    @abstractmethod
    def put(self, frames: Frames, seconds: float) -> bool:
        """Writes a whole message, or nothing if there is no room after at most `seconds`.

        A message of any size fits once the earlier ones have been read.
        """

    def position(self) -> int:
        """On a ring, this grows with each message, so it shows if an interrupted `put` wrote."""
        return 0

    def send(self, value: object, timeout: float | None = None) -> None:
        frames, deadline = encode(value), Deadline(timeout)
        while not self.put(frames, deadline.pause()):
            if deadline.passed():
                raise TimeoutError(f"{self.peer.name} read nothing for {timeout:g} s")
