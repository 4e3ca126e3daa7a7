"""What the ranks tell each other once they have run their microbatches, bar the dense sums."""

import operator
from typing import NamedTuple

import torch

from rankwise.comm import PeerLostError
from rankwise.train._gradients import tree
from rankwise.train._gradients.partial_sums import IrregularSums, MicrobatchRunner


class RankSums(NamedTuple):
    """`losses` and `irregular` have an item for each of the rank's subtrees."""

    losses: list[float]
    used: int  # a bit for each parameter with a dense gradient
    irregular: list[IrregularSums]

    @classmethod
    def of(cls, runner: MicrobatchRunner, irregular: dict[range, IrregularSums]) -> "RankSums":
        values = torch.stack(list(runner.losses.values())).tolist() if runner.losses else []
        leaves = {range(i, i + 1): each for i, each in zip(runner.losses, values, strict=True)}
        losses = [tree.fold(node, leaves, operator.add) for node in irregular]
        return cls(losses, sum(1 << index for index in runner.used), list(irregular.values()))


class StepSummary(NamedTuple):
    mean_loss: float
    used: int
    irregular: IrregularSums


def summarise(count: int, by_rank: list[RankSums | str]) -> StepSummary:
    """A rank that failed has sent the reason."""
    used = 0
    losses: dict[range, float] = {}
    irregular: dict[range, IrregularSums] = {}
    for rank, nodes in enumerate(tree.subtrees_by_rank(count, len(by_rank))):
        if isinstance(sums := by_rank[rank], str):
            raise PeerLostError(f"rank {rank} left the step: {sums}", rank)
        used |= sums.used
        losses.update(zip(nodes, sums.losses, strict=True))
        irregular.update(zip(nodes, sums.irregular, strict=True))
    mean_loss = tree.fold(range(count), losses, operator.add) / count
    return StepSummary(mean_loss, used, tree.fold(range(count), irregular, IrregularSums.merge))
