"""The responses of /v1/chat/completions."""

import random
import string
from collections.abc import Iterator

from rankwise.serve._api.openai.formatter import LOWEST_LOGPROB, ResponseFormatter, join_logprobs
from rankwise.serve._api.openai.inputs import chat_prompt, sampling_params, structured_output
from rankwise.serve._api.openai.schema import ChatRequest, Json
from rankwise.serve._api.openai.tools import ToolUse, tool_use
from rankwise.serve._api.tool_parsers import ParsedToolCall, ToolParser
from rankwise.serve._errors import RequestError
from rankwise.serve._frontend.input_processor import TokenizedRequest
from rankwise.serve._frontend.output_processor import Delta
from rankwise.serve._frontend.service import Service
from rankwise.serve._params import MAX_LOGPROBS


class _Message:
    """Turns one choice's text into deltas of an assistant message."""

    def __init__(self, request: ChatRequest, use: ToolUse) -> None:
        tool_names = {tool.function.name for tool in request.tools or ()}
        self._parser = use.parser(tool_names) if use.parser else None
        self._named, self._is_single = use.named, request.parallel_tool_calls is False
        self._calls = 0

    def opening(self) -> Json:
        if self._named is None:
            return {"role": "assistant", "content": ""}
        return {"role": "assistant", "tool_calls": [_entry(0, ParsedToolCall(self._named, ""))]}

    def change(self, text: str, is_last: bool) -> Json:
        if self._named is not None:
            return {"tool_calls": [{"index": 0, "function": {"arguments": text}}]} if text else {}
        change: Json = {}
        for found in self._parser.push(text, is_last) if self._parser else filter(None, [text]):
            if isinstance(found, str):
                change["content"] = change.get("content", "") + found
            elif not (self._is_single and self._calls):
                change.setdefault("tool_calls", []).append(_entry(self._calls, found))
                self._calls += 1
        return change

    def finish_reason(self, reason: str | None) -> str | None:
        return "tool_calls" if reason == "stop" and self._calls else reason


def _entry(index: int, call: ParsedToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    # Mistral's chat templates accept only ids of nine letters or digits.
    name = "".join(random.SystemRandom().choices(string.ascii_letters + string.digits, k=9))
    return {"index": index, "id": name, "type": "function", "function": function}


class ChatFormatter(ResponseFormatter):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self, service: Service, request: ChatRequest, auto_parser: type[ToolParser] | None
    ) -> None:
        self._tokenizer, self._request = service.tokenizer, request
        self._messages: dict[int, _Message] = {}
        prompt = chat_prompt(service, request.messages, request, bool(request.add_special_tokens))
        self._use = tool_use(request, auto_parser, service.tokenizer.template(request.tools))
        structured, grammar_field = structured_output(request)
        if self._use.structured is not None:
            if structured is not None:
                raise RequestError(
                    f"{grammar_field} can't go with a forced tool_choice", grammar_field
                )
            structured, grammar_field = self._use.structured, "tools"
        settled: Json = {"logprobs": _top_logprobs(request), "structured_outputs": structured}
        if request.max_completion_tokens is not None:
            settled["max_tokens"] = _completion_tokens(request, service.max_length - len(prompt))
        defaults = {"max_tokens": None, **service.sampling_defaults}
        if defaults["max_tokens"] and len(prompt) + defaults["max_tokens"] > service.max_length:
            defaults["max_tokens"] = None
        if self._use.parser and self._use.parser.needs_special_tokens:
            defaults["skip_special_tokens"] = False
        params = sampling_params(request, defaults, **settled)
        self.requests = [TokenizedRequest(prompt, params, "messages", grammar_field)]

    def pieces(self, delta: Delta) -> Iterator[Json]:
        piece = {"index": delta.index, "logprobs": None, "finish_reason": None}
        if (message := self._messages.get(delta.index)) is None:
            message = self._messages[delta.index] = _Message(self._request, self._use)
            yield {**piece, "delta": message.opening()}
        change = message.change(delta.text, bool(delta.finish_reason))
        logprobs = None
        if delta.logprobs is not None:
            chosen, *top = (self._scored(token, logprob) for token, logprob, _ in delta.logprobs)
            logprobs = {"content": [{**chosen, "top_logprobs": top}]}
        if change or logprobs or delta.finish_reason:
            reason = message.finish_reason(delta.finish_reason)
            yield {**piece, "delta": change, "logprobs": logprobs, "finish_reason": reason}

    def _scored(self, token: int, logprob: float) -> Json:
        return {
            "token": self._tokenizer.token_text(token),
            "logprob": max(logprob, LOWEST_LOGPROB),
            "bytes": list(self._tokenizer.token_bytes(token)),
        }

    def join(self, pieces: list[Json]) -> Json:
        calls: dict[int, Json] = {}
        for entry in (each for piece in pieces for each in piece["delta"].get("tool_calls", ())):
            if (call := calls.setdefault(entry.pop("index"), entry)) is not entry:
                call["function"]["arguments"] += entry["function"]["arguments"]
        content = "".join(piece["delta"].get("content", "") for piece in pieces)
        message: Json = {"role": "assistant", "content": content}
        if calls:
            message |= {"content": content or None, "tool_calls": list(calls.values())}
        return {
            "index": pieces[-1]["index"],
            "message": message,
            "logprobs": join_logprobs(pieces),
            "finish_reason": pieces[-1]["finish_reason"],
        }


def _completion_tokens(request: ChatRequest, room: int) -> int:
    """Checked here, because later errors would blame `max_tokens`."""
    count, field = request.max_completion_tokens or 0, "max_completion_tokens"
    if request.max_tokens not in (None, count):
        raise RequestError(f"{field} and max_tokens differ; give only one", field)
    if count < 1 or count > room > 0:
        raise RequestError(
            f"{field} must be from 1 to the {max(room, 0)} tokens that the messages leave of the "
            "context",
            field,
        )
    return count


def _top_logprobs(request: ChatRequest) -> int | None:
    count = request.top_logprobs or 0
    if not 0 <= count <= (MAX_LOGPROBS if request.logprobs else 0):
        raise RequestError(
            f"top_logprobs must be from 0 to {MAX_LOGPROBS}, with logprobs true", "top_logprobs"
        )
    return count if request.logprobs else None
