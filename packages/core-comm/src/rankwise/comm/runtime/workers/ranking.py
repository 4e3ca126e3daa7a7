"""Which workers get which world ranks, when the group changes."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

W = TypeVar("W")


def keep_ranks(survivors: Mapping[int, W], newcomers: Sequence[W], max_size: int) -> list[W]:
    """The workers by rank. Each survivor keeps its rank, unless the world shrinks below it."""
    size = min(max_size, len(survivors) + len(newcomers))
    displaced = [survivors[rank] for rank in sorted(survivors) if rank >= size]
    others = iter([*displaced, *newcomers])
    return [survivors[rank] if rank in survivors else next(others) for rank in range(size)]
