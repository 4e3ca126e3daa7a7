"""Giving sequences their blocks of the KV cache, and taking back those that leave a window.

Layers that slide and layers that don't need different blocks. So each kind has a pool, and a
sequence has a table for each pool.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from rankwise.serve._engine.block_pool import BlockPool
from rankwise.serve._step import BLOCK_TOKENS, blocks_for


@dataclass(frozen=True)
class PoolShape:
    blocks: int
    window: int | None = None


@dataclass
class BlockTable:
    blocks: list[int] = field(default_factory=list)  # by position; it only grows, or is replaced
    first_held: int = 0  # those before it are only placeholders

    @property
    def held(self) -> list[int]:
        return self.blocks[self.first_held :]


def most_window_blocks(window: int, step_tokens: int, length: int) -> int:
    """The most that one sequence holds in a sliding pool: what one chunk's tokens see."""
    return min(blocks_for(length), blocks_for(window - 1 + step_tokens) + 1)


class KvCacheManager:
    def __init__(self, shapes: list[PoolShape], step_tokens: int) -> None:
        self.pools = [BlockPool(shape.blocks) for shape in shapes]
        self._windows, self._step_tokens = [shape.window for shape in shapes], step_tokens

    @property
    def usage(self) -> float:
        return max(1 - pool.num_free / pool.count for pool in self.pools)

    @property
    def free_blocks(self) -> int:
        """In the fullest pool."""
        return min(pool.num_free for pool in self.pools)

    def _wanted(self, scheduled: int, length: int) -> Iterator[tuple[BlockPool, range]]:
        """The blocks of each pool that a sequence should hold before its next chunk."""
        for pool, window in zip(self.pools, self._windows, strict=True):
            if window is None:
                yield pool, range(blocks_for(length))
            else:
                end = min(length, scheduled + self._step_tokens)
                yield pool, range(_first_seen(scheduled, window), blocks_for(end))

    def admit(
        self, digests: list[bytes], length: int, spare: int
    ) -> tuple[list[BlockTable], int] | None:
        """A sequence's tables and its count of cached tokens, if `spare` blocks are then left."""
        hits = self._cached_blocks(digests)
        wanted = list(self._wanted(hits * BLOCK_TOKENS, length))
        cached = [pool.find(digests[span.start : hits]) for pool, span in wanted]
        for (pool, span), shared, window in zip(wanted, cached, self._windows, strict=True):
            # Room for its first chunk alone would let a long prompt preempt itself, over and over.
            peak = blocks_for(length) - span.start
            if window is not None:
                peak = min(peak, most_window_blocks(window, self._step_tokens, length))
            needed = peak - sum(block in pool.ref_counts for block in shared)
            if needed + spare > pool.num_free:
                return None
        tables = []
        for (pool, span), shared in zip(wanted, cached, strict=True):
            pool.share(shared)
            blocks = [0] * span.start + shared + pool.allocate(len(span) - len(shared))
            tables.append(BlockTable(blocks, span.start))
        return tables, hits * BLOCK_TOKENS

    def _cached_blocks(self, digests: list[bytes]) -> int:
        """The longest prefix for which every pool has all that the token after it sees."""
        longest, runs = 0, [0] * len(self.pools)  # where each pool's latest run of hits began
        for index, digest in enumerate(digests):
            for number, pool in enumerate(self.pools):
                if not pool.has(digest):
                    if self._windows[number] is None:
                        return longest
                    runs[number] = index + 1
            seen = (_first_seen((index + 1) * BLOCK_TOKENS, window) for window in self._windows)
            if all(run <= first for run, first in zip(runs, seen, strict=True)):
                longest = index + 1
        return longest

    def advance(self, tables: list[BlockTable], scheduled: int, length: int) -> bool:
        """Frees the blocks that the next chunk won't see, and adds those that it will fill.

        False if a pool has too few. Only earlier steps read a freed block, so it can be reused now.
        """
        for table, (pool, span) in zip(tables, self._wanted(scheduled, length), strict=True):
            if table.first_held < span.start:
                pool.release(table.blocks[table.first_held : span.start])
                table.first_held = span.start
            if (missing := span.stop - len(table.blocks)) > pool.num_free:
                return False
            if missing > 0:
                table.blocks += pool.allocate(missing)
        return True

    def publish(self, tables: list[BlockTable], index: int, digest: bytes) -> None:
        for table, pool in zip(tables, self.pools, strict=True):
            pool.publish(table.blocks[index], digest)

    def clear(self, tables: list[BlockTable]) -> None:
        for table, pool in zip(tables, self.pools, strict=False):
            pool.release(table.held)
            table.blocks, table.first_held = [], 0


def _first_seen(position: int, window: int | None) -> int:
    """The first block that the token at `position` attends to."""
    return 0 if window is None else max(0, position + 1 - window) // BLOCK_TOKENS
