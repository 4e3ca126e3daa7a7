"""What a chat request's `tools` and `tool_choice` mean for generating and for reading the text."""

from dataclasses import replace

from rankwise.serve._api.answer_parser import AnswerForm
from rankwise.serve._api.fields import Json
from rankwise.serve._api.openai.schema import ChatRequest, Function, NamedTool
from rankwise.serve._api.tool_parsers import JsonParser, ToolParser
from rankwise.serve._errors import RequestError
from rankwise.serve._frontend.closed_schema import closed
from rankwise.serve._frontend.grammars import check_size, unenforceable
from rankwise.serve._params import StructuredOutputsParams

# With none of these, a tool's schema declares no argument.
_DECLARING = {"properties", "patternProperties", "required", "allOf", "anyOf", "oneOf", "$ref"}


def tool_use(
    request: ChatRequest, auto_parser: type[ToolParser] | None, template: str
) -> tuple[StructuredOutputsParams | None, AnswerForm]:
    """What constrains the text, if a call is forced, and how to find the calls in it."""
    functions = {tool.function.name: tool.function for tool in request.tools or ()}
    choice, is_single = request.tool_choice or "auto", request.parallel_tool_calls is False
    if len(functions) < len(request.tools or ()):
        raise RequestError("tools has two functions of one name", "tools")
    if choice == "none" or (choice == "auto" and not functions):
        return None, AnswerForm()
    if not functions:
        raise RequestError("tool_choice needs tools to choose from", "tool_choice")
    form = AnswerForm(tool_names=frozenset(functions), has_one_call_at_most=is_single)
    if isinstance(choice, NamedTool):
        if (function := functions.get(choice.function.name)) is None:
            raise RequestError("tool_choice names a function that is not in tools", "tool_choice")
        check_size(function.parameters, "tools")
        forced = StructuredOutputsParams(json=_parameters(function))
        return forced, replace(form, forced_tool=function.name)
    if choice == "required":
        check_size([function.parameters for function in functions.values()], "tools")
        forced = StructuredOutputsParams(json=_calls(list(functions.values()), not is_single))
        return forced, replace(form, tool_parser=JsonParser)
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
    return None, replace(form, tool_parser=auto_parser)


def _parameters(function: Function) -> Json:
    schema = {"type": "object", **(function.parameters or {})}
    if not any(schema.get(keyword) for keyword in _DECLARING):
        return {"additionalProperties": False, **schema}
    try:
        return closed(schema)
    except ValueError as error:
        raise unenforceable(error, "tools") from None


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
