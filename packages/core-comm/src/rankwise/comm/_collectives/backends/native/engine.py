"""The C engine that runs a native backend's operations, as Python sees it."""

import enum
from array import array
from collections.abc import Sequence
from typing import Protocol, cast

import torch
from torch import Tensor

from rankwise.comm import _native
from rankwise.comm._collectives.calls import ReduceOp
from rankwise.comm.runtime.failures import PAUSE_SECONDS
from rankwise.comm.runtime.tensors import DTYPE_CODES, REDUCIBLE_DTYPES

# The fields of a `Call`.
CallFields = tuple[int, int, int, int, int]

# What `native/arguments.c` needs in order to check tensors.
_TENSOR_API = (
    getattr(Tensor, "__dlpack_c_exchange_api__", None),
    *(Tensor, torch.nn.Parameter, ReduceOp),
    {dtype: DTYPE_CODES[dtype] for dtype in REDUCIBLE_DTYPES},
    *(Tensor.is_neg, "dtype"),
)


class Lane(enum.IntEnum):
    """What a link between two ranks carries. The engine uses all but CONTROL."""

    COLLECTIVES, OUTGOING, INCOMING, CONTROL = range(4)


class Pause(enum.IntEnum):
    """Why an operation pauses: it is long, or its link to a peer is idle, missing or closed."""

    ADVANCING, STALLED, UNCONNECTED, HUNG_UP = range(4)


class LinkState(enum.IntEnum):
    EMPTY, READABLE, ENDED = range(3)


class NativeEngine(Protocol):
    """An operation releases the GIL, and calls its owner, a NativeTransport, at every pause.

    It returns True once done, or False if the ranks' calls differ but all have a digest. Before it
    raises, it breaks the communicator.
    """

    def collective(
        self, kind: int, send: object, recv: object, op: object, root: object, digest: int, /
    ) -> bool | None:
        """None, with nothing sent, unless the arguments are valid, plain and contiguous."""

    def message(self, kind: int, tensor: object, peer: object, /) -> bool | None:
        """A send or a receive. None as for `collective`."""

    def run(
        self,
        call: CallFields,
        digest: int,
        element_bytes: int,
        send: int,
        recv: int,
        slices: bytes | None,
        peer: int,
        /,
    ) -> bool:
        """An operation on addresses that the caller has checked. A collective's `peer` is -1."""

    def allreduce_capsule(self) -> object:
        """See `native/allreduce.h`."""

    def attach(self, lane: Lane, peer: int, end: int | memoryview, /) -> None:
        """Takes over a socket's descriptor, or a ring's memory."""

    def is_attached(self, lane: Lane, peer: int, /) -> bool: ...

    def incoming(self, peer: int, seconds: float, /) -> int:
        """The LinkState of the messages from `peer`, after a wait. ENDED if it isn't attached."""

    def absent(self) -> list[int]:
        """The ranks of this node that have not reached the current round in shared memory."""

    def position(self) -> tuple[int, float | None]:
        """How many collectives this rank has finished, and for how long it has been in one."""

    def raise_alarm(self) -> None:
        """Makes collectives pause before they start, and wakes this node's sleepers."""

    def close(self) -> None:
        """Frees the links and the memory, as soon as no thread uses them."""

    def close_in_child(self) -> None:
        """Closes the sockets at once, since the threads that used them did not survive the fork."""


def open_engine(
    owner: object, rank: int, nodes: Sequence[Sequence[int]], memory: memoryview | None, tcp: bool
) -> NativeEngine:
    """`memory` is what the ranks of this rank's node share."""
    node_of = {each: node for node, ranks in enumerate(nodes) for each in ranks}
    table = array("i", [node_of[each] for each in range(len(node_of))]).tobytes()
    engine = _native.NativeEngine(owner, rank, table, memory, tcp, PAUSE_SECONDS, _TENSOR_API)
    return cast(NativeEngine, engine)
