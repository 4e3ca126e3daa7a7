"""Letting a model think freely before its grammar applies, and ending the thinking at a budget.

The tags are followed as text, since they may be one token or several. Masks are Python integers
here, with a bit for each token.
"""

import copy
from collections.abc import Callable

from llguidance import LLMatcher, LLTokenizer

from rankwise.serve._reasoning import CLOSE, OPEN, Thinking, tag_start_at_end


class TagTokens:
    """What each token would do to a tag. The tables are keyed by the part that is written."""

    def __init__(self, tokenizer: LLTokenizer, end_tokens: list[int]) -> None:
        size = tokenizer.vocab_size
        self.mask_bytes = -(-size // 32) * 4  # as llguidance pads them
        self.texts = [tokenizer.decode_bytes([token]).decode("latin-1") for token in range(size)]
        related = {
            token: text
            for token, text in enumerate(self.texts)
            if ">" in text or (text.strip() and (text.lstrip() in OPEN or text in CLOSE))
        }

        def masks(tag: str, holds: Callable[[str], bool]) -> dict[str, int]:
            return {
                written: sum(1 << token for token, text in related.items() if holds(written + text))
                for written in (tag[:length] for length in range(len(tag)))
            }

        self.opening = masks(OPEN, lambda text: _opens(text.lstrip()) and not _overruns(text))
        # Of tokens that begin the tag, only the longest: a model that picks "<" beside "<think>"
        # doesn't mean to think.
        starts = {t: x for t, x in related.items() if self.opening[""] >> t & 1}
        for token, text in starts.items():
            if OPEN not in text and any(x != text and x.startswith(text) for x in starts.values()):
                self.opening[""] -= 1 << token
        # A request with a grammar must get to its answer, so the thinking can't end the sequence.
        ends = sum(1 << token for token in set(end_tokens))
        self.ruled_out = {written: x | ends for written, x in masks(CLOSE, _overruns).items()}
        closing = masks(CLOSE, lambda text: CLOSE.startswith(text.rstrip("\n")))
        # The longest, so that a model with a token for the tag sees that token.
        self.closing = {
            written: max((t for t in related if mask >> t & 1), key=lambda t: len(related[t]))
            for written, mask in closing.items()
            if mask
        }


def _opens(text: str) -> bool:
    return text.startswith(OPEN) or OPEN.startswith(text)


def _overruns(text: str) -> bool:
    """Whether the answer would begin inside a token, where no grammar could check it."""
    return bool(text.partition(CLOSE)[2].strip("\n"))


class ThinkingMatcher:
    """Has the part of `LLMatcher`'s interface that a sequence uses. No mask means any token."""

    def __init__(
        self, tags: TagTokens, answer: LLMatcher | None, thinking: Thinking, budget: int | None
    ) -> None:
        self._tags, self._answer, self._thinking, self._budget = tags, answer, thinking, budget
        self._written = ""  # of the next tag
        self._fits_grammar = True  # a grammar may begin as the opening tag does

    def deep_copy(self) -> "ThinkingMatcher":
        other = copy.copy(self)
        other._answer = self._answer and self._answer.deep_copy()
        return other

    def compute_bitmask(self) -> bytes | None:
        tags, answer = self._tags, self._answer
        if self._thinking == "open" and self._budget is not None and self._budget <= 0:
            mask = 1 << tags.closing[self._written]
        elif answer is None:
            return None
        elif self._thinking == "over":
            return answer.compute_bitmask()
        elif self._thinking == "possible":
            own = answer.compute_bitmask() if self._fits_grammar else b""
            mask = int.from_bytes(own, "little") | tags.opening[self._written]
        else:
            mask = (1 << 8 * tags.mask_bytes) - 1 - tags.ruled_out[self._written]
        return mask.to_bytes(tags.mask_bytes, "little")

    def consume_token(self, token: int) -> None:
        text = self._written + self._tags.texts[token]
        if self._thinking == "open":
            self._budget = None if self._budget is None else self._budget - 1
            self._think(text)
        elif self._thinking == "possible" and _opens(text := text.lstrip()):
            self._open(token, text)
        else:
            self._thinking = "over"
            if self._answer is not None:
                self._answer.consume_token(token)

    def _open(self, token: int, text: str) -> None:
        if text.startswith(OPEN):
            if self._answer is not None:
                self._answer.reset()
            self._think(text)
        else:
            self._written = text
            if self._answer is not None and self._fits_grammar:
                self._fits_grammar = self._answer.try_consume_tokens([token]) == 1

    def _think(self, text: str) -> None:
        self._thinking = "over" if CLOSE in text else "open"
        self._written = CLOSE[: tag_start_at_end(text, CLOSE)]

    def is_error(self) -> bool:
        return self._answer is not None and self._answer.is_error()

    def get_error(self) -> str:
        return self._answer.get_error() if self._answer else ""
