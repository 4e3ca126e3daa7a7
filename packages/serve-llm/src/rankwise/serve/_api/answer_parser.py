"""Splitting an assistant's text, as it comes, into thinking, content and tool calls."""

import random
import string
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rankwise.serve._api.tool_parsers import ToolParser
from rankwise.serve._frontend.output_processor import Delta
from rankwise.serve._reasoning import CLOSE, OPEN, Thinking, tag_start_at_end


class AnswerPart(NamedTuple):
    """A "call" begins a call, and "arguments" continues the last one."""

    kind: Literal["thinking", "text", "call", "arguments"]
    text: str
    name: str = ""
    call_id: str = ""


@dataclass(frozen=True)
class AnswerForm:
    """What to look for in the text."""

    thinking: Thinking = "over"
    shows_thinking: bool = True
    tool_parser: type[ToolParser] | None = None
    tool_names: frozenset[str] = field(default_factory=frozenset)
    forced_tool: str | None = None  # the whole answer is its arguments
    has_one_call_at_most: bool = False


class ThinkingSplitter:
    """The tags are dropped, and so are the blank lines between the thinking and the answer."""

    def __init__(self, thinking: Thinking) -> None:
        self.thinking = thinking
        self._may_open, self._follows_thinking = thinking != "over", False
        self._held = ""

    def push(self, text: str, is_last: bool) -> tuple[str, str]:
        """The new thinking, and the new answer."""
        text, self._held, thought = self._held + text, "", ""
        if self._may_open:
            start = text.lstrip()
            if start.startswith(OPEN):
                text, self.thinking = start.removeprefix(OPEN), "open"
            elif OPEN.startswith(start) and not is_last:
                self._held = text
                return "", ""
            elif self.thinking == "possible":
                self.thinking = "over"
            self._may_open = False
        if self.thinking == "open":
            thought, tag, text = text.partition(CLOSE)
            if not tag:
                end = len(thought) - (0 if is_last else tag_start_at_end(thought, CLOSE))
                self._held = thought[end:]
                return thought[:end], ""
            self.thinking, self._follows_thinking = "over", True
        if self._follows_thinking:
            text = text.lstrip("\n")
            self._follows_thinking = not text
        return thought, text


class AnswerParser:
    """For one choice."""

    def __init__(self, form: AnswerForm) -> None:
        self._form, self._splitter = form, ThinkingSplitter(form.thinking)
        self._tools = form.tool_parser(form.tool_names) if form.tool_parser else None
        self.calls = self.thinking_tokens = 0
        self._is_plain = form.thinking == "over" and not self._tools and form.forced_tool is None

    def push(self, delta: Delta) -> list[AnswerPart]:
        if self._is_plain:
            return [AnswerPart("text", delta.text)] if delta.text else []
        splitter, is_last = self._splitter, bool(delta.finish_reason)
        was_thinking = splitter.thinking == "open"
        thought, text = splitter.push(delta.text, is_last)
        self.thinking_tokens += was_thinking or bool(thought) or splitter.thinking == "open"
        parts = [AnswerPart("thinking", thought)] if thought and self._form.shows_thinking else []
        if self._form.forced_tool is not None:
            if text and self.calls:
                parts.append(AnswerPart("arguments", text))
            elif text:
                parts.append(self._call(self._form.forced_tool, text))
            return parts
        for found in self._tools.push(text, is_last) if self._tools else filter(None, [text]):
            if isinstance(found, str):
                parts.append(AnswerPart("text", found))
            elif not (self._form.has_one_call_at_most and self.calls):
                parts.append(self._call(found.name, found.arguments))
        return parts

    def _call(self, name: str, arguments: str) -> AnswerPart:
        self.calls += 1
        # Mistral's chat templates accept only ids of nine letters or digits.
        letters = random.SystemRandom().choices(string.ascii_letters + string.digits, k=9)
        return AnswerPart("call", arguments, name, "".join(letters))
