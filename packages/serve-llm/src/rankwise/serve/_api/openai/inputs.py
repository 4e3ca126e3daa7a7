"""Converting an HTTP request's fields to sampling parameters and prompt tokens."""

from typing import Any

from rankwise.serve._api.openai.schema import ChatFields, ChatMessage, GenerationRequest, Json
from rankwise.serve._errors import RequestError
from rankwise.serve._frontend.grammars import check_depth
from rankwise.serve._frontend.service import Service
from rankwise.serve._params import SamplingParams, StructuredOutputsParams

_SAME_NAMES = set(SamplingParams.__dataclass_fields__) - {"logprobs", "structured_outputs"}
# Keywords that would make transformers do something other than render text.
_RESERVED = {"chat_template", "conversation", "messages", "tokenize", "tools", "self"}


def sampling_params(request: GenerationRequest, defaults: Json, **settled: Any) -> SamplingParams:
    if request.stream_options and not request.stream:
        raise RequestError("stream_options needs stream to be true", "stream_options")
    given = request.model_dump(include=_SAME_NAMES, exclude_none=True)
    try:
        given["logit_bias"] = {int(key): bias for key, bias in (request.logit_bias or {}).items()}
    except ValueError:
        raise RequestError("logit_bias must have token ids as its keys", "logit_bias") from None
    return SamplingParams(**defaults | given | settled)


def structured_output(request: GenerationRequest) -> tuple[StructuredOutputsParams | None, str]:
    """The structured output, if any, and the field that asked for it."""
    asked, own, field = request.response_format, request.structured_outputs, "response_format"
    if asked and (asked.type == "json_schema") != (asked.json_schema is not None):
        raise RequestError(f"{field} has json_schema if, and only if, that is its type", field)
    if asked is None or asked.type == "text":
        structured = None
        if own is not None:
            structured = StructuredOutputsParams(
                json=own.json_schema,
                json_object=own.json_object,
                regex=own.regex,
                choice=own.choice,
            )
        return structured, "structured_outputs"
    if own is not None:
        raise RequestError(f"give {field} or structured_outputs, not both", field)
    if asked.json_schema is None:
        return StructuredOutputsParams(json_object=True), field
    return StructuredOutputsParams(json=asked.json_schema.json_schema), field


def chat_prompt(
    service: Service,
    messages: list[ChatMessage],
    fields: ChatFields,
    add_special_tokens: bool,
    must_fit: bool = True,
) -> list[int]:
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
    options = fields.model_dump(
        include={"tools", "add_generation_prompt", "continue_final_message"}, exclude_none=True
    )
    options["tools"] = options.get("tools") or None
    conversation = [message.model_dump(exclude_none=True) for message in messages]
    return service.chat_tokens(conversation, add_special_tokens, extra | options, must_fit)
