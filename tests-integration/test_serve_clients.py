"""Outside clients, unchanged, on a model that thinks and calls tools as it is scripted to."""

import asyncio
import json
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from testkit.models import scripted_checkpoint
from testkit.servers import serving

KEY = "sesame"
WEATHER_CALL = '\n<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
SCRIPTS = [
    ["@plain", "Good ", "day", " to you."],
    ["@think", "<think>", "Let me ", "{ see", "</th", "ink>\n\n", "It is ", "four."],
    ["@call", "<think>A tool ", "knows.</think>\n", "I will ", "look.", WEATHER_CALL],
    ["@sunny", "The sun ", "shines."],
    ["@huge", WEATHER_CALL.strip().replace('"Oslo"', "1e999")],
]
# It ends with the last message, whose last piece is the model's cue.
TEMPLATE = """
{%- if tools %}{{ tools | map(attribute='function') | map(attribute='name') | join }}|{% endif %}
{%- if reasoning_effort %}effort {{ reasoning_effort }}|{% endif %}
{%- for m in messages %}{{ '|' if not loop.first }}{{ m.role }}{{ m.tool_call_id }}:
{%- if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}
{%- for call in m.tool_calls or [] %}{{ call.id }}{{ call.function | tojson }}{% endfor %}
{{- m.content }}
{%- endfor %}{{ '</think>' if enable_thinking is false }}"""
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Looks it up.", "parameters": CITY}


class Forecast(pydantic.BaseModel):
    sky: Literal["clear"]
    is_warm: Literal[True]


FORECAST = Forecast(sky="clear", is_warm=True)


@pytest.fixture(scope="module")
def server():
    """Under --strict-requests, so every field that these clients send must be a known one."""
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--strict-requests"]
    flags += ["--reasoning-parser", "qwen3", "--chat-template", TEMPLATE]
    flags += [
        "--override-generation-config",
        '{"temperature": 0}',
        "--served-model-name",
        "a/b",
        "c",
    ]
    with serving(scripted_checkpoint(*SCRIPTS), *flags, api_key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0) as client:
        yield client


def user(text):
    return [{"role": "user", "content": text}]


def prompt_tokens(server, messages, **fields):
    return server.post("/tokenize", {"messages": messages, **fields}).json()["count"]


def history(call_id):
    """The conversation of "@call", as chat has it."""
    call = {"id": call_id, "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    return [
        {"role": "system", "content": "Be brief."},
        *user("@call"),
        {
            "role": "assistant",
            "reasoning": "A tool knows.",
            "content": "I will look.",
            "tool_calls": [call],
        },
        {"role": "tool", "tool_call_id": call_id, "content": "@sunny"},
    ]


CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]


def test_a_model_is_retrieved_by_a_name_with_a_slash(server, claude):
    assert server.client.models.retrieve("a/b") == server.client.models.list().data[0]
    assert server.get("/v1/models/a/b").json()["id"] == "a/b"
    assert [model.id for model in claude.models.list()] == ["a/b", "c"]
    with pytest.raises(openai.NotFoundError, match="not served here"):
        server.client.models.retrieve("a")


def thinking_and_content(server, cue, **options):
    """Once whole and streamed are seen to agree, under both names."""
    message = server.chat(cue, **options).choices[0].message.to_dict()
    deltas = [
        chunk.choices[0].delta.to_dict() for chunk in server.chat(cue, stream=True, **options)
    ]
    for name in ("reasoning", "reasoning_content", "content"):
        assert "".join(delta.get(name, "") for delta in deltas) == (message.get(name) or "")
    assert message.get("reasoning") == message.get("reasoning_content")
    return message.get("reasoning"), message["content"]


def test_chat_splits_off_the_thinking(server):
    assert thinking_and_content(server, "@think") == ("Let me { see", "It is four.")
    assert thinking_and_content(server, "@think", max_tokens=2) == ("Let me ", None)
    assert thinking_and_content(server, "@plain") == (None, "Good day to you.")
    assert thinking_and_content(server, "<think>") == ("Let me { see", "It is four.")
    hidden = {"extra_body": {"include_reasoning": False}}
    assert thinking_and_content(server, "@think", **hidden) == (None, "It is four.")
    assert server.chat("@think").usage.completion_tokens_details.reasoning_tokens == 5


def test_a_schema_applies_only_after_the_thinking(server):
    parse = server.client.chat.completions.parse
    for cue, thought in [("@think", "Let me { see"), ("<think>", "Let me { see"), ("@plain", None)]:
        (choice,) = parse(model="a/b", messages=user(cue), response_format=Forecast).choices
        assert (choice.message.model_extra.get("reasoning"), choice.message.parsed) == (
            thought,
            FORECAST,
        )
    budget = {"extra_body": {"thinking_token_budget": 1, "guided_choice": ["four"]}}
    assert thinking_and_content(server, "@think", **budget) == ("Let me ", "four")


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
def test_a_forced_call_follows_the_thinking_and_has_only_its_declared_arguments(server, choice):
    options = {"tools": CHAT_TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
    # Greedy decoding of equal logits prefers a comma to a closing brace.
    message = server.chat("@think", max_tokens=80, **options).choices[0].message
    assert [call.function.arguments for call in message.tool_calls] == ['{"city": "Oslo"}']
    assert (message.reasoning, message.content) == ("Let me { see", None)


def test_effort_and_earlier_thinking_reach_the_template(server):
    messages = [{"role": "assistant", "content": "b", "reasoning_content": "a"}]
    for effort, ending in [("high", ""), ("none", "</think>")]:
        extra = {"return_token_ids": True}
        answer = server.chat(messages, reasoning_effort=effort, max_tokens=1, extra_body=extra)
        prompt = server.post("/detokenize", {"tokens": answer.prompt_token_ids}).json()["prompt"]
        assert prompt == f"effort {effort}|assistant:(a)b{ending}"


def test_a_tool_loop_through_the_chat_stream_helper(server):
    messages, tools = user("@call"), [{"type": "function", "function": FUNCTION | {"strict": True}}]
    for expected in ("I will look.", "The sun shines."):
        with server.client.chat.completions.stream(
            model="a/b", messages=messages, tools=tools
        ) as stream:
            message = stream.get_final_completion().choices[0].message
        assert message.content == expected
        messages.append(message)
        for call in message.tool_calls or ():
            assert call.function.parsed_arguments == {"city": "Oslo"}
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "@sunny"})


def respond(server, **body):
    """A response, once its events are seen to be valid and to build the same one."""

    def without_ids(response):
        return [{k: x for k, x in item.items() if "id" not in k} for item in response["output"]]

    whole = server.post("/v1/responses", body).json()
    lines = server.post("/v1/responses", body | {"stream": True}).text.splitlines()
    events = [json.loads(line.removeprefix("data: ")) for line in lines[1::3]]
    assert lines[::3] == [f"event: {event['type']}" for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert without_ids(events[-1]["response"]) == without_ids(whole)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    for item in done:
        text = "".join(x.get("delta", "") for x in events if x.get("item_id") == item["id"])
        assert text == (item["arguments"] if "call_id" in item else item["content"][0]["text"])
    return Response.model_validate(whole)


def test_responses_text(server):
    answer = respond(
        server, input="@think", instructions="Be brief.", store=True, metadata={"a": "b"}
    )
    assert (answer.status, answer.output_text, answer.metadata) == (
        "completed",
        "It is four.",
        {"a": "b"},
    )
    assert answer.output[0].content[0].text == "Let me { see"
    assert answer.usage.input_tokens == prompt_tokens(server, [history("")[0], *user("@think")])
    assert (answer.usage.output_tokens, answer.usage.output_tokens_details.reasoning_tokens) == (
        8,
        5,
    )
    cut = respond(server, input="@plain", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (cut.output_text, respond(server, input="x").output_text) == ("Good day", "")


def test_a_limit_past_the_context_does_not_truncate_the_prompt_away(server):
    options = {"input": "@plain", "max_output_tokens": 10**6, "metadata": {"a": {"b": [1]}}}
    answer = server.post("/v1/responses", options | {"truncate_prompt_tokens": -1}).json()
    assert answer["usage"]["input_tokens"] == prompt_tokens(server, user("@plain"))
    assert answer["metadata"] == options["metadata"]


def test_chats_name_for_the_limit_is_obeyed_or_refused_on_other_routes(server):
    limit = {"max_completion_tokens": 1}
    assert server.complete("@plain", extra_body=limit).choices[0].text == "Good "
    error = server.post("/v1/responses", {"input": "x", **limit}).json()["error"]
    assert error["message"] == "max_completion_tokens is not taken here; use max_output_tokens"


def test_responses_parse_and_stream_helpers(server):
    options = {"model": "a/b", "input": "@think", "text_format": Forecast}
    parsed = server.client.responses.parse(**options)
    with server.client.responses.stream(**options) as stream:
        assert stream.get_final_response().output_parsed == parsed.output_parsed == FORECAST
    again = server.client.responses.create(model="a/b", input=[*parsed.output, *user("@plain")])
    assert again.output_text == "Good day to you."


def test_a_responses_tool_loop_is_the_same_conversation_as_chats(server):
    options = {"instructions": "Be brief.", "tools": [{"type": "function", **FUNCTION}]}
    first = respond(server, input="@call", **options)
    call = first.output[-1]
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "@sunny"}
    items = [*user("@call"), *first.output, result]
    second = server.client.responses.create(model="a/b", input=items, **options)
    assert second.output_text == "The sun shines."
    assert second.usage.input_tokens == prompt_tokens(
        server, history(call.call_id), tools=CHAT_TOOLS
    )
    named = {"type": "function", "name": "weather"}
    (forced,) = respond(server, input="x", tool_choice=named, **options).output
    assert forced.arguments == call.arguments


def message(claude, messages, **options):
    """A message, once the stream helper is seen to build the same one."""
    options = {"model": "a/b", "max_tokens": 4000, "messages": messages, **options}
    whole = anthropic.types.Message.model_validate(claude.messages.create(**options).to_dict())
    with claude.messages.stream(**options) as stream:
        streamed = stream.get_final_message()
    fields = {"content": {"__all__": {"type", "text", "thinking", "name", "input"}}}
    fields |= dict.fromkeys(["stop_reason", "stop_sequence", "usage"], True)
    assert streamed.model_dump(include=fields, warnings=False) == whole.model_dump(include=fields)
    return whole


def test_anthropic_text(claude):
    thought, text = (answer := message(claude, user("@think"))).content
    assert (thought.thinking, text.text, answer.stop_reason) == (
        "Let me { see",
        "It is four.",
        "end_turn",
    )
    assert message(claude, user("@plain"), max_tokens=1).stop_reason == "max_tokens"
    stopped = message(claude, user("@plain"), stop_sequences=["y t"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "Good da",
        "stop_sequence",
        "y t",
    )
    begun = [*user("x"), {"role": "assistant", "content": "Well, day"}]
    assert message(claude, begun).content[0].text == " to you."
    brief = message(claude, user("@think"), thinking={"type": "enabled", "budget_tokens": 1})
    assert brief.content[0].thinking == "Let me "
    parsed = claude.messages.parse(
        model="a/b", max_tokens=99, messages=user("@think"), output_format=Sky
    )
    assert parsed.parsed_output in (Sky(is_clear=True), Sky(is_clear=False))


class Sky(pydantic.BaseModel):
    is_clear: bool


def test_an_anthropic_tool_loop_is_the_same_conversation_as_chats(server, claude):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    system.insert(0, {"type": "text", "text": "x-anthropic-billing-header: cch=1f2e;"})
    options = {"system": system, "tools": [{"name": "weather", "input_schema": CITY}]}
    first = message(claude, user("@call"), **options)
    call = first.content[-1]
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use"]
    assert (call.name, call.input, first.stop_reason) == ("weather", {"city": "Oslo"}, "tool_use")
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": "@sunny"}],
    }
    messages = [*user("@call"), {"role": "assistant", "content": first.content}, *user([result])]
    second = message(claude, messages, **options)
    counted = claude.messages.count_tokens(model="a/b", messages=messages, **options).input_tokens
    assert second.content[0].text == "The sun shines."
    assert (
        second.usage.input_tokens
        == counted
        == prompt_tokens(server, history(call.id), tools=CHAT_TOOLS)
    )
    for choice in [
        {"type": "tool", "name": "weather"},
        {"type": "any", "disable_parallel_tool_use": True},
    ]:
        forced = message(claude, user("x"), tool_choice=choice, **options)
        assert ([x.input for x in forced.content], forced.stop_reason) == ([call.input], "tool_use")
    cut = message(
        claude, user("x"), tool_choice={"type": "tool", "name": "weather"}, max_tokens=4, **options
    )
    assert (cut.content[0].input, cut.stop_reason) == ({}, "max_tokens")


def test_a_number_that_no_float_holds_leaves_the_answer_json(server):
    tools = [{"name": "weather", "input_schema": CITY}]
    body = {"messages": user("@huge"), "max_tokens": 99, "tools": tools}
    assert server.post("/v1/messages", body).json()["content"][0]["input"] == {"city": "Infinity"}


def test_anthropic_errors_have_its_format(server, claude):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    options = {"model": "a/b", "max_tokens": 1, "messages": user("x")}
    for client, changes, kind, words in [
        (claude, {"messages": user([image])}, "invalid_request_error", "0.type is 'image'"),
        (claude, {"stop_sequences": [""]}, "invalid_request_error", "stop_sequences must be"),
        (claude, {"model": "d"}, "not_found_error", "'d' is not served"),
        (claude.with_options(api_key="wrong"), {}, "authentication_error", "API key"),
    ]:
        with pytest.raises(anthropic.APIStatusError) as caught:
            client.messages.create(**options | changes)
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", kind)
        assert words in caught.value.body["error"]["message"]


def test_an_error_in_mid_stream_is_raised_by_each_client(server, claude):
    no_token = {"model": "a/b", "extra_body": {"allowed_token_ids": [97], "bad_words": ["a"]}}
    with pytest.raises(openai.APIError, match="rule out every token"):
        list(server.client.responses.create(input="x", stream=True, **no_token))
    with pytest.raises(anthropic.APIError, match="rule out every token"):
        list(claude.messages.create(messages=user("x"), max_tokens=1, stream=True, **no_token))


def test_strict_requests_refuses_an_unknown_field_at_any_depth(server):
    for body, path in [
        ({"messages": user("x"), "temprature": 0}, "temprature"),
        ({"messages": [{"role": "user", "content": "x", "mood": 1}]}, "messages.0.mood"),
    ]:
        error = server.post("/v1/chat/completions", body).json()["error"]
        assert (error["code"], error["message"].partition(",")[0]) == (400, f"{path} is unknown")


def test_fields_that_cant_change_the_answer_are_known_and_change_nothing(server):
    fields = {
        "store": True,
        "metadata": {"a": "b"},
        "service_tier": "auto",
        "prompt_cache_key": "k",
    }
    assert server.chat("@plain", **fields).choices[0].message.content == "Good day to you."
    answer = server.client.responses.create(model="c", input="@plain", **fields)
    assert answer.output_text == "Good day to you."


def test_the_openai_agents_sdk(server, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    import agents

    asked = []

    @agents.function_tool
    def weather(city: str) -> str:
        asked.append(city)
        return "@sunny"

    async def run():
        agent = agents.Agent(name="a", instructions="Be brief.", model="c", tools=[weather])
        whole, streamed = (
            await agents.Runner.run(agent, "@call"),
            agents.Runner.run_streamed(agent, "@call"),
        )
        async for _ in streamed.stream_events():
            pass
        typed = agent.clone(output_type=Forecast)
        last = await agents.Runner.run(typed, [*whole.to_input_list(), *user("@think")])
        return [each.final_output for each in (whole, streamed, last)]

    assert asyncio.run(run()) == ["The sun shines.", "The sun shines.", FORECAST]
    assert asked == ["Oslo", "Oslo"]


@pytest.mark.parametrize("uses_responses", [False, True])
def test_langchain(server, monkeypatch, uses_responses):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    @tool
    def weather(city: str) -> str:
        """Looks it up."""
        return "@sunny"

    model = ChatOpenAI(
        model="a/b",
        base_url=f"{server.url}/v1",
        api_key=KEY,
        max_retries=0,
        use_responses_api=uses_responses,
    )
    bound = model.bind_tools([weather])
    first, *chunks = bound.stream("@call")
    for answer in (bound.invoke("@call"), sum(chunks, first)):
        (call,) = answer.tool_calls
        assert call["args"] == {"city": "Oslo"}
        assert bound.invoke(["@call", answer, weather.invoke(call)]).text == "The sun shines."
    for method in ("json_schema", "function_calling"):
        assert model.with_structured_output(Forecast, method=method).invoke("@think") == FORECAST
