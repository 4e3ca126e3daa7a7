"""From a stream of tokens to a stream of text that never has to be taken back."""

from collections.abc import Callable

_REPLACEMENT = "\ufffd"
# A token's text depends on what precedes it, as with a leading space.
_CONTEXT_TOKENS = 4
# Past this many tokens, a replacement character is no half-finished one.
_LONGEST_CHARACTER = 8


class Detokenizer:
    def __init__(self, decode: Callable[[list[int]], str], prompt: list[int]) -> None:
        self._decode = decode
        self._context = prompt[-_CONTEXT_TOKENS:]
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        """The new text. A character that spans tokens comes out with its last."""
        self._pending.append(token)
        text = self._pending_text()
        if text.endswith(_REPLACEMENT) and len(self._pending) < _LONGEST_CHARACTER:
            return ""
        if text:
            self._context = self._pending
        self._pending = []
        return text

    def finish(self) -> str:
        """What was held back, less the character that the last token left unfinished."""
        return self._pending_text().rstrip(_REPLACEMENT) if self._pending else ""

    def _pending_text(self) -> str:
        # A prompt given as ids may end inside a character, which these tokens then complete.
        known = self._decode(self._context)
        text = self._decode(self._context + self._pending)
        return text[len(known if text.startswith(known) else known.rstrip(_REPLACEMENT)) :]


class StopFilter:
    """Holds back text that may turn out to begin a stop string."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self._held = ""
        self.has_stopped = False

    def push(self, text: str, is_last: bool) -> str:
        text, self._held = self._held + text, ""
        if found := [index for stop in self._stops if (index := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(found)]
        if is_last or not self._stops:
            return text
        risky = (
            i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops)
        )
        safe = next(risky, len(text))
        self._held = text[safe:]
        return text[:safe]
