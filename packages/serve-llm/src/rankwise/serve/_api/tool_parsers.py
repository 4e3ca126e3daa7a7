"""Finding tool calls in a stream of text.

A call is emitted once it is complete. Anything that is not a call of one of the request's tools is
emitted as text. So nothing is ever retracted, and a truncated response loses nothing.
"""

import ast
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from rankwise.serve._reasoning import tag_start_at_end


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

    def _text_before(self, tag: str, is_last: bool) -> str | None:
        """Releases what certainly comes before the next tag, less the whitespace beside a call."""
        held = self._held
        if tag in held:
            return self._release(len(held.partition(tag)[0].rstrip()))
        if is_last:
            return None if self._has_called and held.isspace() else self._release(len(held))
        return self._release(len(held[: len(held) - tag_start_at_end(held, tag)].rstrip()))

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
        return self._text_before(self._OPEN, is_last)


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


class _ListParser(ToolParser):
    """For formats in which several calls are complete only together."""

    _ready: tuple[ParsedToolCall, ...] = ()

    def _next(self, is_last: bool) -> str | ParsedToolCall | None:
        text = None if self._ready else self._read(is_last)
        if not self._ready:
            return text
        call, self._ready = self._ready[0], self._ready[1:]
        return call

    @abstractmethod
    def _read(self, is_last: bool) -> str | None:
        """Returns text, or has `_take` find calls."""

    def _take(self, values: list[Any], rest: str) -> bool:
        """All or none, since half of a list is neither calls nor text."""
        calls = tuple(filter(None, map(self._call, values)))
        if calls and len(calls) == len(values):
            self._ready, self._held = calls, rest
        return bool(self._ready)


class MistralParser(_ListParser):
    """`[TOOL_CALLS][{"name": ..., "arguments": ...}]` or, in newer models, `[TOOL_CALLS]f{...}`."""

    _TAG = "[TOOL_CALLS]"
    _NAME = re.compile(r"([^\s{\[]+)\s*(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*")
    needs_special_tokens = True

    def _read(self, is_last: bool) -> str | None:
        if not self._held.lstrip().startswith(self._TAG):
            return self._text_before(self._TAG, is_last)
        before, tag, start = self._held.partition(self._TAG)
        name = self._NAME.match(start := start.lstrip())
        value, rest = _leading_json(start[name.end() :] if name else start)
        if name:
            value = {"name": name[1], "arguments": value}
        if self._take(value if isinstance(value, list) else [value], rest) or not is_last:
            return None
        return self._release(len(before + tag))


class PythonicParser(_ListParser):
    """A list such as `[f(a=1), g()]` at the start of the text. It is parsed, and never run."""

    _OPEN, _CLOSE = "<|python_start|>", "<|python_end|>"
    _UNFINISHED = re.compile(r"\[\s*([\w.-]*)\s*(\(|\Z)")
    _LIST_END = re.compile(r"\)[\s,]*\]")
    _is_text = False
    _searched = 0  # how much of the held text is known to end no list

    def _read(self, is_last: bool) -> str | None:
        if not self._is_text:
            start = self._held.lstrip().removeprefix(self._CLOSE).lstrip()
            start = start.removeprefix(self._OPEN).lstrip()
            opening = self._UNFINISHED.match(start)
            is_list = opening is not None and (not opening[2] or opening[1] in self._tool_names)
            for end in self._LIST_END.finditer(start, self._searched) if is_list else ():
                self._searched = end.end()
                if self._take(_python_calls(start[: end.end()]), start[end.end() :]):
                    self._searched = 0
                    return None
            may_be_tag = self._OPEN.startswith(start) or self._CLOSE.startswith(start)
            if ((is_list or may_be_tag) and not is_last) or (self._has_called and not start):
                return None
            self._is_text = True
        return self._release(len(self._held))


class _JsonWords(ast.NodeTransformer):
    """Models mix JSON's constants into their Python."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(json.loads(node.id))


def _python_calls(source: str) -> list[Any]:
    """None of them, unless all are calls with literal keyword arguments."""
    try:
        tree = ast.parse(source, mode="eval").body
        return list(map(_python_call, tree.elts)) if isinstance(tree, ast.List) else []
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return []


def _python_call(node: ast.expr) -> dict[str, Any]:
    start = ""
    if isinstance(node, ast.BinOp):  # a name with hyphens reads as a subtraction
        start, node = ast.unparse(node.left).replace(" ", "") + "-", node.right
    if not isinstance(node, ast.Call) or node.args or not all(x.arg for x in node.keywords):
        raise ValueError("not a call with keywords")
    arguments = {x.arg: ast.literal_eval(_JsonWords().visit(x.value)) for x in node.keywords}
    json.dumps(arguments)  # which refuses bytes and sets
    return {"name": start + ast.unparse(node.func), "arguments": arguments}


PARSERS: dict[str, type[ToolParser]] = {
    "hermes": HermesParser,
    "llama3_json": JsonParser,
    "mistral": MistralParser,
    "pythonic": PythonicParser,
    "llama4_pythonic": PythonicParser,
}
