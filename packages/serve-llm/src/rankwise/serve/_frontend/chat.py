"""From messages as clients send them to messages as chat templates expect them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from rankwise.serve._errors import RequestError

Conversation = Sequence[Mapping[str, Any]]


def for_template(messages: Conversation) -> list[dict[str, Any]]:
    if not messages or not all(isinstance(m, Mapping) and "role" in m for m in messages):
        raise RequestError("messages must be one or more objects with a role", "messages")
    return [_message(message) for message in messages]


def _message(message: Mapping[str, Any]) -> dict[str, Any]:
    plain = {name: value for name, value in message.items() if value not in (None, [])}
    plain["content"] = _text(message.get("content"))
    if plain["role"] == "developer":  # OpenAI's newer name for it, which templates don't know
        plain["role"] = "system"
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
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise RequestError(
            f"messages has a tool call whose arguments are not JSON ({error})", "messages"
        ) from None
    return {**call, "function": {**call["function"], "arguments": parsed}}
