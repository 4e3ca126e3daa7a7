"""The responses of /v1/responses. None is stored."""

import itertools
import uuid
from collections.abc import Iterable, Iterator

from rankwise.serve._api.blocks import AnswerBlock, BlocksFormatter
from rankwise.serve._api.errors import ApiError
from rankwise.serve._api.fields import Json
from rankwise.serve._api.openai.chat_input import translated_input
from rankwise.serve._api.openai.responses_schema import ResponsesRequest
from rankwise.serve._api.options import ApiOptions
from rankwise.serve._frontend.grammars import check_depth
from rankwise.serve._frontend.service import Service

_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text"}
_ECHOED = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "reasoning",
    "text",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
}
# By kind of block: the start of an item's id, and of its events' types.
_ID_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}
_EVENTS = {
    "thinking": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class ResponsesFormatter(BlocksFormatter):
    id_prefix = "resp_"

    def __init__(
        self, service: Service, options: ApiOptions, model: str, request: ResponsesRequest
    ) -> None:
        super().__init__(model, *translated_input(service, options, request.as_chat(), _NAMES))
        if request.text and request.text.format:
            check_depth(request.text.format.json_schema, "text")
        check_depth(request.metadata, "metadata")
        params = self.requests[0].params
        self._echo = {
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "text": {"format": {"type": "text"}},
            "temperature": params.temperature,
            "top_p": params.top_p,
            "store": False,
            **request.model_dump(include=_ECHOED, exclude_none=True, by_alias=True),
        }
        self._numbers, self._item_name = itertools.count(), uuid.uuid4().hex

    def encode(self, events: Iterable[Json]) -> bytes:
        return super().encode({**x, "sequence_number": next(self._numbers)} for x in events)

    def opening(self) -> bytes:
        response = self._response("in_progress")
        kinds = ("response.created", "response.in_progress")
        return self.encode({"type": kind, "response": response} for kind in kinds)

    def closing(self, error: ApiError | None) -> bytes:
        if error is None:
            response = self.whole()
            return self.encode([{"type": f"response.{response['status']}", "response": response}])
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        cause = {"code": code, "message": error.message}
        # The openai package raises for an event that has `error`.
        return self.encode(
            [
                {"type": "error", **cause, "param": error.field, **error.for_openai()},
                {
                    "type": "response.failed",
                    "response": self._response("failed") | {"error": cause},
                },
            ]
        )

    def opened(self, block: AnswerBlock) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        if "content" in item:
            item["content"] = []
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.first.kind != "call":
            yield {
                "type": "response.content_part.added",
                **self._place(block),
                "part": _part(block),
            }

    def grew(self, block: AnswerBlock, text: str) -> Json:
        return self._text_event(block, "delta") | {"delta": text}

    def closed(self, block: AnswerBlock) -> Iterator[Json]:
        if block.first.kind == "call":
            yield self._text_event(block, "done") | {
                "name": block.first.name,
                "arguments": block.text,
            }
        else:
            yield self._text_event(block, "done") | {"text": block.text}
            yield {"type": "response.content_part.done", **self._place(block), "part": _part(block)}
        item = self._finished_item(block)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _text_event(self, block: AnswerBlock, stage: str) -> Json:
        event = {"type": f"{_EVENTS[block.first.kind]}.{stage}", **self._place(block)}
        return event | {"logprobs": []} if block.first.kind == "text" else event

    def _place(self, block: AnswerBlock) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.first.kind == "call" else place | {"content_index": 0}

    def _item_id(self, block: AnswerBlock) -> str:
        return f"{_ID_PREFIXES[block.first.kind]}_{self._item_name}{block.index}"

    def _item(self, block: AnswerBlock, status: str) -> Json:
        kind, _, name, call_id = block.first
        item: Json = {"id": self._item_id(block), "status": status}
        if kind == "call":
            return item | {
                "type": "function_call",
                "call_id": call_id,
                "name": name,
                "arguments": block.text,
            }
        if kind == "thinking":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}

    def _finished_item(self, block: AnswerBlock) -> Json:
        is_cut = self.finish_reason == "length" and block is self.blocks[-1]
        return self._item(block, "incomplete" if is_cut else "completed")

    def _response(self, status: str) -> Json:
        facts = self.facts
        return {
            "id": facts.id,
            "object": "response",
            "created_at": facts.created,
            "model": facts.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": [],
            **self._echo,
        }

    def whole(self) -> Json:
        facts = self.facts
        return self._response("incomplete" if self.finish_reason == "length" else "completed") | {
            "output": list(map(self._finished_item, self.blocks)),
            "usage": {
                "input_tokens": facts.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": facts.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": facts.output_tokens,
                "output_tokens_details": {"reasoning_tokens": self.parser.thinking_tokens},
                "total_tokens": facts.prompt_tokens + facts.output_tokens,
            },
        }


def _part(block: AnswerBlock) -> Json:
    if block.first.kind == "thinking":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
