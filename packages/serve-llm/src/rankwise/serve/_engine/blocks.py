"""Which blocks of the KV cache are free."""


class BlockPool:
    def __init__(self, count: int) -> None:
        # A stack, so that the same few blocks are reused and the rest never take memory.
        self._free = list(reversed(range(count)))

    def __len__(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def give_back(self, blocks: list[int]) -> None:
        self._free += reversed(blocks)
