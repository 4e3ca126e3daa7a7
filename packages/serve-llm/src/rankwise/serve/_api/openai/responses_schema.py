"""The request of /v1/responses, and its translation into a chat request."""

from typing import ClassVar, Literal

from pydantic import Field, field_validator

from rankwise.serve._api.fields import Json, Many, RequestModel
from rankwise.serve._api.openai import schema
from rankwise.serve._keywords import Lack

_STORED = Lack("a stored response or conversation (send the whole history as input)")


class ItemPart(RequestModel):
    no_effect: ClassVar = {"annotations", "logprobs", "parsed", "prompt_cache_breakpoint"}
    types: ClassVar = {
        **dict.fromkeys(["input_text", "output_text", "text"], ("text",)),
        **dict.fromkeys(["reasoning_text", "summary_text"], ("text",)),
        "refusal": ("refusal",),
    }

    type: str
    text: str = ""
    refusal: str | None = None


class InputItem(RequestModel):
    no_effect: ClassVar = {"id", "status", "phase", "parsed_arguments", "encrypted_content"}
    types: ClassVar = {
        **dict.fromkeys([None, "message"], ("role", "content")),
        "function_call": ("call_id", "name", "arguments"),
        "function_call_output": ("call_id", "output"),
        "reasoning": (),
    }

    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | Many[ItemPart] | None = None
    summary: Many[ItemPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | Many[ItemPart] | None = None


class FlatTool(schema.Function):
    no_effect: ClassVar = {"defer_loading", "output_schema", "allowed_callers"}
    types: ClassVar = {"function": ()}

    type: Literal["function"]


class FlatToolChoice(schema.FunctionName):
    types: ClassVar = {"function": ()}

    type: Literal["function"]


class TextFormat(RequestModel):
    types: ClassVar = {"text": (), "json_object": (), "json_schema": ("schema",)}

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json | None = Field(None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class TextOptions(RequestModel):
    no_effect: ClassVar = {"verbosity"}

    format: TextFormat | None = None


class ReasoningOptions(RequestModel):
    no_effect: ClassVar = {"summary", "generate_summary", "context"}

    effort: str | None = None


class ResponsesRequest(schema.SamplingFields, schema.TemplateFields):
    # A prompt that doesn't fit is refused, whatever `truncation` says.
    no_effect: ClassVar = schema.NO_EFFECT | {"max_tool_calls", "truncation", "stream_options"}
    lacking: ClassVar = schema.LACKING | {
        **dict.fromkeys(
            ["previous_response_id", "previous_input_messages", "conversation"], _STORED
        ),
        "background": Lack("a response in the background"),
        "prompt": Lack("a stored prompt"),
        "context_management": Lack("compaction"),
        "top_logprobs": Lack("logprobs on this route", (0,)),
        "n": Lack("several answers on this route", (1,)),
        **dict.fromkeys(["max_tokens", "max_completion_tokens"], Lack(instead="max_output_tokens")),
        "response_format": Lack(instead="text.format"),
    }

    input: str | Many[InputItem]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Many[FlatTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | FlatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include_reasoning: bool | None = None
    include: Many[str] | None = None
    metadata: Json | None = None

    @field_validator("include")
    @classmethod
    def _has_no_logprobs(cls, given: list[str] | None) -> list[str] | None:
        """The other values are about kinds of output that never occur here."""
        if "message.output_text.logprobs" in (given or ()):
            raise ValueError("this route has no logprobs; use /v1/chat/completions")
        return given

    def as_chat(self) -> schema.ChatRequest:
        choice, form = self.tool_choice, self.text and self.text.format
        if isinstance(choice, FlatToolChoice):
            named = schema.NamedTool(function=schema.FunctionName(name=choice.name))
        return schema.as_chat(
            self,
            messages=_messages(self.instructions, self.input),
            max_tokens=self.max_output_tokens,
            tools=self.tools and [schema.Tool(function=tool) for tool in self.tools],
            tool_choice=named if isinstance(choice, FlatToolChoice) else choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=_response_format(form) if form else None,
            reasoning_effort=self.reasoning and self.reasoning.effort,
            include_reasoning=self.include_reasoning,
        )


def _response_format(form: TextFormat) -> schema.ResponseFormat:
    inner = None if form.json_schema is None else schema.JsonSchemaFormat(schema=form.json_schema)
    return schema.ResponseFormat(type=form.type, json_schema=inner)


def _messages(instructions: str | None, items: str | list[InputItem]) -> list[schema.ChatMessage]:
    """A turn of the assistant is several items here: its thinking, its text, then its calls."""
    messages = [schema.ChatMessage(role="system", content=instructions)] if instructions else []
    if isinstance(items, str):
        return [*messages, schema.ChatMessage(role="user", content=items)]
    for item in items:
        if item.type == "function_call_output":
            text = _text(item.output)
            messages.append(
                schema.ChatMessage(role="tool", content=text, tool_call_id=item.call_id)
            )
        elif item.type in (None, "message") and item.role not in (None, "assistant"):
            messages.append(schema.ChatMessage(role=item.role, content=_text(item.content)))
        else:
            if not messages or not _is_continued_by(messages[-1], item):
                messages.append(schema.ChatMessage(role="assistant"))
            _add(messages[-1], item)
    return messages


def _is_continued_by(message: schema.ChatMessage, item: InputItem) -> bool:
    if message.role != "assistant":
        return False
    if item.type == "reasoning":
        return not (message.content or message.tool_calls or message.reasoning)
    return item.type == "function_call" or bool(message.tool_calls) or message.content is None


def _add(message: schema.ChatMessage, item: InputItem) -> None:
    if item.type == "reasoning":
        message.reasoning = _text(item.content or item.summary) or None
    elif item.type == "function_call":
        function = schema.CalledFunction(name=item.name or "", arguments=item.arguments or "")
        message.tool_calls = message.tool_calls or []
        message.tool_calls.append(schema.ToolCall(id=item.call_id, function=function))
    else:
        message.content = parts = message.content if isinstance(message.content, list) else []
        parts.append({"type": "text", "text": _text(item.content)})


def _text(content: str | list[ItemPart] | None) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.refusal or part.text for part in content or ())
