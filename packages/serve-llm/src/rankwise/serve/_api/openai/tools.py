"""What a chat request's `tools` and `tool_choice` mean for generating and for reading the text."""

from dataclasses import dataclass

from rankwise.serve._api.openai.schema import ChatRequest, Function, Json, NamedTool
from rankwise.serve._api.tool_parsers import JsonParser, ToolParser
from rankwise.serve._errors import RequestError
from rankwise.serve._params import StructuredOutputsParams

_NO_PARAMETERS: Json = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ToolUse:
    structured: StructuredOutputsParams | None = None  # constrains the text
    parser: type[ToolParser] | None = None  # finds calls in the text
    named: str | None = None  # a forced tool: the whole text is its arguments


def tool_use(request: ChatRequest, auto_parser: type[ToolParser] | None, template: str) -> ToolUse:
    functions = {tool.function.name: tool.function for tool in request.tools or ()}
    choice = request.tool_choice or "auto"
    if len(functions) < len(request.tools or ()):
        raise RequestError("tools has two functions of one name", "tools")
    if choice == "none" or (choice == "auto" and not functions):
        return ToolUse()
    if not functions:
        raise RequestError("tool_choice needs tools to choose from", "tool_choice")
    if isinstance(choice, NamedTool):
        if (function := functions.get(choice.function.name)) is None:
            raise RequestError("tool_choice names a function that is not in tools", "tool_choice")
        return ToolUse(StructuredOutputsParams(json=_parameters(function)), named=function.name)
    if choice == "required":
        calls = _calls(list(functions.values()), request.parallel_tool_calls is not False)
        return ToolUse(StructuredOutputsParams(json=calls), JsonParser)
    if auto_parser is None:
        raise RequestError(
            'tool_choice "auto" needs a server with --enable-auto-tool-choice and '
            "--tool-call-parser",
            "tool_choice",
        )
    if "tools" not in template:
        raise RequestError(
            "the chat template has no place for tools, so the model would never see them; "
            "start the server with a --chat-template that has",
            "tools",
        )
    return ToolUse(parser=auto_parser)


def _parameters(function: Function) -> Json:
    return {"type": "object", **(function.parameters or _NO_PARAMETERS)}


def _calls(functions: list[Function], may_be_several: bool) -> Json:
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"const": function.name},
                # Its own $id keeps the schema's references resolving inside it.
                "parameters": {"$id": f"json-schema:///tool-{index}", **_parameters(function)},
            },
            "required": ["name", "parameters"],
            "additionalProperties": False,
        }
        for index, function in enumerate(functions)
    ]
    most = {} if may_be_several else {"maxItems": 1}
    return {"type": "array", "items": {"anyOf": calls}, "minItems": 1, **most}
