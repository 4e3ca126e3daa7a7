"""The requests that the server accepts. A field that isn't here is refused, never ignored."""

import functools
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from rankwise.serve._params import MAX_LISTED_TOKENS

T = TypeVar("T")

# Reporting every bad item of a long list would take far longer than reading it.
Many = Annotated[list[T], Field(fail_fast=True)]
Json = dict[str, Any]

_SDK_COPY = "The openai package's parsed copy of the text beside it. Ignored."


@functools.cache
def _names(model: type[BaseModel]) -> set[str]:
    return {field.alias or name for name, field in model.model_fields.items()}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        """Drops unknown fields that are null or []: clients send those, and echo responses back."""
        if not isinstance(given, dict):
            return given
        known = _names(cls)
        unknown = (name for name, x in given.items() if name not in known and x not in (None, []))
        first = next(unknown, None)  # only one is reported, and each error costs time
        return {name: x for name, x in given.items() if name in known or name == first}


class StreamOptions(_Strict):
    include_usage: bool | None = None


class JsonSchemaFormat(_Strict):
    name: str | None = None
    description: str | None = None
    json_schema: Json = Field(alias="schema")
    strict: bool | None = Field(None, description="The schema is always enforced.")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class StructuredOutputs(_Strict):
    json_schema: str | Json | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Many[str] | None = None


class ModelRequest(_Strict):
    model: str | None = None


class GenerationRequest(ModelRequest):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = Field(None, description="A label of the client's own, with no effect.")

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | Many[str] | None = None
    stop_token_ids: Many[int] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None

    @field_validator("logit_bias", "stop_token_ids", mode="before")
    @classmethod
    def _is_short(cls, given: Any) -> Any:
        """Checks the length before spending time on the items."""
        if isinstance(given, dict | list) and len(given) > MAX_LISTED_TOKENS:
            raise ValueError(f"it must have up to {MAX_LISTED_TOKENS} token ids")
        return given


class CompletionRequest(GenerationRequest):
    prompt: str | Many[str] | Many[int] | Many[Many[int]]
    logprobs: int | None = None
    echo: bool | None = None
    # Clients routinely send these at their neutral values.
    best_of: Literal[1] | None = None
    suffix: Literal[""] | None = None

    def prompts(self) -> list[Any]:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [self.prompt]
        return list(self.prompt)


class CalledFunction(_Strict):
    name: str
    arguments: str
    parsed_arguments: Any = Field(None, exclude=True, description=_SDK_COPY)


class ToolCall(_Strict):
    id: str | None = None
    index: int | None = Field(None, exclude=True, description="From a streamed call. Ignored.")
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Json] | None = None
    name: str | None = None
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None
    parsed: Any = Field(None, exclude=True, description=_SDK_COPY)


class FunctionName(_Strict):
    name: str


class Function(FunctionName):
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(_Strict):
    type: Literal["function"]
    function: Function


class NamedTool(_Strict):
    type: Literal["function"]
    function: FunctionName


class ChatFields(_Strict):
    """What goes into the chat template, beside the messages."""

    tools: Many[Tool] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Json | None = None


class ChatRequest(GenerationRequest, ChatFields):
    messages: Many[ChatMessage]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None


class TokenizeRequest(ModelRequest, ChatFields):
    prompt: str | None = None
    messages: Many[ChatMessage] | None = None
    add_special_tokens: bool | None = None


class DetokenizeRequest(ModelRequest):
    tokens: Many[int]
