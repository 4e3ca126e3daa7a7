"""Showing an answer as it comes: the text on standard output, the thinking on standard error."""

import os
import sys

from rankwise.serve._cli.client.chunks import StreamPiece
from rankwise.serve._cli.terminal import printable
from rankwise.serve._log import best_effort


class AnswerDisplay:
    def __init__(self) -> None:
        self._aside = best_effort(sys.stderr)
        self._dims = self._aside.isatty() and not os.environ.get("NO_COLOR")
        self._is_thinking = self._has_text = False

    def show(self, piece: StreamPiece) -> None:
        if piece.thinking:
            self._show_aside(("" if self._is_thinking else "<think>\n") + piece.thinking)
            self._is_thinking = True
        if piece.text:
            self._end_thinking()
            self._has_text = True
            print(printable(piece.text), end="", flush=True)

    def end(self, is_whole: bool) -> None:
        self._end_thinking()
        if self._has_text or is_whole:
            print(flush=True)

    def _end_thinking(self) -> None:
        if self._is_thinking:
            self._show_aside("\n</think>\n")
            self._is_thinking = False

    def _show_aside(self, text: str) -> None:
        text = printable(text)
        print(f"\x1b[2m{text}\x1b[0m" if self._dims else text, end="", file=self._aside, flush=True)


def speed_line(first_token: float | None, seconds: float, tokens: int | None) -> str:
    parts = [] if first_token is None else [f"TTFT: {first_token * 1000:.2f} ms"]
    if tokens is None:
        return ", ".join([*parts, f"{seconds:.2f} s in all; the server counted no tokens"])
    speed = f"TPS: {tokens / seconds:.2f} tokens/s ({tokens} tokens in {seconds:.2f} s)"
    return ", ".join([*parts, speed])
