"""Which tokens a request rules out or penalises at its next position."""

from collections import defaultdict


class BadWords:
    def __init__(self, words: list[list[int]]) -> None:
        self._endings: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *start, last in words:
            self._endings[tuple(start)].append(last)
        self._lengths = sorted({len(start) for start in self._endings})

    def banned(self, tokens: list[int], generated: int) -> list[int]:
        """The tokens that would complete a word. Only the last `generated` can be part of one."""
        starts = (tuple(tokens[len(tokens) - n :]) for n in self._lengths if n <= generated)
        return [token for start in starts for token in self._endings.get(start, ())]


class DistinctTokens:
    """Those of a sequence that grows, in the order of their first use."""

    def __init__(self) -> None:
        self._read = 0
        self._seen: set[int] = set()
        self._listed: list[int] = []

    def of(self, tokens: list[int]) -> list[int]:
        """Always the same list, which only grows."""
        new = [token for token in dict.fromkeys(tokens[self._read :]) if token not in self._seen]
        self._read = len(tokens)
        self._seen.update(new)
        self._listed += new
        return self._listed


def in_both(one: bytes | None, other: bytes | None) -> bytes | None:
    """Masks have a bit for each token, and None allows all."""
    if one is None or other is None:
        return one or other
    both = int.from_bytes(one, "little") & int.from_bytes(other, "little")
    return both.to_bytes(len(one), "little")


def permits(allowed: bytes | None, banned: list[int], token: int) -> bool:
    byte = token // 8  # a mask may end before the model's vocabulary does
    if allowed is not None and not any(x >> token % 8 & 1 for x in allowed[byte : byte + 1]):
        return False
    return token not in banned


def leaves_none(allowed: bytes | None, banned: list[int]) -> bool:
    if allowed is None:
        return False
    return not int.from_bytes(allowed, "little") & ~sum(1 << token for token in set(banned))
