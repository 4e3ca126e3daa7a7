"""Finding tool calls in a stream of text.

A call is emitted once it is complete. Anything that is not a call of one of the request's tools is
emitted as text. So nothing is ever retracted, and a truncated response loses nothing.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ParsedToolCall:
    name: str
    arguments: str  # JSON


Found = list[str | ParsedToolCall]


class ToolParser(ABC):
    needs_special_tokens = False

    def __init__(self, tool_names: Collection[str]) -> None:
        self._tool_names = tool_names
        self._held = ""
        self._has_called = False

    def push(self, text: str, is_last: bool) -> Found:
        self._held += text
        found: Found = []
        while piece := self._next(is_last):
            found.append(piece)
            self._has_called |= isinstance(piece, ParsedToolCall)
        return found

    @abstractmethod
    def _next(self, is_last: bool) -> str | ParsedToolCall | None:
        """Removes and returns the start of the held text, once it is known to be text or a call."""

    def _release(self, length: int) -> str:
        text, self._held = self._held[:length], self._held[length:]
        return text

    def _call(self, value: Any) -> ParsedToolCall | None:
        name = value.get("name") if isinstance(value, dict) else None
        if not isinstance(name, str) or name not in self._tool_names:
            return None
        arguments = value.get("arguments", value.get("parameters", {}))
        if not isinstance(arguments, dict):
            return None
        # A lone surrogate stays escaped, or no client could encode it to send it back.
        text = json.dumps(arguments, ensure_ascii=False)
        return ParsedToolCall(name, text.encode(errors="backslashreplace").decode())


def _leading_json(text: str) -> tuple[Any, str]:
    """The value that the text starts with, and the rest. None while there is no whole value."""
    try:
        value, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return None, text
    return value, text[end:]


class HermesParser(ToolParser):
    """`<tool_call>{"name": ..., "arguments": ...}</tool_call>`, anywhere in the text."""

    _OPEN, _CLOSE = "<tool_call>", "</tool_call>"
    needs_special_tokens = True  # some models have the tags as special tokens

    def _next(self, is_last: bool) -> str | ParsedToolCall | None:
        held = self._held
        if held.lstrip().startswith(self._OPEN):
            value, rest = _leading_json(held.partition(self._OPEN)[2].lstrip())
            call, rest = self._call(value), rest.lstrip()
            if call and (
                rest.startswith(self._CLOSE) or (is_last and self._CLOSE.startswith(rest))
            ):
                self._held = rest[len(self._CLOSE) :]
                return call
            # Wait for the stream's end: a closing tag may be inside an unfinished JSON string.
            return self._release(held.index(self._OPEN) + len(self._OPEN)) if is_last else None
        if self._OPEN in held:
            return self._release(len(held.partition(self._OPEN)[0].rstrip()))
        if is_last:
            return None if self._has_called and held.isspace() else self._release(len(held))
        start = held.rfind("<")
        certain = held[:start] if start >= 0 and self._OPEN.startswith(held[start:]) else held
        return self._release(len(certain.rstrip()))  # whitespace beside a call is not content


class JsonParser(ToolParser):
    """Nothing but objects like `{"name": ..., "parameters": ...}`, bare or in an array."""

    _TAG, _BETWEEN = "<|python_tag|>", " \t\r\n;,[]"
    _is_text = False

    def _next(self, is_last: bool) -> str | ParsedToolCall | None:
        if not self._is_text:
            start = self._held.lstrip().removeprefix(self._TAG).lstrip(self._BETWEEN)
            value, rest = _leading_json(start) if start.startswith("{") else (None, start)
            if call := self._call(value):
                self._held = rest
                return call
            may_become_one = self._TAG.startswith(start) or (start[0] == "{" and value is None)
            if (may_become_one and not is_last) or (self._has_called and not start):
                return None
            self._is_text = True
        return self._release(len(self._held))


PARSERS: dict[str, type[ToolParser]] = {"hermes": HermesParser, "llama3_json": JsonParser}
