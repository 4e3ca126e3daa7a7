"""The responses of /v1/messages."""

import json
from collections.abc import Iterator

import pydantic_core

from rankwise.serve._api.anthropic.schema import MessagesRequest
from rankwise.serve._api.blocks import AnswerBlock, BlocksFormatter
from rankwise.serve._api.errors import ApiError
from rankwise.serve._api.fields import Json
from rankwise.serve._api.openai.chat_input import translated_input
from rankwise.serve._api.options import ApiOptions
from rankwise.serve._frontend.service import Service

_NAMES = {
    "stop": "stop_sequences",
    "response_format": "output_config",
    "thinking_token_budget": "thinking.budget_tokens",
}
# By kind of block: a delta's type, and its field.
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesFormatter(BlocksFormatter):
    id_prefix = "msg_"

    def __init__(
        self, service: Service, options: ApiOptions, model: str, request: MessagesRequest
    ) -> None:
        chat = request.as_chat(service.reasoning_parser is not None)
        super().__init__(model, *translated_input(service, options, chat, _NAMES))

    def opening(self) -> bytes:
        return self.encode([{"type": "message_start", "message": self.whole()}])

    def closing(self, error: ApiError | None) -> bytes:
        if error is not None:
            return self.encode([error.for_anthropic()])
        last: Json = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return self.encode([last, {"type": "message_stop"}])

    def opened(self, block: AnswerBlock) -> Iterator[Json]:
        yield {
            "type": "content_block_start",
            "index": block.index,
            "content_block": _content(block),
        }

    def grew(self, block: AnswerBlock, text: str) -> Json:
        kind, field = _DELTAS[block.first.kind]
        delta = {"type": kind, field: text}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def closed(self, block: AnswerBlock) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def whole(self) -> Json:
        return {
            "id": self.facts.id,
            "type": "message",
            "role": "assistant",
            "model": self.facts.model,
            "content": list(map(_content, self.blocks)),
            **self._ending(),
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        reason, sequence = None, None
        if self.finish_reason == "length":
            reason = "max_tokens"
        elif isinstance(self.stop_reason, str):
            reason, sequence = "stop_sequence", self.stop_reason
        elif self.finish_reason is not None:
            reason = "tool_use" if self.parser.calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        return {"input_tokens": self.facts.prompt_tokens, "output_tokens": self.facts.output_tokens}


def _content(block: AnswerBlock) -> Json:
    kind, _, name, call_id = block.first
    if kind == "call":
        return {"type": "tool_use", "id": call_id, "name": name, "input": _input(block.text)}
    if kind == "thinking":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _input(arguments: str) -> object:
    """Always an object: of a call that `max_tokens` cut off, the arguments that are whole."""
    try:
        value = json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        try:
            value = pydantic_core.from_json(arguments, allow_partial=True)
        except ValueError:
            return {}
    return json.loads(json.dumps(value), parse_constant=str)  # JSON has no NaN or infinity
