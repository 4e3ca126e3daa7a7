"""Argument checks. They raise before anything is sent, so the communicator stays usable."""

import itertools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from rankwise.comm._collectives.calls import ALLGATHER, ALLTOALL, REDUCESCATTER, PeerSlice, ReduceOp
from rankwise.comm._errors import CollectiveMismatchError
from rankwise.comm.runtime.tensors import DTYPE_CODES, REDUCIBLE_DTYPES

_STRIDED = torch.strided
REDUCTIONS = {
    (dtype, op): DTYPE_CODES[dtype]
    for dtype in REDUCIBLE_DTYPES
    for op in ReduceOp
    if dtype.is_floating_point or op is not ReduceOp.AVG
}


def dtype_code(tensor: Tensor) -> int:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a torch.Tensor, not {type(tensor).__name__}")
    if tensor.layout is not _STRIDED or tensor.is_meta or tensor.dtype not in DTYPE_CODES:
        raise TypeError(
            f"only dense tensors with data can be sent, not a {tensor.layout} tensor of "
            f"{tensor.dtype} on {tensor.device}"
        )
    return DTYPE_CODES[tensor.dtype]


def reduction_code(tensor: Tensor, op: ReduceOp) -> int:
    """As `dtype_code`, for a tensor that `op` will be applied to."""
    if type(op) is not ReduceOp:
        raise TypeError(f"op must be a rankwise.comm.ReduceOp, not {op!r}")
    code = dtype_code(tensor)
    if (tensor.dtype, op) not in REDUCTIONS:
        raise ValueError(f"{op.name} is not defined for {tensor.dtype}; convert to a real float")
    return code


def check_pair(send: Tensor, recv: Tensor, count: int | None) -> None:
    dtype_code(recv)
    if send.dtype != recv.dtype:
        raise ValueError(f"send_buf is {send.dtype} but recv_buf is {recv.dtype}")
    if count is not None and recv.numel() != count:
        raise ValueError(
            f"a send_buf of {send.numel()} elements needs a recv_buf of {count}, not {recv.numel()}"
        )


def check_writable(tensor: Tensor) -> None:
    if not tensor.is_contiguous() and any(
        size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise ValueError("the result can't go into a tensor made by expand(); clone() it first")


def overlaps_unsafely(kind: int, send: Tensor, recv: Tensor, rank: int) -> bool:
    """Buffers may overlap only in the in-place form, where the smaller is this rank's part of the
    larger. `may_overlap` in `native/arguments.c` has the same rule.
    """
    offset = recv.data_ptr() - send.data_ptr()
    if not -recv.nbytes < offset < send.nbytes:
        return False
    if kind == REDUCESCATTER:
        return offset != rank * recv.nbytes
    if kind == ALLGATHER:
        return -offset != rank * send.nbytes
    return offset != 0 or kind == ALLTOALL


def check_rank(name: str, rank: int, world_size: int) -> int:
    rank = operator.index(rank)
    if not 0 <= rank < world_size:
        raise ValueError(f"{name} must be from 0 to {world_size - 1}, not {rank}")
    return rank


def equal_part(name: str, tensor: Tensor, world_size: int) -> int:
    if tensor.numel() % world_size:
        raise ValueError(
            f"{name} has {tensor.numel()} elements, which {world_size} ranks can't share equally"
        )
    return tensor.numel() // world_size


def part_sizes(name: str, tensor: Tensor, rows: Sequence[int] | None, world_size: int) -> list[int]:
    """The elements in each rank's part of an all-to-all buffer."""
    if rows is None:
        return [equal_part(name, tensor, world_size)] * world_size
    rows = [operator.index(count) for count in rows]
    if len(rows) != world_size or min(rows) < 0 or (sum(rows),) != tensor.shape[:1]:
        raise ValueError(
            f"the split sizes of {name} must be {world_size} counts that add up to its first "
            f"dimension; got {rows} for shape {tuple(tensor.shape)}"
        )
    return [count * tensor.shape[1:].numel() for count in rows]


def check_alltoall(sizes: list[list[int]]) -> int:
    """The largest part, given each rank's send sizes followed by its receive sizes."""
    world_size = len(sizes)
    for sender, receiver in itertools.product(range(world_size), repeat=2):
        sent, expected = sizes[sender][receiver], sizes[receiver][world_size + sender]
        if sent != expected:
            raise CollectiveMismatchError(
                f"the ranks disagree in alltoall(): rank {sender} sends {sent} elements to rank "
                f"{receiver}, which expects {expected}. Correct the split sizes"
            )
    return max(map(max, sizes))


def slices(send_sizes: list[int], recv_sizes: list[int], element_bytes: int) -> list[PeerSlice]:
    columns = (
        itertools.accumulate(send_sizes, initial=0),
        send_sizes,
        itertools.accumulate(recv_sizes, initial=0),
        recv_sizes,
    )
    return [PeerSlice(*(n * element_bytes for n in row)) for row in zip(*columns, strict=False)]
