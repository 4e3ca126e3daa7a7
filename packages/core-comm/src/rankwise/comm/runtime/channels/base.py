"""The Reader and Writer interfaces of every channel. Use each from one thread at a time."""

from typing import Any

import msgspec

from rankwise.comm import _native
from rankwise.comm._errors import ClosedError, PeerLostError
from rankwise.comm.runtime.channels.codec import decode, encode
from rankwise.comm.runtime.failures import Deadline


class Peer(msgspec.Struct, frozen=True):
    """The process at the other end, as error messages name it."""

    rank: int
    name: str


class ChannelEnd(_native.Channel):
    """Its `take` or `put` is native code, which asks these methods for its errors."""

    def __init__(self, peer: Peer) -> None:
        self.peer = peer

    def close(self) -> None:
        """Idempotent. Messages that were already written are still delivered."""
        self._detach()

    def _lost(self) -> PeerLostError:
        return PeerLostError(f"{self.peer.name} died or can't be reached", self.peer.rank)

    def _left(self) -> ClosedError:
        return ClosedError(f"{self.peer.name} closed the channel")

    def _closed(self) -> ClosedError:
        return ClosedError(f"the channel with {self.peer.name} is closed")


class Reader(ChannelEnd):
    def recv(self, timeout: float | None = None) -> Any:
        deadline = Deadline(timeout)
        while (frames := self.take(deadline.pause())) is None:
            if deadline.passed():
                raise TimeoutError(f"{self.peer.name} sent nothing for {timeout:g} s")
        return decode(frames)


class Writer(ChannelEnd):
    def send(self, value: object, timeout: float | None = None) -> None:
        frames, deadline = encode(value), Deadline(timeout)
        while not self.put(frames, deadline.pause()):
            if deadline.passed():
                raise TimeoutError(f"{self.peer.name} read nothing for {timeout:g} s")
