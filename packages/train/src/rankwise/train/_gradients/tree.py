"""The one order in which microbatches are added, and which of them each rank computes.

A node of the tree is a range of indices. Its sum is that of its first half plus that of its
second, so it depends on the number of microbatches alone.
"""

import functools
import itertools
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def halves(node: range) -> tuple[range, range]:
    middle = (len(node) + 1) // 2
    return node[:middle], node[middle:]


def shares(indices: range, ranks: int) -> list[range]:
    """Each rank's indices. Cut along the tree where it can be, since a rank sends each subtree."""
    if ranks % 2 == 0:
        return [share for half in halves(indices) for share in shares(half, ranks // 2)]
    cuts = [-(-len(indices) * rank // ranks) for rank in range(ranks + 1)]
    return [indices[start:stop] for start, stop in itertools.pairwise(cuts)]


def subtrees(node: range, share: range) -> list[range]:
    """The largest nodes under `node` that lie wholly in `share`, in order."""
    if max(node.start, share.start) >= min(node.stop, share.stop):
        return []
    if share.start <= node.start and node.stop <= share.stop:
        return [node]
    return [subtree for half in halves(node) for subtree in subtrees(half, share)]


@functools.lru_cache(maxsize=8)
def subtrees_by_rank(count: int, ranks: int) -> list[list[range]]:
    return [subtrees(range(count), share) for share in shares(range(count), ranks)]


def fold(node: range, sums: dict[range, T], add: Callable[[T, T], T]) -> T:
    """The sum at `node`, from those of subtrees that cover it."""
    if node in sums:
        return sums[node]
    left, right = halves(node)
    return add(fold(left, sums, add), fold(right, sums, add))
