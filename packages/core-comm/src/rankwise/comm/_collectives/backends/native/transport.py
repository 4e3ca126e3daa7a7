"""Runs checked calls on the engine, and answers it when an operation pauses or fails."""

import struct
from abc import abstractmethod
from array import array
from collections.abc import Sequence
from typing import NoReturn

import msgspec
import torch
from torch import Tensor

from rankwise.comm._collectives import calls
from rankwise.comm._collectives.backends.native.engine import CallFields, Lane, NativeEngine, Pause
from rankwise.comm._collectives.calls import Call, PeerSlice
from rankwise.comm._collectives.control.watch import Watch
from rankwise.comm._errors import ClosedError
from rankwise.comm.runtime.platform import now
from rankwise.comm.runtime.tensors import DTYPE_CODES, DTYPES

# An all-to-all of equal parts tries to do without comparing split sizes. A rank that does compare
# them gives the same digest, so that the two can differ, and then all compare them.
ALLTOALL_DIGEST = 1

_ELEMENT_BYTES = [dtype.itemsize for dtype in DTYPES]
_INT64 = DTYPE_CODES[torch.int64]
_LANES = {calls.SEND: Lane.OUTGOING, calls.RECV: Lane.INCOMING}


class NativeTransport(Watch):
    engine: NativeEngine

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        super().__init__(rank, timeout)
        self.size = size

    @property
    def watch(self) -> Watch:
        return self

    def collective(
        self, call: Call, send: Tensor, recv: Tensor, slices: Sequence[PeerSlice] | None
    ) -> None:
        self._run(call, send, recv, _pack(slices) if slices else None, -1)

    def send(self, call: Call, tensor: Tensor, peer: int) -> None:
        self._run(call, tensor, tensor, None, peer)

    def recv(self, call: Call, tensor: Tensor, peer: int) -> None:
        self._run(call, tensor, tensor, None, peer)

    def _run(self, call: Call, send: Tensor, recv: Tensor, slices: bytes | None, peer: int) -> None:
        fields = (call.kind, call.count, call.dtype, call.op, call.root)
        size = _ELEMENT_BYTES[call.dtype]
        self.engine.run(fields, 0, size, send.data_ptr(), recv.data_ptr(), slices, peer)

    def gather(self, kind: int, numbers: list[int]) -> list[list[int]]:
        """Uses arrays, which take a tenth as long as tensors to create."""
        mine, count = array("q", numbers), len(numbers)
        everyones = mine * self.size
        send, recv = mine.buffer_info()[0], everyones.buffer_info()[0]
        call, digest = (kind, count, _INT64, 0, 0), ALLTOALL_DIGEST * (kind == calls.ALLTOALL_SIZES)
        while not self.engine.run(call, digest, mine.itemsize, send, recv, None, -1):
            pass
        flat = everyones.tolist()
        return [flat[start : start + count] for start in range(0, len(flat), count)]

    @abstractmethod
    def has_message(self, peer: int, seconds: float) -> bool:
        """Whether `peer` has begun a send, after a wait of at most `seconds`."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _pause(self, call: Call, reason: Pause, lane: Lane, peer: int, since: float) -> float:
        """Raises if the wait that began at `since` should end. Returns when it now counts from."""

    def on_pause(self, fields: CallFields, reason: int, peer: int, since: float | None) -> float:
        """`since` is what the last pause returned, or None if the operation has advanced."""
        call, since = Call(*fields), now() if since is None else since
        if reason != Pause.ADVANCING:
            return self._pause(call, Pause(reason), lane_of(call.kind), peer, since)
        return self.check(call, since, (), list)

    def on_mismatch(self, rows: list[tuple[int, CallFields]]) -> NoReturn:
        raise calls.mismatch({rank: Call(*fields) for rank, fields in rows})

    def on_closed(self) -> NoReturn:
        self.check_open()
        raise ClosedError(f"a child of rank {self.rank} can't use its communicator; make a new one")

    def on_second_thread(self) -> NoReturn:
        self.check_open()
        raise RuntimeError(
            "two threads are in a collective on one communicator; give each thread its own, "
            "from split()"
        )


def lane_of(kind: int) -> Lane:
    return _LANES.get(kind, Lane.COLLECTIVES)


def _pack(slices: Sequence[PeerSlice]) -> bytes:
    return b"".join(struct.pack("4Q", *msgspec.structs.astuple(part)) for part in slices)
