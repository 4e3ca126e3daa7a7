"""Stop strings, split characters and tool calls, from a model that says what it is scripted to."""

import json

import openai
import pytest

from testkit.models import scripted_checkpoint
from testkit.servers import serving

STORY = ["@story", "one ", *"é€😀".encode(), " EN", "D of", " it"]
HERMES = [
    *("@hermes", "Let me look.\n<tool", '_call>\n{"name": "wea', 'ther", "arguments": {"city": "K'),
    *"ő".encode(),
    *('ln"}}\n</tool_', 'call>\n<tool_call>{"name": "clock", ', '"arguments": {}}</tool_call>'),
]
LLAMA3 = [
    *("@llama3", '{"name":"weath', 'er","parameters":{"city":"Kőln"}', "}; "),
    '{"name":"clock","parameters":{}}',
]
CITY = {"type": "object", "properties": {"city": {"enum": ["Kőln"]}}, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "parameters": CITY | {"additionalProperties": False}},
    },
    {"type": "function", "function": {"name": "clock"}},
]
CALLS = [("weather", {"city": "Kőln"}), ("clock", {})]


def start(parser, *flags):
    model = scripted_checkpoint(STORY, HERMES, LLAMA3)
    return serving(model, "--enable-auto-tool-choice", "--tool-call-parser", parser, *flags)


@pytest.fixture(scope="module")
def server():
    with start("hermes", "--served-model-name", "a", "--served-model-name", "b") as server:
        yield server


def test_the_model_goes_by_each_of_its_names(server):
    assert [card.id for card in server.client.models.list()] == ["a", "b"]
    assert server.client.completions.create(model="b", prompt="x").model == "b"


@pytest.mark.parametrize("stop", [None, "END", ["never", "😀 E"], "of it!"])
def test_no_stop_text_and_no_half_character_at_any_length(server, stop):
    pieces = [bytes([p]) if isinstance(p, int) else p.encode() for p in STORY[1:]]
    for count in range(1, len(pieces) + 2):
        said = b"".join(pieces[:count]).decode(errors="ignore")
        found = [s for s in ([stop] if isinstance(stop, str) else stop or []) if s in said]
        expected = said.partition(found[0])[0] if found else said
        reason = "stop" if found or count > len(pieces) else "length"
        options = {"max_tokens": count, "stop": stop, "temperature": 0}
        (whole,) = server.complete("@story", **options).choices
        streamed = [chunk.choices[0] for chunk in server.complete("@story", stream=True, **options)]
        assert (whole.text, whole.finish_reason) == (expected, reason)
        assert ("".join(p.text for p in streamed), streamed[-1].finish_reason) == (expected, reason)


def test_stop_strings_wait_for_min_tokens(server):
    answer = server.complete("@story", temperature=0, stop="o", extra_body={"min_tokens": 1})
    assert answer.choices[0].text == "one é€😀 END "


def test_chat_logprobs_have_the_bytes_of_a_split_character(server):
    (choice,) = server.chat("@story", temperature=0, logprobs=True, max_tokens=10).choices
    assert b"".join(bytes(x.bytes) for x in choice.logprobs.content) == "one é€😀".encode()


def whole_and_streamed(server, cue, **options):
    """Content, calls and finish reason, once both ways are seen to agree."""
    options |= {"tools": TOOLS, "temperature": 0}
    (whole,) = server.chat(cue, **options).choices
    calls = [
        [call.function.name, call.function.arguments] for call in whole.message.tool_calls or ()
    ]
    content, streamed = "", {}
    for (piece,) in (chunk.choices for chunk in server.chat(cue, stream=True, **options)):
        content += piece.delta.content or ""
        for call in piece.delta.tool_calls or ():
            streamed.setdefault(call.index, [call.function.name, ""])[1] += call.function.arguments
    assert (content, list(streamed.values())) == (whole.message.content or "", calls)
    assert piece.finish_reason == whole.finish_reason
    assert "\ufffd" not in json.dumps([content, calls], ensure_ascii=False)
    return content, calls, whole.finish_reason


def at_every_length(server, cue, **options):
    for count in range(1, 80):
        content, calls, reason = whole_and_streamed(server, cue, max_tokens=count, **options)
        if reason != "length":
            return content, [(name, json.loads(arguments)) for name, arguments in calls], reason
    raise AssertionError("the answer never ends")


def test_hermes_calls(server):
    assert at_every_length(server, "@hermes") == ("Let me look.", CALLS, "tool_calls")
    assert len(whole_and_streamed(server, "@hermes", parallel_tool_calls=False)[1]) == 1
    content, calls, reason = whole_and_streamed(server, "@hermes", tool_choice="none")
    assert (content.count("<tool_call>"), calls, reason) == (2, [], "stop")


def test_llama3_calls_and_the_models_defaults(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"top_k": 1, "max_new_tokens": 3}')
    flags = ["--disable-frontend-multiprocessing", "--generation-config", tmp_path]
    with start("llama3_json", *flags) as server:
        assert server.chat("@story", temperature=100).choices[0].message.content == "one é"
        assert at_every_length(server, "@llama3") == ("", CALLS, "tool_calls")
        assert at_every_length(server, "@story") == ("one é€😀 END of it", [], "stop")


def test_forced_calls(server):
    named = {"type": "function", "function": {"name": "weather"}}
    assert at_every_length(server, "x", tool_choice=named) == ("", CALLS[:1], "stop")
    content, calls, reason = at_every_length(
        server, "x", tool_choice="required", parallel_tool_calls=False
    )
    assert (content, calls[0] in CALLS, len(calls), reason) == ("", True, 1, "tool_calls")


def test_an_answer_and_its_tools_results_go_back_into_the_template(server):
    message = server.chat("@hermes", tools=TOOLS, temperature=0).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "@story"}
    messages = [{"role": "developer", "content": "Hi"}, message.model_dump(), result]
    assert server.chat(messages, temperature=0, max_tokens=1).choices[0].message.content == "one "
    tokens = server.post("/tokenize", {"messages": messages}).json()["tokens"]
    assert server.post("/detokenize", {"tokens": tokens}).json()["prompt"] == (
        'system: Hi\nassistant: {"city": "Kőln"}{}Let me look.\ntool: @story'
    )


def test_a_tool_that_was_not_offered_cannot_be_chosen(server):
    with pytest.raises(openai.BadRequestError, match="not in tools"):
        server.chat("x", tools=TOOLS, tool_choice={"type": "function", "function": {"name": "z"}})
