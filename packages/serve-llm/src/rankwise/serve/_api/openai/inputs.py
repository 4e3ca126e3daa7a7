"""Converting an HTTP request's fields to sampling parameters and a chat prompt."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from rankwise.serve._api.fields import Json
from rankwise.serve._api.openai.schema import ChatFields, ChatMessage, GenerationRequest
from rankwise.serve._api.options import ApiOptions
from rankwise.serve._errors import RequestError
from rankwise.serve._frontend.grammars import check_depth
from rankwise.serve._frontend.service import Service
from rankwise.serve._params import SamplingParams, StructuredOutputsParams
from rankwise.serve._reasoning import Thinking

_SAME_NAMES = set(SamplingParams.__dataclass_fields__) - {"logprobs", "structured_outputs"}
# Keywords that would make transformers do something other than render text.
_RESERVED = {"chat_template", "conversation", "messages", "tokenize", "tools", "self"}


def sampling_params(
    service: Service, request: GenerationRequest, defaults: Json, **settled: Any
) -> SamplingParams:
    if request.best_of not in (None, 1, request.n):
        raise RequestError(
            "best_of asks for the best of several answers, which Rankwise lacks; ask for n with "
            "logprobs, and choose",
            "best_of",
        )
    given = {name: x for name in _SAME_NAMES if (x := getattr(request, name)) is not None}
    try:
        given["logit_bias"] = {int(key): bias for key, bias in (request.logit_bias or {}).items()}
    except ValueError:
        raise RequestError("logit_bias must have token ids as its keys", "logit_bias") from None
    fields = service.sampling_defaults | defaults | given | settled | _completion_tokens(request)
    if (cap := service.max_tokens_cap) is not None:
        fields["max_tokens"] = (
            cap if fields["max_tokens"] is None else min(fields["max_tokens"], cap)
        )
    return SamplingParams(**fields)


@contextlib.contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Makes errors speak of the fields that the client sent."""
    try:
        yield
    except RequestError as error:
        if error.field is None or error.field not in names:
            raise
        name = names[error.field]
        raise RequestError(str(error).replace(error.field, name, 1), name) from None


def newer_names(request: GenerationRequest) -> dict[str, str]:
    return {} if request.max_completion_tokens is None else {"max_tokens": "max_completion_tokens"}


def _completion_tokens(request: GenerationRequest) -> Json:
    if (count := request.max_completion_tokens) is None:
        return {}
    if request.max_tokens not in (None, count):
        field = "max_completion_tokens"
        raise RequestError(f"{field} and max_tokens differ; give only one", field)
    return {"max_tokens": count}


def structured_output(request: GenerationRequest) -> tuple[StructuredOutputsParams | None, str]:
    """The structured output, if any, and the field that asked for it."""
    asked: dict[str, Json] = {}
    if (form := request.response_format) is not None:
        if form.type == "json_schema" and form.json_schema is not None:
            asked["response_format"] = {"json": form.json_schema.json_schema}
        elif form.json_schema is not None:
            field = "response_format"
            raise RequestError(f"{field} has a json_schema, so that must be its type", field)
        elif form.type == "json_object":
            asked["response_format"] = {"json_object": True}
    if (own := request.structured_outputs) is not None:
        asked["structured_outputs"] = {
            "json" if name == "json_schema" else name: x for name, x in own if x is not None
        }
    for name in ("json", "regex", "choice", "grammar"):
        if (value := getattr(request, f"guided_{name}")) is not None:
            asked[f"guided_{name}"] = {name: value}
    if not asked:
        return None, "structured_outputs"
    field, *others = asked
    if others:
        raise RequestError(f"give {field} or {others[0]}, not both", field)
    spacing: Json = {"whitespace_pattern": request.guided_whitespace_pattern}
    return StructuredOutputsParams(**spacing | asked[field]), field


def chat_text(
    service: Service,
    options: ApiOptions,
    messages: list[ChatMessage],
    fields: ChatFields,
    shows_tools: bool = True,
) -> tuple[str, Thinking]:
    extra = fields.chat_template_kwargs or {}
    check_depth(extra, "chat_template_kwargs")
    if reserved := [name for name in extra if name in _RESERVED or name.startswith("return_")]:
        raise RequestError(
            f"chat_template_kwargs can't set {reserved[0]!r:.80}", "chat_template_kwargs"
        )
    for tool in fields.tools or ():
        check_depth(tool.function.parameters, "tools")
    for message in messages:
        check_depth(message.content, "messages")
        for call in message.tool_calls or ():
            check_depth(call.function.arguments, "messages")
    keywords = dict(options.default_chat_template_kwargs)
    if (effort := fields.reasoning_effort) is not None:  # a template reads one or the other
        keywords |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    given = fields.model_dump(
        include={"tools", "documents", "add_generation_prompt", "continue_final_message"},
        exclude_none=True,
    )
    given["tools"] = (shows_tools and given.get("tools")) or None
    conversation = [message.model_dump(exclude_none=True) for message in messages]
    return service.chat_text(conversation, keywords | extra | given)
