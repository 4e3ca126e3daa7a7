"""The responses of /v1/chat/completions."""

from collections.abc import Iterator

from rankwise.serve._api.answer_parser import AnswerParser, AnswerPart
from rankwise.serve._api.fields import Json
from rankwise.serve._api.openai.chat_input import chat_input
from rankwise.serve._api.openai.choices import LOWEST_LOGPROB, ChoicesFormatter
from rankwise.serve._api.openai.schema import ChatRequest
from rankwise.serve._api.options import ApiOptions
from rankwise.serve._frontend.output_processor import Delta
from rankwise.serve._frontend.service import Service

_THINKING_FIELDS = ("reasoning", "reasoning_content")  # vLLM's name, and DeepSeek's


class ChatFormatter(ChoicesFormatter):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(
        self, service: Service, options: ApiOptions, model: str, request: ChatRequest
    ) -> None:
        super().__init__(service.tokenizer, options, model, request)
        self._tokenizer, self._counts_thinking = service.tokenizer, bool(service.reasoning_parser)
        self._parsers: dict[int, AnswerParser] = {}
        tokenized, self._form = chat_input(service, options, request)
        self.requests = [tokenized]

    def pieces(self, delta: Delta) -> Iterator[Json]:
        piece = {"index": delta.index, "logprobs": None, "finish_reason": None}
        if (parser := self._parsers.get(delta.index)) is None:
            if not self._parsers:
                self.beside_choices = self.about_prompt(delta, self.requests[0].prompt)
            parser = self._parsers[delta.index] = AnswerParser(self._form)
            content = {} if self._form.forced_tool else {"content": ""}
            yield {**piece, "delta": {"role": "assistant", **content}}
        change = _change(parser.calls, parser.push(delta))
        fields = self.about_token(delta)
        if delta.logprobs is not None:
            chosen, *top = (self._scored(token, logprob) for token, logprob, _ in delta.logprobs)
            fields["logprobs"] = {"content": [{**chosen, "top_logprobs": top}]}
        if change or fields:
            has_called = delta.finish_reason == "stop" and parser.calls and self._form.tool_parser
            reason = "tool_calls" if has_called else delta.finish_reason
            yield {**piece, "delta": change, "finish_reason": reason, **fields}

    def _scored(self, token: int, logprob: float) -> Json:
        return {
            "token": self.token_name(token),
            "logprob": max(logprob, LOWEST_LOGPROB),
            "bytes": list(self._tokenizer.token_bytes(token)),
        }

    def join(self, pieces: list[Json]) -> Json:
        changes, last = [piece["delta"] for piece in pieces], pieces[-1]
        calls: dict[int, Json] = {}
        for entry in (each for change in changes for each in change.get("tool_calls", ())):
            if (call := calls.setdefault(entry.pop("index"), entry)) is not entry:
                call["function"]["arguments"] += entry["function"]["arguments"]
        content = "".join(change.get("content", "") for change in changes)
        message: Json = {"role": "assistant", "content": content}
        if thought := "".join(change.get("reasoning", "") for change in changes):
            message |= {"content": content or None, **dict.fromkeys(_THINKING_FIELDS, thought)}
        if calls:
            message |= {"content": content or None, "tool_calls": list(calls.values())}
        ending = {name: last[name] for name in ("finish_reason", "stop_reason")}
        return {"index": last["index"], "message": message, **ending}

    def usage(self) -> Json:
        usage = super().usage()
        if self._counts_thinking:
            count = sum(parser.thinking_tokens for parser in self._parsers.values())
            usage["completion_tokens_details"] = {"reasoning_tokens": count}
        return usage


def _change(calls: int, parts: list[AnswerPart]) -> Json:
    """A chunk's `delta`. `calls` is how many have begun before it."""
    change: Json = {}
    for kind, text, name, call_id in parts:
        if kind == "text":
            change["content"] = change.get("content", "") + text
        elif kind == "thinking":
            change |= dict.fromkeys(_THINKING_FIELDS, text)
        elif kind == "call":
            function = {"name": name, "arguments": text}
            entry = {"index": calls, "id": call_id, "type": "function", "function": function}
            change.setdefault("tool_calls", []).append(entry)
            calls += 1
        else:
            change["tool_calls"] = [{"index": calls - 1, "function": {"arguments": text}}]
    return change
