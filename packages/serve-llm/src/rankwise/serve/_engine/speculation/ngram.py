"""Guessing that a sequence goes on as it did after an earlier occurrence of its last tokens."""

import bisect
import itertools
from collections.abc import Iterator

from rankwise.serve._engine.speculation.acceptance import AcceptanceRates

# A match's kind is the first of these that its length doesn't pass. Longer ones are right more.
_LENGTHS = (1, 2, 3, 5, 8, 16)
_PRIORS = (0.15, 0.3, 0.45, 0.6, 0.75, 0.87, 0.95)


class NgramDrafter:
    """Of one sequence. Every new token shows whether the guess was right, even if none was sent."""

    def __init__(self, tokens: list[int], shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest
        self._text = "".join(map(chr, tokens))  # a character for each token, for `rfind`
        self._acceptance = AcceptanceRates(_PRIORS)
        self._next, self._length = longest_match(self._text, longest)

    def observe(self, token: int) -> None:
        self._text += chr(token)
        is_hit = self._length > 0 and self._text[self._next] == chr(token)
        if self._length:
            self._acceptance.record(bisect.bisect_left(_LENGTHS, self._length), is_hit)
        if is_hit:  # no other match can have become longer
            self._next, self._length = self._next + 1, self._length + 1
        else:
            self._next, self._length = longest_match(self._text, self._longest)

    def guesses(self) -> Iterator[tuple[int, float]]:
        """Each token, with its chance if those before it are right."""
        if self._length < self._shortest:
            return
        # A match that reaches the end is a loop, and is taken to go round again.
        places = itertools.cycle(range(self._next, len(self._text)))
        for length, place in enumerate(places, self._length):
            kind = bisect.bisect_left(_LENGTHS, length)
            yield ord(self._text[place]), self._acceptance.rates[kind]


def longest_match(text: str, longest: int) -> tuple[int, int]:
    """Where the latest of the longest earlier occurrences of a suffix ends, and its length."""
    end, length = len(text) - 1, 0
    while length < longest and (start := text.rfind(text[-length - 1 :], 0, end)) >= 0:
        length += 1
        end = start + length
    return end, length
