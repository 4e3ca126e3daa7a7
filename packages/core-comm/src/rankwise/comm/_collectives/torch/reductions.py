"""The collectives that reduce. Each checks its arguments now, and returns what to run."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise.comm._collectives import checks
from rankwise.comm._collectives.calls import ReduceOp
from rankwise.comm._collectives.communicator import Communicator
from rankwise.comm._collectives.torch.executor import CollectiveFn
from rankwise.comm._collectives.torch.tensors import (
    Tensors,
    check_alike,
    check_one_dtype,
    flatten,
    in_inference_mode,
    local,
    unflatten_into,
)
from rankwise.comm._errors import CollectiveMismatchError
from rankwise.comm.runtime.tensors import flat_bytes, to_plain_memory

# The operators that a communicator has natively, by torch's ReduceOp.
NATIVE = {getattr(dist.ReduceOp, op.name): op for op in ReduceOp}

_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
_PAIRWISE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **dict.fromkeys(["SUM", "AVG", "PREMUL_SUM"], torch.add),
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    **_BITWISE,
}
# Every rank gathers the others' values for a bitwise reduction, this many bytes at a time.
_PIECE_BYTES = 1024 * 1024


class TorchReduction:
    """One of torch's reductions, in terms of a communicator's."""

    def __init__(self, theirs: Any) -> None:
        self.name: str = theirs.op.name
        if self.name not in _PAIRWISE:
            raise ValueError(f"ReduceOp.{self.name} is no reduction")
        self._factor = theirs.__getstate__()[1] if self.name == "PREMUL_SUM" else None
        self.op = None if self.name in _BITWISE else NATIVE.get(theirs.op, ReduceOp.SUM)

    def operands(self, tensors: Tensors, count: int | None = None) -> list[Tensor]:
        if isinstance(tensors, Tensor) or not tensors or len(tensors) != (count or len(tensors)):
            raise ValueError(f"expected a list of {count or 'some'} tensors")
        found = [self._operand(local(tensor)) for tensor in tensors]
        check_one_dtype(*found)
        return found

    def _operand(self, tensor: Tensor) -> Tensor:
        if tensor.is_complex() and _PAIRWISE[self.name] is torch.add:
            tensor = torch.view_as_real(tensor)
        if self.op is not None:
            checks.reduction_code(tensor, self.op)
        elif tensor.is_floating_point() or tensor.is_complex():
            raise ValueError(f"{self.name} is not defined for {tensor.dtype}; it takes integers")
        else:
            checks.dtype_code(tensor)
        return tensor

    def scaled(self, tensor: Tensor) -> Tensor:
        return tensor if self._factor is None else (tensor * self._factor).to(tensor.dtype)

    def all_reduce(self, comm: Communicator, tensor: Tensor, result: Tensor) -> None:
        """Gives every rank the reduction of `tensor`, in `result`, which may be the same."""
        if self.op is not None:
            source = self.scaled(tensor)
            comm.allreduce(source, None if source is result else result, self.op)
            return
        total = to_plain_memory(tensor).clone()
        code = [list(_BITWISE).index(self.name), checks.dtype_code(total), total.numel()]
        _check_same(comm, f"{self.name} of {total.numel()} x {total.dtype}", code)
        for piece in flat_bytes(total).split(_PIECE_BYTES):
            comm.allgather(piece, rows := piece.new_empty(comm.world_size, len(piece)))
            piece.copy_(functools.reduce(_BITWISE[self.name], rows))
        result.copy_(total.view(result.shape))


_PLAIN = {op: TorchReduction(dist.ReduceOp(op)) for op in NATIVE}


def reduction_of(opts: Any) -> TorchReduction:
    theirs = opts.reduceOp
    return _PLAIN.get(theirs.op) or TorchReduction(theirs)


def all_reduce(tensors: Tensors, reduction: TorchReduction) -> CollectiveFn:
    """As in Gloo, all of a rank's tensors take part, and each gets the one result."""
    if tensors and local(tensors[0]).is_sparse:
        return _sparse_all_reduce([local(tensor) for tensor in tensors], reduction)
    check_alike(*(operands := reduction.operands(tensors)))
    first, *others = operands

    @in_inference_mode
    def run(comm: Communicator) -> None:
        alike = [other.reshape(first.shape) for other in others]
        own = functools.reduce(_PAIRWISE[reduction.name], alike, first)
        if others and reduction.name == "AVG":
            own /= len(operands)
        reduction.all_reduce(comm, own, first)
        for other in others:
            other.copy_(first.reshape(other.shape))

    return run


def all_reduce_coalesced(tensors: Tensors, reduction: TorchReduction) -> CollectiveFn:
    # Functional collectives and `_coalescing_manager` may mix dtypes.
    by_dtype: dict[torch.dtype, list[Tensor]] = {}
    for tensor in tensors:
        (operand,) = reduction.operands([tensor])
        by_dtype.setdefault(operand.dtype, []).append(operand)

    @in_inference_mode
    def run(comm: Communicator) -> None:
        for operands in by_dtype.values():
            reduction.all_reduce(comm, values := flatten(operands), values)
            unflatten_into(values, operands)

    return run


def reduce(tensors: Tensors, reduction: TorchReduction, root: int, size: int) -> CollectiveFn:
    (tensor,), root = reduction.operands(tensors, 1), checks.check_rank("the root", root, size)

    @in_inference_mode
    def run(comm: Communicator) -> None:
        if reduction.op is None:
            reduction.all_reduce(comm, tensor, total := torch.empty_like(tensor))
        else:
            comm.reduce(total := reduction.scaled(tensor), root, reduction.op)
        if total is not tensor and comm.rank == root:
            tensor.copy_(total)

    return run


def reduce_scatter(
    outputs: Tensors, inputs: Sequence[Tensors], reduction: TorchReduction, rank: int, size: int
) -> CollectiveFn:
    """Rank r's `outputs[i]` gets the reduction of `inputs[i][r]`. The parts' sizes may differ."""
    if len(inputs) != len(outputs):
        raise ValueError(f"expected a list of inputs for each output, and not {len(inputs)}")
    pairs = [
        (reduction.operands([output])[0], reduction.operands(parts, size))
        for output, parts in zip(outputs, inputs, strict=True)
    ]
    for output, parts in pairs:
        check_alike(output, parts[rank])

    @in_inference_mode
    def run(comm: Communicator) -> None:
        for output, parts in pairs:
            _scatter_reduced(comm, reduction, flatten(parts), [p.numel() for p in parts], output)

    return run


def reduce_scatter_single(
    outputs: Tensors, inputs: Tensors, reduction: TorchReduction, size: int
) -> CollectiveFn:
    if len(inputs) != len(outputs):
        raise ValueError(f"expected an input for each output, and not {len(inputs)}")
    pairs = [reduction.operands(pair) for pair in zip(outputs, inputs, strict=True)]
    for output, whole in pairs:
        checks.check_pair(whole, output, checks.equal_part("the input", whole, size))

    @in_inference_mode
    def run(comm: Communicator) -> None:
        for output, whole in pairs:
            _scatter_reduced(comm, reduction, whole, [output.numel()] * size, output)

    return run


def _scatter_reduced(
    comm: Communicator, reduction: TorchReduction, whole: Tensor, counts: list[int], output: Tensor
) -> None:
    if reduction.op is not None and len(set(counts)) == 1:
        comm.reducescatter(reduction.scaled(whole), output, reduction.op)
    else:
        reduction.all_reduce(comm, whole, total := whole.new_empty(whole.numel()))
        unflatten_into(total.split(counts)[comm.rank], [output])


def _sparse_all_reduce(tensors: list[Tensor], reduction: TorchReduction) -> CollectiveFn:
    if reduction.name != "SUM":
        raise ValueError(f"sparse tensors can only be summed, and have no {reduction.name}")
    check_alike(*tensors)
    first = tensors[0]
    form = [checks.dtype_code(first._values()), first.sparse_dim(), hash(tuple(first.shape))]

    def run(comm: Communicator) -> None:
        # `copy_` may keep its source's values, which must not become inference tensors.
        with torch.inference_mode(first.is_inference()), torch.no_grad():
            own = functools.reduce(torch.add, tensors).coalesce()
            _check_same(comm, f"a sparse all-reduce of {tuple(own.shape)} x {own.dtype}", form)
            counts = _gathered(comm, [own._nnz()])[:, 0].tolist()
            indices = _gathered_rows(comm, own.indices().T, counts).T
            values = _gathered_rows(comm, own.values(), counts)
            total = torch.sparse_coo_tensor(
                indices, values, own.shape, device=own.device, check_invariants=False
            ).coalesce()
            for tensor in tensors:
                tensor.copy_(total)

    return run


def _gathered(comm: Communicator, numbers: list[int]) -> Tensor:
    mine = torch.tensor(numbers, device="cpu")
    comm.allgather(mine, everyones := mine.new_empty(comm.world_size, len(numbers)))
    return everyones


def _gathered_rows(comm: Communicator, rows: Tensor, counts: list[int]) -> Tensor:
    padded = rows.new_zeros(max(counts), *rows.shape[1:])
    padded[: len(rows)] = rows
    comm.allgather(padded, everyones := padded.new_empty(len(counts), *padded.shape))
    return torch.cat([each[:count] for each, count in zip(everyones, counts, strict=True)])


def _check_same(comm: Communicator, call: str, numbers: list[int]) -> None:
    """Compares a call that is made of several collectives, which the communicator can't check."""
    for rank, theirs in enumerate(_gathered(comm, numbers).tolist()):
        if theirs != numbers:
            raise CollectiveMismatchError(
                f"the ranks disagree: rank {comm.rank} called {call}, and rank {rank} another. "
                "Make the same calls, in the same order, on every rank"
            )
