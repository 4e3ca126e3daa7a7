"""The requests of /v1/messages, and their translation into a chat request."""

import itertools
from collections.abc import Iterator
from typing import ClassVar, Literal

from pydantic import Field

from rankwise.serve._api.fields import FieldsByType, Json, Many, RequestModel
from rankwise.serve._api.openai import schema
from rankwise.serve._errors import RequestError
from rankwise.serve._keywords import Lack

# Claude Code's note to Anthropic's servers. It differs each time, and so defeats the prefix cache.
_BILLING = "x-anthropic-billing-header"


class TextBlock(RequestModel):
    no_effect: ClassVar = {"cache_control", "citations", "parsed_output"}
    types: ClassVar[FieldsByType] = {"text": ("text",)}

    type: str
    text: str = ""


class ContentBlock(TextBlock):
    # Chat templates have no place for `is_error`; the result's text tells the model.
    no_effect: ClassVar = {*TextBlock.no_effect, "signature", "data", "is_error", "caller"}
    types: ClassVar = {
        "text": ("text",),
        "thinking": ("thinking",),
        "redacted_thinking": (),  # only Anthropic's models could read it
        "tool_use": ("id", "name", "input"),
        "tool_result": ("tool_use_id",),
    }

    thinking: str = ""
    id: str | None = None
    name: str = ""
    input: Json | None = None
    tool_use_id: str | None = None
    content: str | Many[TextBlock] | None = None


class InputMessage(RequestModel):
    role: Literal["user", "assistant", "system"]
    content: str | Many[ContentBlock]


class AnthropicTool(RequestModel):
    no_effect: ClassVar = {
        "cache_control",
        "defer_loading",
        "eager_input_streaming",
        "allowed_callers",
    }
    lacking: ClassVar = {"input_examples": Lack("examples of a tool's input")}
    types: ClassVar = {None: (), "custom": ()}

    type: str | None = None
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class AnthropicToolChoice(RequestModel):
    types: ClassVar = {"auto": (), "any": (), "none": (), "tool": ("name",)}

    type: Literal["auto", "any", "none", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(RequestModel):
    no_effect: ClassVar = {"display"}
    types: ClassVar = {"enabled": (), "adaptive": (), "disabled": ()}

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class OutputFormat(RequestModel):
    type: Literal["json_schema"] = "json_schema"
    json_schema: Json = Field(alias="schema")


class OutputOptions(RequestModel):
    effort: str | None = None
    format: OutputFormat | None = None


class CountTokensRequest(schema.SamplingFields, schema.TemplateFields):
    no_effect: ClassVar = {
        *schema.NO_EFFECT,
        *("cache_control", "inference_geo", "speed", "diagnostics", "betas"),
        # Anthropic's servers may drop old turns under this. Here the model sees all that is sent.
        "context_management",
    }
    lacking: ClassVar = schema.LACKING | {
        "container": Lack("a code container"),
        "mcp_servers": Lack("tools on MCP servers"),
        "n": Lack("several answers on this route", (1,)),
        "response_format": Lack(instead="output_config.format"),
        "max_completion_tokens": Lack(instead="max_tokens"),
    }

    messages: Many[InputMessage]
    system: str | Many[TextBlock] | None = None
    max_tokens: int | None = None
    stop_sequences: Many[str] | None = None
    tools: Many[AnthropicTool] | None = None
    tool_choice: AnthropicToolChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions | None = None
    output_format: OutputFormat | None = None  # the older place for it

    def as_chat(self, has_reasoning_parser: bool) -> schema.ChatRequest:
        if not self.messages:
            raise RequestError("messages must have at least one message", "messages")
        output, choice = self.output_config or OutputOptions(), self.tool_choice
        messages = [*_system(self.system), *_messages(self.messages)]
        # A last message from the assistant is the start of the answer.
        is_prefilled = messages[-1].role == "assistant" and not messages[-1].tool_calls
        if is_prefilled and not messages[-1].content and len(messages) > 1:
            messages, is_prefilled = messages[:-1], False
        thinking, keywords = self.thinking, self.chat_template_kwargs or {}
        if thinking is not None:
            keywords = {"enable_thinking": thinking.type != "disabled", **keywords}
        return schema.as_chat(
            self,
            messages=messages,
            continue_final_message=is_prefilled or None,
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            tools=self.tools and list(map(_tool, self.tools)),
            tool_choice=choice and _tool_choice(choice),
            parallel_tool_calls=not (choice and choice.disable_parallel_tool_use),
            response_format=_response_format(output.format or self.output_format),
            reasoning_effort=output.effort,
            chat_template_kwargs=keywords,
            thinking_token_budget=thinking.budget_tokens
            if thinking and has_reasoning_parser
            else None,
        )


class MessagesRequest(CountTokensRequest):
    max_tokens: int


def _tool(tool: AnthropicTool) -> schema.Tool:
    function = schema.Function(
        name=tool.name,
        description=tool.description,
        parameters=tool.input_schema,
        strict=tool.strict,
    )
    return schema.Tool(function=function)


def _tool_choice(choice: AnthropicToolChoice) -> str | schema.NamedTool:
    if choice.type == "tool":
        return schema.NamedTool(function=schema.FunctionName(name=choice.name or ""))
    return "required" if choice.type == "any" else choice.type


def _response_format(form: OutputFormat | None) -> schema.ResponseFormat | None:
    if form is None:
        return None
    inner = schema.JsonSchemaFormat(schema=form.json_schema)
    return schema.ResponseFormat(type="json_schema", json_schema=inner)


def _system(content: str | list[TextBlock] | None) -> list[schema.ChatMessage]:
    if isinstance(content, list):
        content = [block for block in content if not block.text.startswith(_BILLING)]
    return [schema.ChatMessage(role="system", content=_text(content))] if content else []


def _messages(messages: list[InputMessage]) -> Iterator[schema.ChatMessage]:
    """Consecutive messages of one role are one turn. Each tool result becomes a message."""
    for role, turn in itertools.groupby(messages, lambda message: message.role):
        blocks = [block for message in turn for block in _blocks(message)]
        results = [block for block in blocks if block.type == "tool_result"]
        texts = [block.text for block in blocks if block.type == "text"]
        calls = [_call(block) for block in blocks if block.type == "tool_use"]
        thought = "".join(block.thinking for block in blocks)
        for each in results:
            yield schema.ChatMessage(
                role="tool", content=_text(each.content), tool_call_id=each.tool_use_id
            )
        if texts or calls or not results:
            yield schema.ChatMessage(
                role=role,
                content="\n".join(texts),
                tool_calls=calls or None,
                reasoning=thought or None,
            )


def _blocks(message: InputMessage) -> list[ContentBlock]:
    content = message.content
    return [ContentBlock(type="text", text=content)] if isinstance(content, str) else content


def _call(block: ContentBlock) -> schema.ToolCall:
    function = schema.CalledFunction(name=block.name, arguments=block.input or {})
    return schema.ToolCall(id=block.id, function=function)


def _text(content: str | list[TextBlock] | None) -> str:
    return content if isinstance(content, str) else "\n".join(x.text for x in content or ())
