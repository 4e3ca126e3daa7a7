"""Finishing the tree across the ranks: a reduce-scatter by slices, then an all-gather."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise.train._gradients import tree
from rankwise.train._gradients.alignment import ALIGNMENT_BYTES
from rankwise.train._gradients.flat import FlatPool, round_up
from rankwise.train._gradients.group import DefaultGroup

# A vector goes in buckets, so that what is received takes little memory and stays in cache.
_BUCKET_BYTES = {"cpu": 4 << 20, "cuda": 64 << 20}
_SMALLEST_SLICE_BYTES = 128 << 10


def all_reduce(
    group: DefaultGroup, pool: FlatPool, count: int, sums: Sequence[Tensor], result: Tensor
) -> None:
    """`sums` has a vector for each of this rank's subtrees. `result` may be one of them."""
    by_rank = tree.subtrees_by_rank(count, group.size)
    device = group.device_for(result.device)
    slice_bytes = max(_BUCKET_BYTES[device.type] // group.size, _SMALLEST_SLICE_BYTES)
    width = round_up(slice_bytes // result.itemsize, ALIGNMENT_BYTES)
    width = min(width, len(result) // group.size)
    # Turn t carries the t-th subtree of each rank that has so many.
    turns = [
        {rank: nodes[turn] for rank, nodes in enumerate(by_rank) if turn < len(nodes)}
        for turn in range(max(map(len, by_rank)))
    ]
    lengths = [len(senders) * width for senders in turns]
    room = pool.scratch(sum(lengths) * result.itemsize, device).view(result.dtype).split(lengths)

    for start in range(0, len(result), width * group.size or 1):
        bucket = slice(start, start + width * group.size)
        target = result[bucket]
        size = len(target) // group.size
        slices: dict[range, Tensor] = {}
        for turn, senders in enumerate(turns):
            received = room[turn][: len(senders) * size]
            sent = sums[turn][bucket].to(device) if group.rank in senders else received[:0]
            size_bytes, incoming, outgoing = size * result.itemsize, None, None
            if len(senders) < group.size:  # without them, a backend may take a faster path
                incoming = [size_bytes * (rank in senders) for rank in range(group.size)]
                outgoing = [size_bytes * (group.rank in senders)] * group.size
            dist.all_to_all_single(
                received.view(torch.uint8), sent.view(torch.uint8), incoming, outgoing
            )
            slices.update(zip(senders.values(), received.split(size), strict=True))
        total = tree.fold(range(count), slices, Tensor.add_)
        staged = target if target.device == device else torch.empty_like(target, device=device)
        group.all_gather(staged.view(torch.uint8), total.view(torch.uint8))
        if staged is not target:
            target.copy_(staged)
