"""Who holds each block of the KV cache, and which full blocks can be found again by content."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class BlockPool:
    def __init__(self, count: int) -> None:
        self.count = count
        self.holders: Counter[int] = Counter()
        # A stack, so that the same few blocks are reused and the rest never take memory.
        self._blank = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and not held, stalest first
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def take(self, count: int) -> list[int]:
        """Blocks to write to."""
        blocks = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        self.holders.update(blocks)
        return blocks

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._by_digest[self._digests.pop(block)]
        return block

    def publish(self, block: int, digest: bytes) -> None:
        """`digest` stands for the block's tokens and all before them."""
        if self._by_digest.setdefault(digest, block) == block:
            self._digests[block] = digest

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
            self._idle.pop(block, None)
        self.holders.update(blocks)

    def give_back(self, blocks: list[int]) -> None:
        # Last first, so that a prefix outlasts what follows it.
        for block in reversed(blocks):
            self.holders[block] -= 1
            if self.holders[block] == 0:
                del self.holders[block]
                if block in self._digests:
                    self._idle[block] = None
                else:
                    self._blank.append(block)
