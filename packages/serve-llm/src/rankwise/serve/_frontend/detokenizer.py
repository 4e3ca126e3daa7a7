"""Incremental detokenization and stop strings. Text that was emitted never changes."""

import codecs
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

REPLACEMENT = "\ufffd"
# A token's text depends on what precedes it: a leading space, or the start of its character.
_CONTEXT_TOKENS = 4
# A run of byte tokens is held back for this many at most, so that a stream keeps moving.
_LONGEST_RUN = 64


class TokenInfo(NamedTuple):
    data: bytes | None = None  # None if the tokenizer doesn't tell; empty if it skips the token
    is_byte: bool = False  # one of SentencePiece's <0xNN>
    is_whole: bool = False  # its text is the same whatever bytes are around it


class Detokenizer:
    """Emits decode(prompt + tokens) minus decode(prompt), piece by piece.

    The exception is a character that the last token leaves unfinished, which is dropped.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        prompt: Sequence[int],
        token_info: Callable[[int], TokenInfo] = lambda _: TokenInfo(),
        concatenates: bool = False,
    ) -> None:
        """With `concatenates`, a whole token that follows another adds just its own `data`."""
        self._decode, self._token_info, self._concatenates = decode, token_info, concatenates
        visible = (token for token in reversed(prompt) if token_info(token).data != b"")
        tail = list(itertools.islice(visible, _LONGEST_RUN + 2 * _CONTEXT_TOKENS))[::-1]
        self._context = self._context_in(tail)
        # The context's text, then the same less a trailing partial character (ids may end in one).
        # None stands for the text of a context that is one whole token, which is seldom needed.
        self._known: list[str] | None = [
            decode(self._context),
            self._whole_characters(self._context),
        ]
        self._pending: list[int] = []
        self._released = 0
        self.held = ""  # the whole characters of an open run of byte tokens
        self.offset = 0  # where the last token begins, in all the text so far

    def push(self, token: int | None) -> str:
        """The new text. None stands for a token that is not to be shown."""
        self.offset = self._released + len(self.held)
        if token is None or (info := self._token_info(token)).data == b"":
            return ""
        if info.is_whole and info.data and self._concatenates and self._known is None:
            text, self._context[0] = info.data.decode(), token
            self._released += len(text)
            return text
        self._known = self._known or [self._decode(self._context)]
        self._pending.append(token)
        if info.is_whole:
            text, self.held = self._pending_text(), ""
            self._released += len(text)
            if REPLACEMENT in text and info.data:  # earlier bytes may have just gone bad
                self.offset = max(self.offset, self._released - len(info.data.decode()))
            self._context, self._pending, self._known = [token], [], None
            return text
        self.held = self._pending_text()
        # One bad byte turns its whole run into replacement characters, so a run waits for its end.
        if info.is_byte and len(self._pending) < _LONGEST_RUN:
            return ""
        return self.finish()

    def finish(self) -> str:
        """Releases the text that was held back."""
        text, self.held = self.held, ""
        if text:
            self._released += len(text)
            self._context, self._pending = self._context_in(self._context + self._pending), []
            self._known = [self._whole_characters(self._context)]
        return text

    def _pending_text(self) -> str:
        text = self._whole_characters(self._context + self._pending)
        for known in self._known or ():
            if text.startswith(known):
                return text[len(known) :]
        # These bytes invalidate a run of byte tokens whose start was already emitted.
        return self._whole_characters(self._pending)

    def _context_in(self, tokens: list[int]) -> list[int]:
        """The last few tokens, plus any trailing byte run. A long run is cut between characters."""
        start = len(tokens)
        while start and (info := self._token_info(tokens[start - 1])).is_byte:
            start -= 1
            if len(tokens) - start >= _LONGEST_RUN and not _continues(info):
                return tokens[start:]
        return tokens[max(start - _CONTEXT_TOKENS, 0) :]

    def _whole_characters(self, tokens: list[int]) -> str:
        text = self._decode(tokens)
        if not text.endswith(REPLACEMENT):
            return text
        last = [self._token_info(token) for token in tokens[-_CONTEXT_TOKENS:]]
        if last[-1].data is None:
            return text[:-1]
        if not (count := _unfinished_bytes(b"".join(each.data or b" " for each in last))):
            return text
        return self._decode(tokens[:-count]) if last[-1].is_byte else text[:-1]


def _continues(byte: TokenInfo) -> bool:
    return byte.data is not None and 0x80 <= byte.data[0] < 0xC0


def _unfinished_bytes(data: bytes) -> int:
    """How many trailing bytes form an incomplete character."""
    tail = data[codecs.utf_8_decode(data, "replace", False)[1] :]
    # Python also waits for the rest of a surrogate, which is no character.
    return len(tail) if tail.decode(errors="replace") == REPLACEMENT else 0


class StopFilter:
    """Holds back text that may turn out to begin a stop string."""

    def __init__(self, stops: list[str], keeps_stop: bool = False) -> None:
        self._stops, self._keeps_stop = stops, keeps_stop
        self._held = ""
        self.found: str | None = None

    def would_stop(self, text: str) -> bool:
        return any(stop in self._held + text for stop in self._stops)

    def push(self, text: str, is_last: bool) -> str:
        text, self._held = self._held + text, ""
        if found := [(index, stop) for stop in self._stops if (index := text.find(stop)) >= 0]:
            index, self.found = min(found)
            return text[:index] + (self.found if self._keeps_stop else "")
        if is_last or not self._stops:
            return text
        risky = (
            i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops)
        )
        safe = next(risky, len(text))
        self._held = text[safe:]
        return text[:safe]
