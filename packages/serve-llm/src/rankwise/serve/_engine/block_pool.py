"""The KV cache's blocks: their reference counts, and the prefix cache of full blocks."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class BlockPool:
    def __init__(self, count: int) -> None:
        self.count = count
        self.touched = 0  # how many have ever been in use
        self.ref_counts: Counter[int] = Counter()
        # A stack, so that the same few blocks are reused and the rest never take memory.
        self._empty = list(reversed(range(count)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached and unused, oldest first
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def allocate(self, count: int) -> list[int]:
        blocks = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        self.touched = max(self.touched, self.count - len(self._empty))
        self.ref_counts.update(blocks)
        return blocks

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._by_digest[self._digests.pop(block)]
        return block

    def publish(self, block: int, digest: bytes) -> None:
        """Adds a full block to the prefix cache. `digest` covers all tokens up to its end."""
        if self._by_digest.setdefault(digest, block) == block:
            self._digests[block] = digest

    def has(self, digest: bytes) -> bool:
        return digest in self._by_digest

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix."""
        blocks = []
        for digest in digests:
            if (block := self._by_digest.get(digest)) is None:
                break
            blocks.append(block)
        return blocks

    def share(self, blocks: list[int]) -> None:
        for block in blocks:
            self._evictable.pop(block, None)
        self.ref_counts.update(blocks)

    def release(self, blocks: list[int]) -> None:
        # Last first, so that a prefix outlasts what follows it.
        for block in reversed(blocks):
            self.ref_counts[block] -= 1
            if self.ref_counts[block] == 0:
                del self.ref_counts[block]
                if block in self._digests:
                    self._evictable[block] = None
                else:
                    self._empty.append(block)
