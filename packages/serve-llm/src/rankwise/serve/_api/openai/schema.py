"""The requests of completions and chat. The other routes are translated into `ChatRequest`."""

from typing import Any, ClassVar, Literal

from pydantic import Field, StrictInt, field_validator

from rankwise.serve._api.fields import Json, Many, RequestModel
from rankwise.serve._keywords import Lack
from rankwise.serve._params import (
    LACKING_IN_SAMPLING,
    LACKING_IN_STRUCTURE,
    MAX_LISTED_TOKENS,
    NO_EFFECT_ON_SAMPLING,
)

# Labels, and hints about storage, caching, scheduling and other kinds of model.
NO_EFFECT = {
    *("user", "safety_identifier", "session_id", "store", "metadata", "service_tier", "priority"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prediction"),
    *("verbosity", "guided_decoding_backend", "media_io_kwargs", "mm_processor_kwargs"),
    *NO_EFFECT_ON_SAMPLING,
}
LACKING = {
    **LACKING_IN_SAMPLING,
    **LACKING_IN_STRUCTURE,
    "chat_template": Lack("a template for one request"),
    **dict.fromkeys(["kv_transfer_params", "ec_transfer_params"], Lack("disaggregated serving")),
    "moderation": Lack("moderation"),
    "prompt_embeds": Lack("embeddings as the prompt"),
    "return_prompt_text": Lack("the prompt's text in the response"),
    "return_token_offsets": Lack("the tokens' offsets in the response"),
    "return_weight_versions": Lack("the weights' version for each token"),
    "vllm_xargs": Lack("a vLLM plugin's arguments"),
}
_OLD_TOOLS = "the older form of tools and tool_choice"


class StreamOptions(RequestModel):
    no_effect: ClassVar = {"include_obfuscation"}

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchemaFormat(RequestModel):
    no_effect: ClassVar = {"name", "description", "strict"}  # the schema is always enforced

    json_schema: Json = Field(alias="schema")


class ResponseFormat(RequestModel):
    types: ClassVar = {"text": (), "json_object": (), "json_schema": ("json_schema",)}

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class StructuredOutputs(RequestModel):
    no_effect: ClassVar = {"disable_any_whitespace", "disable_fallback"}
    lacking: ClassVar = LACKING_IN_STRUCTURE

    json_schema: str | Json | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Many[str] | None = None
    grammar: str | None = None
    whitespace_pattern: str | None = None
    disable_additional_properties: bool | None = None


class ModelRequest(RequestModel):
    no_effect: ClassVar = NO_EFFECT
    lacking: ClassVar = LACKING

    model: str | None = None


class SamplingFields(ModelRequest):
    """What every route that generates takes."""

    stream: bool | None = None
    request_id: str | None = None
    cache_salt: str | None = None

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    bad_words: Many[str] | None = None
    allowed_token_ids: Many[int] | None = None
    min_tokens: int | None = None
    stop: str | Many[str] | None = None
    stop_token_ids: Many[int] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    thinking_token_budget: int | None = None

    structured_outputs: StructuredOutputs | None = None
    guided_json: str | Json | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    @field_validator("logit_bias", "stop_token_ids", mode="before")
    @classmethod
    def _is_short(cls, given: Any) -> Any:
        """Checks the length before spending time on the items."""
        if isinstance(given, dict | list) and len(given) > MAX_LISTED_TOKENS:
            raise ValueError(f"it must have up to {MAX_LISTED_TOKENS} token ids")
        return given


class GenerationRequest(SamplingFields):
    stream_options: StreamOptions | None = None
    n: int | None = None
    best_of: int | None = Field(None, description="Only as many as n.")
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    response_format: ResponseFormat | None = None
    prompt_logprobs: int | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None


class CompletionRequest(GenerationRequest):
    lacking: ClassVar = LACKING | {"suffix": Lack("filling in the middle")}

    prompt: str | Many[str] | Many[StrictInt] | Many[Many[StrictInt]]
    logprobs: int | None = None
    echo: bool | None = None

    def prompts(self) -> list[Any]:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [self.prompt]
        return list(self.prompt)


class CalledFunction(RequestModel):
    no_effect: ClassVar = {"parsed_arguments"}  # the openai package's copy

    name: str
    arguments: str | Json


class ToolCall(RequestModel):
    no_effect: ClassVar = {"index"}
    types: ClassVar = {None: (), "function": ()}

    id: str | None = None
    type: Literal["function"] | None = "function"
    function: CalledFunction


class ChatMessage(RequestModel):
    no_effect: ClassVar = {"parsed", "annotations", "refusal", "cache_control"}
    lacking: ClassVar = {"audio": Lack("audio"), "function_call": Lack(_OLD_TOOLS)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Json] | None = None
    name: str | None = None
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class FunctionName(RequestModel):
    name: str


class Function(FunctionName):
    no_effect: ClassVar = {"defer_loading"}

    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(RequestModel):
    no_effect: ClassVar = {"cache_control"}
    types: ClassVar = {None: (), "function": ()}

    type: Literal["function"] | None = "function"
    function: Function


class NamedTool(RequestModel):
    types: ClassVar = {None: (), "function": ()}

    type: Literal["function"] | None = "function"
    function: FunctionName


class TemplateFields(RequestModel):
    """What goes into the chat template on every route that has one."""

    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Json | None = None
    documents: Many[dict[str, str]] | None = None
    reasoning_effort: str | None = None


class ChatFields(TemplateFields):
    tools: Many[Tool] | None = None


class ChatRequest(GenerationRequest, ChatFields):
    lacking: ClassVar = LACKING | {
        "audio": Lack("audio"),
        "modalities": Lack("audio", (["text"],)),
        "echo": Lack("the last message in the answer"),
        "functions": Lack(_OLD_TOOLS),
        "function_call": Lack(_OLD_TOOLS, ("none", "auto")),
        "web_search_options": Lack("a web search", is_asked_by_empty=True),
    }

    messages: Many[ChatMessage]
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None


class TokenizeRequest(ModelRequest, ChatFields):
    prompt: str | None = None
    messages: Many[ChatMessage] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(ModelRequest):
    tokens: Many[StrictInt]


def as_chat(request: SamplingFields, **translated: Any) -> ChatRequest:
    """Another route's request, with the fields that it has in common and those `translated`."""
    shared = SamplingFields.model_fields.keys() | TemplateFields.model_fields.keys()
    fields = {name: getattr(request, name, None) for name in shared}
    return ChatRequest.model_construct(
        **fields | {k: x for k, x in translated.items() if x is not None}
    )
