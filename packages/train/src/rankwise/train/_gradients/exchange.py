"""What the ranks tell each other once they have run their microbatches, bar the dense sums."""

import struct
from typing import NamedTuple

import numpy
import torch

from rankwise.comm import PeerLostError
from rankwise.comm.runtime.failures import describe
from rankwise.train._gradients import tree
from rankwise.train._gradients.group import DefaultGroup, pack
from rankwise.train._gradients.partial_sums import IrregularSums, MicrobatchRunner

# Whether the rank failed, whether it has irregular sums, and the size of those once packed.
_HEADER = struct.Struct("<??6xQ")


class StepSummary(NamedTuple):
    mean_loss: float
    used: set[int]
    irregular: IrregularSums


def share_failure(group: DefaultGroup, runner: MicrobatchRunner, error: Exception) -> None:
    """Takes the place of `summarise`, so that no rank waits and the group stays usable."""
    _gather_records(group, runner, _HEADER.pack(True, False, 0))
    group.gather(f"microbatch {runner.index} raised {type(error).__name__}: {describe(error)}")


def summarise(
    group: DefaultGroup, runner: MicrobatchRunner, sums: list[IrregularSums]
) -> StepSummary:
    count, parameters = len(runner.microbatches), len(runner.parts.parameters)
    has_irregular = any(each.gradients or each.buffers for each in sums)
    packed = pack(sums) if group.size > 1 else b""
    used = bytes(index in runner.used for index in range(parameters))
    losses = torch.stack([loss.cpu() for loss in runner.losses]).tolist() if sums else []
    header = _HEADER.pack(False, has_irregular, len(packed))
    records = _gather_records(group, runner, header + used + numpy.array(losses, "<f8").tobytes())

    failed, irregular, sizes = zip(*map(_HEADER.unpack_from, records), strict=True)
    if any(failed):
        rank = failed.index(True)
        raise PeerLostError(f"rank {rank} left the step: {group.gather(None)[rank]}", rank)
    total = IrregularSums()
    if any(irregular):
        by_rank = group.gather_packed(packed, list(sizes)) if packed else [sums]
        by_node = {
            node: each
            for nodes, theirs in zip(tree.subtrees_by_rank(count, group.size), by_rank, strict=True)
            for node, each in zip(nodes, theirs, strict=True)
        }
        total = tree.fold(range(count), by_node, IrregularSums.merge)
    flags = [numpy.frombuffer(each, bool, parameters, _HEADER.size) for each in records]
    all_losses = [
        loss
        for record, share in zip(records, tree.shares(range(count), group.size), strict=True)
        for loss in struct.unpack_from(f"<{len(share)}d", record, _HEADER.size + parameters)
    ]
    anywhere = set(numpy.flatnonzero(numpy.any(flags, axis=0)).tolist())
    return StepSummary(sum(all_losses) / count, anywhere, total)


def _gather_records(group: DefaultGroup, runner: MicrobatchRunner, mine: bytes) -> list[bytearray]:
    """A record is a header, a flag for each parameter that was used, and the rank's losses."""
    most = -(-len(runner.microbatches) // group.size)
    return group.gather_bytes(mine, _HEADER.size + len(runner.parts.parameters) + 8 * most)
