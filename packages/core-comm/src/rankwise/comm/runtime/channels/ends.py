"""What both ends of every channel offer. An end serves one thread at a time."""

from abc import ABC, abstractmethod
from typing import Any

import msgspec

from rankwise.comm._errors import ClosedError, PeerLostError
from rankwise.comm.runtime.channels.codec import Frames, decode, encode
from rankwise.comm.runtime.failures import Deadline


class Peer(msgspec.Struct, frozen=True):
    """How errors speak of the other end."""

    rank: int
    name: str


class End(ABC):
    def __init__(self, peer: Peer) -> None:
        self.peer = peer

    @abstractmethod
    def close(self) -> None:
        """Can be repeated. What was written before is still delivered."""

    def _lost(self) -> PeerLostError:
        return PeerLostError(f"{self.peer.name} died or can't be reached", self.peer.rank)

    def _left(self) -> ClosedError:
        return ClosedError(f"{self.peer.name} closed the channel")

    def _closed(self) -> ClosedError:
        return ClosedError(f"the channel with {self.peer.name} is closed")


class Reader(End):
    _peeked: list[bytearray] | None = None

    @abstractmethod
    def take(self, seconds: float) -> list[bytearray] | None:
        """The next message, or None after at most `seconds`.

        Once all is read, raises ClosedError if the writer closed and PeerLostError if it died.
        """

    def peek(self, seconds: float) -> list[bytearray] | None:
        """As `take`, but the message stays the next one until `advance`. Don't mix the two.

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


class Writer(End):
    @abstractmethod
    def put(self, frames: Frames, seconds: float) -> bool:
        """Writes a whole message, or nothing if there is no room after at most `seconds`.

        Only earlier messages can be in the way, whatever the size of this one.
        """

    def position(self) -> int:
        """On a ring it moves with each message, and so shows whether an interrupted `put` wrote."""
        return 0

    def send(self, value: object, timeout: float | None = None) -> None:
        frames, deadline = encode(value), Deadline(timeout)
        while not self.put(frames, deadline.pause()):
            if deadline.passed():
                raise TimeoutError(f"{self.peer.name} read nothing for {timeout:g} s")
