"""Reading the events of a streamed completion or chat."""

import json
import re
from dataclasses import dataclass
from typing import Any

import msgspec

from rankwise.comm import RankwiseError
from rankwise.serve._cli.terminal import printable
from rankwise.serve._errors import reason_of

STREAM_FIELDS = {"stream": True, "stream_options": {"include_usage": True}}


class CallError(RankwiseError):
    """A request to a server failed. The message is one line, and safe to print."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(reason_of(without_password(message))))


def without_password(text: str) -> str:
    return re.sub(r"(?<![^\s/])[^\s/:]*:[^\s/]*@", "", text)


class TokenCounts(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: TokenCounts | None = None
    error: Any = None
    object: str | None = None


@dataclass(frozen=True)
class StreamPiece:
    text: str = ""
    thinking: str = ""
    has_token: bool = False  # not so for a role, a finish reason or the usage alone


class ChunkReader:
    """Follows one stream."""

    def __init__(self) -> None:
        self.usage = TokenCounts()
        self.finish_reason: str | None = None
        self._is_done = False

    def read(self, data: str) -> StreamPiece | None:
        """Returns None for an event that has no choice."""
        if data.strip() in ("", "[DONE]"):
            self._is_done |= bool(data.strip())
            return None
        try:
            event = msgspec.json.decode(data, type=_Event)
        except (msgspec.DecodeError, RecursionError) as error:
            raise CallError(f"the stream is not in OpenAI's format: {error}") from None
        if event.error or event.object == "error":
            raise CallError(f"the server gave up: {error_message(data)}")
        self.usage = event.usage or self.usage
        if not event.choices:
            return None
        choice = event.choices[0]
        self.finish_reason = choice.finish_reason or self.finish_reason
        delta = choice.delta or _Delta()
        text = choice.text or delta.content or ""
        thinking = delta.reasoning or delta.reasoning_content or ""
        # A special token, or part of a character, has no text.
        is_textless = choice.text == "" and not choice.finish_reason
        return StreamPiece(
            text, thinking, bool(text or thinking or delta.tool_calls or is_textless)
        )

    def check_whole(self) -> None:
        if not (self._is_done or self.finish_reason):
            raise CallError("the stream ended before the answer did; see the server's log")


def error_message(body: str) -> str:
    """The message in any of the usual shapes of an error, or else the body's start."""
    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError):
        parsed = None
    match parsed:
        case {"error": {"message": str(text)} | str(text)} | {"message": str(text)}:
            return text
        case {"detail": str(text)}:
            return text
    return body[:200]
