"""The signature of a rank's call, in a form that ranks can compare."""

import enum
from collections import defaultdict
from collections.abc import Mapping

import msgspec

from rankwise.comm._errors import CollectiveMismatchError, name_ranks
from rankwise.comm.runtime.tensors import DTYPES


class ReduceOp(enum.IntEnum):
    SUM = 0
    PRODUCT = 1
    MIN = 2
    MAX = 3
    AVG = 4


# Plain numbers, as in `native/collective.h`: an enum's lookups would show in a 2 µs all-reduce.
ALLREDUCE, REDUCESCATTER, REDUCE, ALLGATHER, BROADCAST, ALLTOALL, BARRIER = range(7)
ALLTOALL_SIZES, SPLIT, GRAPH_NODE = range(7, 10)  # all-gathers of a few integers
SEND, RECV, CONNECT, DEVICE_WAIT = range(10, 14)  # not collectives

_FORMS = {
    ALLREDUCE: "allreduce({count} x {dtype}, op={op})",
    REDUCESCATTER: "reducescatter({count} x {dtype} for each rank, op={op})",
    REDUCE: "reduce({count} x {dtype}, root={root}, op={op})",
    ALLGATHER: "allgather({count} x {dtype} from each rank)",
    BROADCAST: "broadcast({count} x {dtype}, root={root})",
    ALLTOALL: "alltoall({dtype})",
    BARRIER: "barrier()",
    ALLTOALL_SIZES: "alltoall()",
    SPLIT: "split()",
    GRAPH_NODE: "a graph's collective node",
    SEND: "send({count} x {dtype})",
    RECV: "recv({count} x {dtype})",
    CONNECT: "the backend's start",
    DEVICE_WAIT: "the work queued on its GPU",
}


class Call(msgspec.Struct, frozen=True, array_like=True, gc=False):
    kind: int
    count: int = 0  # elements that one rank sends to another; in an all-to-all, the largest count
    dtype: int = 0
    op: int = 0
    root: int = 0

    def writes_on(self, rank: int) -> bool:
        if self.kind == BROADCAST:
            return rank != self.root
        return self.kind != REDUCE or rank == self.root

    def __str__(self) -> str:
        dtype = str(DTYPES[self.dtype]).removeprefix("torch.")
        op = ReduceOp(self.op).name
        return _FORMS[self.kind].format(count=self.count, dtype=dtype, op=op, root=self.root)


class PeerSlice(msgspec.Struct, frozen=True):
    """Where one peer's part of an all-to-all lies in this rank's buffers, in bytes."""

    send_offset: int
    send_size: int
    recv_offset: int
    recv_size: int


def mismatch(calls: Mapping[int, Call]) -> CollectiveMismatchError:
    ranks_by_call = defaultdict(list)
    for rank, call in sorted(calls.items()):
        ranks_by_call[call].append(rank)
    versions = "; ".join(f"{name_ranks(ranks)} called {c}" for c, ranks in ranks_by_call.items())
    return CollectiveMismatchError(
        f"the ranks disagree: {versions}. Make the same calls, in the same order, on every rank"
    )


def check_received(sender: int, sent: Call, receiver: int, expected: Call) -> None:
    if (sent.count, sent.dtype) != (expected.count, expected.dtype):
        raise mismatch({sender: sent, receiver: expected})
