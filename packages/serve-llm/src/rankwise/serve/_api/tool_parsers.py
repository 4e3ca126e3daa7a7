"""Finding tool calls in a stream of text.

A call comes out whole, once it is complete. What turns out to be no call of an offered tool comes
out as text. So nothing is ever taken back, and an answer that is cut short loses nothing.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # JSON


Found = list[str | Call]


class ToolParser(ABC):
    needs_special_tokens = False

    def __init__(self, offered: Collection[str]) -> None:
        self._offered = offered
        self._held = ""
        self._has_called = False

    def push(self, text: str, is_last: bool) -> Found:
        self._held += text
        found: Found = []
        while piece := self._next(is_last):
            found.append(piece)
            self._has_called |= isinstance(piece, Call)
        return found

    @abstractmethod
    def _next(self, is_last: bool) -> str | Call | None:
        """Takes from the held text whatever is certain by now."""

    def _release(self, length: int) -> str:
        text, self._held = self._held[:length], self._held[length:]
        return text

    def _call(self, value: Any) -> Call | None:
        name = value.get("name") if isinstance(value, dict) else None
        if not isinstance(name, str) or name not in self._offered:
            return None
        arguments = value.get("arguments", value.get("parameters", {}))
        if not isinstance(arguments, dict):
            return None
        # Half a surrogate pair stays an escape, or no client could encode it to send it back.
        text = json.dumps(arguments, ensure_ascii=False)
        return Call(name, text.encode(errors="backslashreplace").decode())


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

    def _next(self, is_last: bool) -> str | Call | None:
        held = self._held
        if held.lstrip().startswith(self._OPEN):
            value, rest = _leading_json(held.partition(self._OPEN)[2].lstrip())
            call, rest = self._call(value), rest.lstrip()
            if call and (
                rest.startswith(self._CLOSE) or (is_last and self._CLOSE.startswith(rest))
            ):
                self._held = rest[len(self._CLOSE) :]
                return call
            # Only the end can tell bad JSON from JSON that has the closing tag in a string.
            return self._release(held.index(self._OPEN) + len(self._OPEN)) if is_last else None
        if self._OPEN in held:
            return self._release(len(held.partition(self._OPEN)[0].rstrip()))
        if is_last:
            return None if self._has_called and held.isspace() else self._release(len(held))
        start = held.rfind("<")
        certain = held[:start] if start >= 0 and self._OPEN.startswith(held[start:]) else held
        return self._release(len(certain.rstrip()))  # space beside a call is no content


class JsonParser(ToolParser):
    """Nothing but objects like `{"name": ..., "parameters": ...}`, bare or in an array."""

    _TAG, _BETWEEN = "<|python_tag|>", " \t\r\n;,[]"
    _is_text = False

    def _next(self, is_last: bool) -> str | Call | None:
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
