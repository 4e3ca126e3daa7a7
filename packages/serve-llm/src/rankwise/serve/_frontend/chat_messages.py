"""From messages as clients send them to messages as chat templates expect them."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rankwise.serve._errors import RequestError
from rankwise.serve._frontend.grammars import check_depth

Conversation = Sequence[Mapping[str, Any]]

# Arguments with more JSON values than this stay text: parsing them would stall every thread.
_MOST_PARTS = 2**17


def for_template(messages: Conversation) -> list[dict[str, Any]]:
    if not messages or not all(isinstance(m, Mapping) and "role" in m for m in messages):
        raise RequestError("messages must be one or more objects with a role", "messages")
    return [_message(message) for message in messages]


def fallback_forms(messages: list[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    """Rewrites of the conversation, to try if the template rejects its tool calls.

    Some templates need the arguments to be an object, and some take only one call in a message.
    """
    if any("tool_calls" in message for message in messages):
        wrapped = [_with_object_arguments(message) for message in messages]
        yield wrapped
        yield [part for message in wrapped for part in _one_call_each(message)]


def _with_object_arguments(message: dict[str, Any]) -> dict[str, Any]:
    calls = [
        call if isinstance(given, Mapping) else _with_arguments(call, {"arguments": given})
        for call in message.get("tool_calls", ())
        for given in [call["function"]["arguments"]]
    ]
    return {**message, "tool_calls": calls} if calls else message


def _one_call_each(message: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {**message, "content": "" if index else message["content"], "tool_calls": [call]}
        for index, call in enumerate(message.get("tool_calls", ()))
    ] or [message]


def _message(message: Mapping[str, Any]) -> dict[str, Any]:
    plain = {name: value for name, value in message.items() if value not in (None, [])}
    plain["content"] = _text(message.get("content"))
    if plain["role"] == "developer":  # OpenAI's newer name for it, which templates don't know
        plain["role"] = "system"
    if thought := plain.get("reasoning_content") or plain.get("reasoning"):
        plain |= {"reasoning_content": thought, "reasoning": thought}  # templates read either
    if "tool_calls" in plain:
        plain["tool_calls"] = [_call(call) for call in plain["tool_calls"]]
    return plain


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    for part in content:
        if not (isinstance(part, Mapping) and isinstance(part.get("text"), str)):
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            raise RequestError(
                f"messages can only hold parts with text, and one is of type {kind!r:.40}",
                "messages",
            )
    return "\n".join(part["text"] for part in content)


def _call(call: Mapping[str, Any]) -> dict[str, Any]:
    """Clients send the arguments as JSON text, and templates write them as JSON again."""
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str) and sum(map(arguments.count, "[{,")) <= _MOST_PARTS:
        # Arguments that are truncated, or can't be re-encoded, stay as the model's text.
        with contextlib.suppress(ValueError, RecursionError):
            parsed = json.loads(arguments)
            check_depth(parsed, "messages")
            json.dumps(parsed, ensure_ascii=False).encode()
            arguments = parsed
    return _with_arguments(call, arguments)


def _with_arguments(call: Mapping[str, Any], arguments: Any) -> dict[str, Any]:
    return {**call, "function": {**call["function"], "arguments": arguments}}
