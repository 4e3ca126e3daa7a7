"""Bad, huge and abandoned requests."""

import contextlib
import http.client
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from testkit.models import tiny_checkpoint
from testkit.processes import eventually
from testkit.servers import serving

CONTEXT = 32768
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ENDLESS = {"prompt": "a", "max_tokens": CONTEXT - 1, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def server():
    model = tiny_checkpoint("llama", max_position_embeddings=CONTEXT)
    with serving(model, "--max-num-seqs", 2, "--max-queued-seqs", 8) as server:
        yield server


@contextlib.contextmanager
def open_request(server, body):
    """Leaving the block hangs up."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    with contextlib.closing(connection):
        connection.request(
            "POST", COMPLETIONS, json.dumps(body), {"Content-Type": "application/json"}
        )
        yield connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_blocks_within_a_second(server, stream):
    with open_request(server, ENDLESS | {"n": 2, "stream": stream}):
        eventually(lambda: server.metric("num_requests_running") == 2)
        assert server.metric("kv_cache_usage_perc") > 0
        with open_request(server, ENDLESS | {"stream": stream}):
            eventually(lambda: server.metric("num_requests_waiting") == 1)
        eventually(lambda: server.metric("num_requests_waiting") == 0, seconds=1)
        assert server.metric("num_requests_running") == 2
    eventually(server.is_idle, seconds=1)


def schema_format(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    }


def nested(depth):
    return json.loads('{"items": ' * depth + "{}" + "}" * depth)


CHAIN = {"$ref": "#/$defs/0", "$defs": {i: {"$ref": f"#/$defs/{i + 1}"} for i in range(5000)}}
BAD = [
    (COMPLETIONS, {"prompt": ""}, "prompt"),
    (COMPLETIONS, {"prompt": []}, "prompt"),
    (COMPLETIONS, {"prompt": ["a", ""]}, "prompt"),
    (COMPLETIONS, {"prompt": [301]}, "prompt"),
    (COMPLETIONS, {"prompt": [[-1]]}, "prompt"),
    (COMPLETIONS, {"prompt": [2**70]}, "prompt"),
    (COMPLETIONS, {"prompt": 3}, "prompt"),
    (COMPLETIONS, {"prompt": "\ud800"}, "prompt"),
    (COMPLETIONS, {"prompt": "a" * CONTEXT}, "prompt"),
    (COMPLETIONS, {"prompt": "a" * 4_000_000}, "prompt"),
    (COMPLETIONS, {"max_tokens": CONTEXT}, "max_tokens"),
    (COMPLETIONS, {"max_tokens": 0}, "max_tokens"),
    (COMPLETIONS, {"min_tokens": 17}, "min_tokens"),
    (COMPLETIONS, {"temperature": float("nan")}, "temperature"),
    (COMPLETIONS, {"top_p": float("inf")}, "top_p"),
    (COMPLETIONS, {"logit_bias": {"1": float("nan")}}, "logit_bias"),
    (COMPLETIONS, {"logit_bias": {"one": 1}}, "logit_bias"),
    (COMPLETIONS, {"stop_token_ids": [301]}, "stop_token_ids"),
    (COMPLETIONS, {"stop": [1]}, "stop"),
    (COMPLETIONS, {"n": 10**9}, "n"),
    (COMPLETIONS, {"n": 0}, "n"),
    (COMPLETIONS, {"best_of": 3}, "best_of"),
    (COMPLETIONS, {"use_beam_search": True}, "use_beam_search"),
    (COMPLETIONS, {"suffix": "z"}, "suffix"),
    (COMPLETIONS, {"cache_salt": ""}, "cache_salt"),
    (COMPLETIONS, {"allowed_token_ids": []}, "allowed_token_ids"),
    (COMPLETIONS, {"allowed_token_ids": [1] * (2**18 + 1)}, "allowed_token_ids"),
    (COMPLETIONS, {"allowed_token_ids": [301]}, "allowed_token_ids"),
    (COMPLETIONS, {"allowed_token_ids": [97], "bad_words": ["a"]}, "allowed_token_ids"),
    (COMPLETIONS, {"allowed_token_ids": [97], "guided_regex": "b"}, "allowed_token_ids"),
    (COMPLETIONS, {"bad_words": [""]}, "bad_words"),
    (COMPLETIONS, {"bad_words": ["a"] * 100_000}, "bad_words"),
    (COMPLETIONS, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
    (COMPLETIONS, {"prompt_logprobs": 21}, "prompt_logprobs"),
    (COMPLETIONS, {"thinking_token_budget": 5}, "thinking_token_budget"),
    (COMPLETIONS, {"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex"),
    (COMPLETIONS, {"guided_grammar": "root ::= nowhere"}, "guided_grammar"),
    (COMPLETIONS, {"guided_grammar": "start: ("}, "guided_grammar"),
    (COMPLETIONS, {"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs"),
    (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
    (CHAT, {"web_search_options": {}}, "web_search_options"),
    (CHAT, {"functions": [{"name": "f"}]}, "functions"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
    (CHAT, {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools"),
    (CHAT, {"response_format": {"type": "structural_tag"}}, "response_format"),
    (RESPONSES, {"input": []}, "input"),
    (RESPONSES, {"input": "a" * CONTEXT}, "input"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "input"),
    (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input"),
    (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
    (RESPONSES, {"background": True}, "background"),
    (RESPONSES, {"max_output_tokens": 0}, "max_output_tokens"),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools"),
    (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include"),
    (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": nested(100)}}}, "text"),
    (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text"),
    (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
    (CHAT, {"max_completion_tokens": CONTEXT}, "max_completion_tokens"),
    (CHAT, {"max_completion_tokens": 2, "max_tokens": 3}, "max_completion_tokens"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
    (CHAT, {"messages": [{"role": "king", "content": "x"}]}, "messages"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    (CHAT, schema_format({"type": "nonsense"}), "response_format"),
    (CHAT, schema_format({"type": "string", "pattern": "("}), "response_format"),
    (CHAT, schema_format({"$ref": "#/nowhere"}), "response_format"),
    (CHAT, schema_format({"type": "integer", "minimum": 2, "maximum": 1}), "response_format"),
    (CHAT, schema_format(nested(100)), "response_format"),
    (CHAT, schema_format(CHAIN), "response_format"),
    (CHAT, schema_format({"const": "x" * 300_000}), "response_format"),
    (CHAT, {"structured_outputs": {"regex": "a?" * 100_000}}, "structured_outputs"),
    ("/tokenize", {"prompt": "a", "add_generation_prompt": True}, "add_generation_prompt"),
    ("/detokenize", {"tokens": [301]}, "tokens"),
    ("/detokenize", {"tokens": [1] * 300_000}, "tokens"),
    (COMPLETIONS, {"logit_bias": dict.fromkeys(range(100_000), "bad")}, "logit_bias"),
    (COMPLETIONS, {"stop": ["a"] * 100_000}, "stop"),
    (CHAT, {"structured_outputs": {"json": str([[]] * 1_000_000)}}, "structured_outputs"),
    (COMPLETIONS, {"prompt": [1] * 30_000, "n": 8, "echo": True, "logprobs": 20}, "echo"),
]


def test_a_bad_request_gets_400_with_its_field_and_others_go_on(server):
    good = {"prompt": "a", "max_tokens": 600, "ignore_eos": True, "seed": 1}
    bases = {COMPLETIONS: {"prompt": "a"}, CHAT: {"messages": HELLO}, RESPONSES: {"input": "a"}}
    alone = server.post(COMPLETIONS, good).json()["choices"]
    with open_request(server, good) as beside:
        for path, fields, field in BAD:
            answer = server.post(path, data=json.dumps(bases.get(path, {}) | fields))
            error = answer.json().get("error", {})
            assert (answer.status_code, error.get("param")) == (400, field), answer.text
            assert field in error["message"]
            assert error["type"] == "invalid_request_error"
        assert json.load(beside.getresponse())["choices"] == alone


def test_made_up_fields_cannot_fill_the_log(server):
    for first in range(0, 100_000, 2_500):
        names = map(str, range(first, first + 2_500))
        assert server.post("/tokenize", {"prompt": "a", **dict.fromkeys(names, 1)}).ok
    assert 200 < server.log.count("unknown field") <= 256


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 100_000])
def test_a_body_that_is_no_json_object_gets_400(server, body):
    answer = server.post(COMPLETIONS, data=body)
    assert (answer.status_code, answer.json()["error"]["code"]) == (400, 400)


@pytest.mark.parametrize(("item", "count"), [("[]", 300_000), ('"\\""', 300_000), ("1", 2_100_000)])
def test_a_body_with_too_many_parts_is_refused_unparsed(server, item, count):
    body = '{"prompt": [' + f"{item}," * count  # and no end, which a parser would complain of
    for encoding in ["utf-8", "utf-16"] if len(body) < 2**22 else ["utf-8"]:
        answer = server.post(COMPLETIONS, data=body.encode(encoding))
        assert (answer.status_code, "the body has over" in answer.text) == (400, True)


def test_a_text_of_many_contexts_is_refused_by_its_start_but_can_be_counted(server):
    text = "a" * 7 * CONTEXT
    assert "characters, too many" in server.post(COMPLETIONS, {"prompt": text}).text
    assert server.post("/tokenize", {"prompt": text}).json()["count"] == len(text)


def test_a_text_may_be_full_of_what_json_is_made_of(server):
    assert server.post(COMPLETIONS, {"prompt": "a", "user": '[{",\\' * 300_000}).ok


ODD = [
    10**400,
    -(2**63) - 1,
    2**64,
    float("nan"),
    -float("inf"),
    5e-324,
    1e308,
    chr(0xD800),
    chr(0),
]


def with_one_odd_value(value):
    yield from ODD
    if isinstance(value, dict):
        yield from (value | {name: 1} for name in ODD[-2:])
        for name, x in value.items():
            yield from (value | {name: odd} for odd in with_one_odd_value(x))
    elif isinstance(value, list):
        yield from ([odd] for odd in with_one_odd_value(value[0]))


@pytest.mark.heavy
def test_no_odd_value_anywhere_is_a_server_error(server):
    numbers = "n temperature top_p top_k min_p seed repetition_penalty logprobs"
    completion = {"prompt": [[1]], "echo": True, "logit_bias": {"1": 1}, "stop": ["a"]}
    completion |= dict.fromkeys([*numbers.split(), "presence_penalty", "frequency_penalty"], 1)
    completion |= {"stop_token_ids": [1], "min_tokens": 1, "model": server.name, "user": "a"}
    function = {"name": "f", "description": "d", "parameters": {"properties": {"a": {"const": 1}}}}
    calls = [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]
    parts = [{"type": "text", "text": "a"}]
    chat = {
        "messages": [{"role": "assistant", "content": parts, "name": "a", "tool_calls": calls}],
        "tools": [{"type": "function", "function": function}],
        "tool_choice": "required",
        "chat_template_kwargs": {"a": 1},
    }
    forms = [{"regex": "a"}, {"choice": ["a"]}, {"json": {"type": "number", "minimum": 1}}]
    bodies = [(COMPLETIONS, completion), (CHAT, chat)]
    bodies += [(COMPLETIONS, {"prompt": "a", "structured_outputs": form}) for form in forms]
    newer = {"cache_salt": "a", "bad_words": ["a"], "allowed_token_ids": [1], "request_id": "a"}
    newer |= {"truncate_prompt_tokens": 1, "prompt_logprobs": 1, "best_of": 1, "made_up": 1}
    bodies += [(COMPLETIONS, {"prompt": "a", **newer})]
    bodies += [(COMPLETIONS, {"prompt": "a", "guided_grammar": 'root ::= "a"'})]
    use = {"type": "tool_use", "id": "a", "name": "f", "input": {"a": 1}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": parts}
    for role, block in [("assistant", use), ("user", result)]:
        message = {"messages": [{"role": role, "content": [block]}], "system": parts}
        message |= {"tools": [{"name": "f", "input_schema": function["parameters"]}]}
        message |= {"tool_choice": {"type": "any"}, "thinking": {"type": "disabled"}}
        bodies += [(MESSAGES, message | {"stop_sequences": ["a"]})]
    bodies = [(path, body | {"max_tokens": 2}) for path, body in bodies]
    for item in [{"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}, *HELLO]:
        response = {"input": [item], "tools": [{"type": "function", **function}]}
        response |= {"tool_choice": "required", "metadata": {"a": "b"}, "instructions": "a"}
        bodies += [(RESPONSES, response | {"max_output_tokens": 2, "reasoning": {"effort": "a"}})]
    bodies += [("/tokenize", {"prompt": "a"}), ("/detokenize", {"tokens": [1]})]
    for path, plain in bodies:
        assert server.post(path, plain).ok
        for body in with_one_odd_value(plain):
            answer = server.post(path, data=json.dumps(body))
            assert answer.status_code in (200, 400, 404), (body, answer.text)
    assert "error" not in server.log


def test_what_is_past_a_limit_is_refused_quickly_and_takes_no_memory(server):
    megabyte = b" " * 2**20
    attempts = [
        (413, lambda: server.post(COMPLETIONS, data=megabyte * 9)),
        (413, lambda: server.post(COMPLETIONS, data=iter([megabyte] * 40))),  # of unstated length
        (400, lambda: server.post(COMPLETIONS, {"prompt": "a", "n": 10**9})),
        (
            400,
            lambda: server.post(
                "/tokenize", {"messages": HELLO, "chat_template_kwargs": nested(99)}
            ),
        ),
        (429, lambda: server.post(COMPLETIONS, ENDLESS)),
    ]

    def memory_after(rounds):
        for status, attempt in attempts * rounds:
            start = time.monotonic()
            assert attempt().status_code == status
            assert time.monotonic() - start < 2
        return server.program.memory_info().rss

    with open_request(server, ENDLESS | {"n": 8, "stream": True}):
        eventually(lambda: server.metric("num_requests_waiting") == 6)
        warm = memory_after(2)
        assert memory_after(10) - warm < 30 * 2**20
    eventually(server.is_idle)
    assert server.complete("a", n=8, max_tokens=1).usage.completion_tokens == 8


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_schemathesis_finds_no_server_error(tmp_path):
    examples = 200
    with serving(tiny_checkpoint("llama"), "--max-model-len", 128) as server:
        spec = server.get("/openapi.json").json()
        for schema in spec["components"]["schemas"].values():
            schema["properties"].pop("model", None)  # or most requests would end at a 404
        (tmp_path / "spec.json").write_text(json.dumps(spec))
        command = [Path(sys.executable).with_name("schemathesis"), "run", "spec.json"]
        command += ["--url", server.url, "--checks", "not_a_server_error", "--seed", "1"]
        command += ["--max-examples", str(examples), "--suppress-health-check", "all"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout
        assert server.metric("request_success_total") > 0
