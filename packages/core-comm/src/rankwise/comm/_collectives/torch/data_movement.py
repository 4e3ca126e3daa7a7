"""The collectives that only move data. Each checks its arguments now, and returns what to run."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rankwise.comm._collectives import checks
from rankwise.comm._collectives.communicator import Communicator
from rankwise.comm._collectives.torch.executor import CollectiveFn
from rankwise.comm._collectives.torch.tensors import (
    Tensors,
    all_sendable,
    check_alike,
    check_one_dtype,
    flatten,
    in_inference_mode,
    sendable,
    unflatten_into,
)


def broadcast(tensors: Tensors, root: int, root_tensor: int, size: int) -> CollectiveFn:
    check_alike(*(copies := all_sendable(tensors)))
    checks.check_rank("the root", root, size)
    source = copies.pop(checks.check_rank("rootTensor", root_tensor, len(copies)))

    def run(comm: Communicator) -> None:
        comm.broadcast(source, root)
        for copy in copies:
            with torch.inference_mode():
                copy.copy_(source.reshape(copy.shape))

    return run


def all_gather_single(outputs: Tensors, inputs: Tensors, size: int) -> CollectiveFn:
    pairs = list(zip(all_sendable(inputs), all_sendable(outputs, len(inputs)), strict=True))
    for mine, whole in pairs:
        checks.check_pair(mine, whole, mine.numel() * size)
    return lambda comm: [comm.allgather(*pair) for pair in pairs]


def all_gather(outputs: Sequence[Tensors], inputs: Tensors, rank: int, size: int) -> CollectiveFn:
    """Each list in `outputs` gets all of the inputs of rank 0, then of rank 1, and so on."""
    if not (count := len(inputs)) or len(outputs) != count:
        raise ValueError(f"expected a list of outputs for each input, and not {len(outputs)}")
    operations = []
    for whole in outputs:
        parts = all_sendable(whole, count * size)
        by_rank = [parts[start : start + count] for start in range(0, len(parts), count)]
        operations.append(all_gather_coalesced(by_rank, inputs, rank, size))
    return lambda comm: [operation(comm) for operation in operations]


def all_gather_coalesced(
    outputs: Sequence[Tensors], inputs: Tensors, rank: int, size: int
) -> CollectiveFn:
    """`outputs[r][i]` gets rank r's `inputs[i]`. The ranks' sizes may differ."""
    mine = all_sendable(inputs)
    if not mine or len(outputs) != size:
        raise ValueError(f"expected some inputs, and a list of outputs for each of {size} ranks")
    by_rank = [all_sendable(parts, len(mine)) for parts in outputs]
    everyones = [part for parts in by_rank for part in parts]
    check_one_dtype(*everyones)
    for sent, own in zip(mine, by_rank[rank], strict=True):
        check_alike(sent, own)
    counts = [sum(part.numel() for part in parts) for parts in by_rank]

    @in_inference_mode
    def run(comm: Communicator) -> None:
        values = mine[0] if len(mine) == 1 else flatten(mine)
        received = values.new_empty(sum(counts))
        if len(set(counts)) == 1:
            comm.allgather(values, received)
        else:
            comm.alltoall(flatten([values] * size), received, [values.numel()] * size, counts)
        unflatten_into(received, everyones)

    return run


def all_to_all_single(
    output: Tensor, input: Tensor, output_rows: Sequence[int], input_rows: Sequence[int], size: int
) -> CollectiveFn:
    output, input = sendable(output), sendable(input)
    sent, expected = list(input_rows) or None, list(output_rows) or None
    check_one_dtype(input, output)
    checks.part_sizes("the input", input, sent, size)
    checks.part_sizes("the output", output, expected, size)
    return lambda comm: comm.alltoall(input, output, sent, expected)


def all_to_all(outputs: Tensors, inputs: Tensors, size: int) -> CollectiveFn:
    outputs, inputs = all_sendable(outputs, size), all_sendable(inputs, size)
    check_one_dtype(*outputs, *inputs)
    sent, expected = ([tensor.numel() for tensor in side] for side in (inputs, outputs))

    @in_inference_mode
    def run(comm: Communicator) -> None:
        received = outputs[0].new_empty(sum(expected))
        comm.alltoall(flatten(inputs), received, sent, expected)
        unflatten_into(received, outputs)

    return run


def gather(
    outputs: Sequence[Tensors], inputs: Tensors, root: int, rank: int, size: int
) -> CollectiveFn:
    to_root, at_root = _rooted(inputs, outputs, root, rank, size)
    return all_to_all(at_root, to_root, size)


def scatter(
    outputs: Tensors, inputs: Sequence[Tensors], root: int, rank: int, size: int
) -> CollectiveFn:
    from_root, at_root = _rooted(outputs, inputs, root, rank, size)
    return all_to_all(from_root, at_root, size)


def _rooted(
    single: Tensors, lists: Sequence[Tensors], root: int, rank: int, size: int
) -> tuple[Tensors, Tensors]:
    """Both sides of an all-to-all that involves the root in every exchange."""
    (own,), root = all_sendable(single, 1), checks.check_rank("the root", root, size)
    nothing = [own.new_empty(0)] * size
    if [len(parts) for parts in lists if parts] != [size] * (rank == root):
        raise ValueError(f"only the root, rank {root}, gives a list, and it has {size} tensors")
    return [*nothing[:root], own, *nothing[root + 1 :]], lists[0] if rank == root else nothing
