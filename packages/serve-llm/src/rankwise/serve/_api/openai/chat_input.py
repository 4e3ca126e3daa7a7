"""From a chat request, of any route, to what the engine runs and how its text is to be read."""

from collections.abc import Mapping
from dataclasses import replace

from rankwise.serve._api.answer_parser import AnswerForm
from rankwise.serve._api.fields import Json
from rankwise.serve._api.openai.inputs import (
    chat_text,
    newer_names,
    renaming,
    sampling_params,
    structured_output,
)
from rankwise.serve._api.openai.schema import ChatRequest
from rankwise.serve._api.openai.tools import tool_use
from rankwise.serve._api.options import ApiOptions
from rankwise.serve._api.tool_parsers import PARSERS
from rankwise.serve._errors import RequestError
from rankwise.serve._frontend.input_processor import TokenizedRequest
from rankwise.serve._frontend.service import Service
from rankwise.serve._params import MAX_LOGPROBS
from rankwise.serve._reasoning import CLOSE, Thinking


def chat_input(
    service: Service, options: ApiOptions, request: ChatRequest
) -> tuple[TokenizedRequest, AnswerForm]:
    text, thinking = chat_prompt(service, options, request)
    parser = PARSERS.get(options.tool_call_parser or "")
    forced, form = tool_use(request, parser, service.tokenizer.template(request.tools))
    structured, grammar_field = structured_output(request)
    if forced is not None:
        if structured is not None:
            raise RequestError(f"{grammar_field} can't go with a forced tool_choice", grammar_field)
        structured, grammar_field = forced, "tools"
    settled: Json = {"logprobs": _top_logprobs(request), "structured_outputs": structured}
    defaults = {"max_tokens": service.sampling_defaults.get("max_tokens")}
    if (form.tool_parser and form.tool_parser.needs_special_tokens) or (
        thinking != "over" and service.tokenizer.is_skipped(CLOSE)
    ):
        defaults["skip_special_tokens"] = False
    with renaming(newer_names(request)):
        params = sampling_params(service, request, defaults, **settled)
        prompt = service.truncated(
            text,
            params,
            bool(request.add_special_tokens),
            "messages",
            request.truncation_side == "right",
        )
        is_default = request.max_tokens is None and request.max_completion_tokens is None
        tokenized = TokenizedRequest(
            prompt, params, "messages", grammar_field, request.cache_salt, thinking, is_default
        )
        if request.max_completion_tokens is not None:
            service.inputs.check_prompt(tokenized)
    shows_thinking = request.include_reasoning is not False
    return tokenized, replace(form, thinking=thinking, shows_thinking=shows_thinking)


def translated_input(
    service: Service, options: ApiOptions, request: ChatRequest, names: Mapping[str, str]
) -> tuple[TokenizedRequest, AnswerForm]:
    """For a route that has other `names` for some fields. Its clients set `max_tokens` high."""
    with renaming(names):
        tokenized, form = chat_input(service, options, request)
    return replace(
        tokenized,
        prompt_field=names.get("messages", "messages"),
        grammar_field=names.get(tokenized.grammar_field, tokenized.grammar_field),
        runs_to_limit=True,
    ), form


def chat_prompt(
    service: Service, options: ApiOptions, request: ChatRequest
) -> tuple[str, Thinking]:
    hides_tools = options.exclude_tools_when_tool_choice_none and request.tool_choice == "none"
    return chat_text(service, options, request.messages, request, not hides_tools)


def _top_logprobs(request: ChatRequest) -> int | None:
    count = request.top_logprobs or 0
    if not 0 <= count <= (MAX_LOGPROBS if request.logprobs else 0):
        raise RequestError(
            f"top_logprobs must be from 0 to {MAX_LOGPROBS}, with logprobs true", "top_logprobs"
        )
    return count if request.logprobs else None
