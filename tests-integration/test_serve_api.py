"""The HTTP API on a real model, through the `openai` client."""

import json
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import jsonschema
import openai
import pydantic
import pytest
import requests
from transformers import AutoTokenizer

from testkit.models import SMOL, reference_continuation, reference_continuations, reference_logits
from testkit.processes import eventually, listening_addresses
from testkit.servers import serving

PROMPT = "The capital of France is"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def server():
    with serving(SMOL, "-tp", 2, "-pp", 2, "--dtype", "float32", api_key="sesame") as server:
        yield server


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


def test_models_version_and_health(server):
    assert [(card.id, card.root) for card in server.client.models.list()] == [(SMOL, SMOL)]
    assert server.get("/version").json() == {"version": version("rankwise-serve")}
    assert server.get("/health").status_code == 200
    with pytest.raises(openai.NotFoundError, match="'gpt-4' is not served here"):
        server.client.completions.create(model="gpt-4", prompt="a")


def test_only_health_answers_without_the_key_and_only_loopback_listens(server):
    paths = [*server.get("/openapi.json").json()["paths"], "/openapi.json", "/health/", "/nowhere"]
    assert len(paths) == 16
    for path in paths:
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            status = requests.get(server.url + path, headers=headers, timeout=10).status_code
            assert status == (200 if path == "/health" else 401)
    assert listening_addresses(process.pid for process in server.processes()) == {"127.0.0.1"}


def test_greedy_completions_equal_transformers(server, tokenizer):
    prompts = [PROMPT, "def fibonacci(n):", "Once upon a time,"]
    answer = server.complete(prompts, max_tokens=32, temperature=0, extra_body={"ignore_eos": True})
    encoded = [tokenizer.encode(prompt) for prompt in prompts]
    assert [choice.text for choice in answer.choices] == [
        tokenizer.decode(tokens, skip_special_tokens=True)
        for tokens in reference_continuations(SMOL, encoded, 32)
    ]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (
        sum(map(len, encoded)),
        96,
    )


def test_a_stream_has_one_choice_a_chunk_then_usage_and_equals_the_whole(server):
    options = {"n": 2, "seed": 5, "max_tokens": 8, "logprobs": 1}
    whole = server.complete([PROMPT, "Hello"], **options)
    *chunks, last = server.complete(
        [PROMPT, "Hello"], stream=True, stream_options={"include_usage": True}, **options
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    pieces = [piece for (piece,) in (chunk.choices for chunk in chunks)]
    assert len({choice.text for choice in whole.choices}) == 4
    for choice in whole.choices:
        own = [piece for piece in pieces if piece.index == choice.index]
        assert "".join(piece.text for piece in own) == choice.text
        assert [piece.logprobs.token_logprobs[0] for piece in own] == choice.logprobs.token_logprobs
        assert [p.finish_reason for p in own] == [None] * (len(own) - 1) + [choice.finish_reason]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_a_prompt_as_lm_eval_asks(server, tokenizer, max_tokens):
    text = f"{PROMPT} Paris, a city on the Seine."
    tokens = tokenizer.encode(text)
    answer = server.complete([tokens], echo=True, logprobs=1, max_tokens=max_tokens, temperature=0)
    (choice,) = answer.choices
    table = reference_logits(SMOL, tokens).log_softmax(1)
    expected = [table[position, token].item() for position, token in enumerate(tokens[1:])]
    none, *found = choice.logprobs.token_logprobs
    assert (none, len(found)) == (None, len(expected) + max_tokens)
    assert found[: len(expected)] == pytest.approx(expected, abs=1e-3)
    likeliest = [max(top.values()) for top in choice.logprobs.top_logprobs[1 : len(tokens)]]
    assert likeliest == pytest.approx(table[:-1].amax(1).tolist(), abs=1e-3)
    assert choice.text.startswith(text)
    for offset, token in zip(
        choice.logprobs.text_offset, choice.logprobs.tokens[: len(tokens)], strict=False
    ):
        assert choice.text.startswith(token, offset)
    assert answer.usage.completion_tokens == max_tokens


def test_chat_uses_the_template_and_equals_transformers(server, tokenizer):
    tokens = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    expected = reference_continuation(SMOL, tokens, 6)
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    answer = server.chat(
        parts, temperature=0, max_completion_tokens=6, logprobs=True, top_logprobs=2
    )
    (choice,) = answer.choices
    assert (choice.message.role, choice.message.content) == (
        "assistant",
        tokenizer.decode(expected),
    )
    assert answer.usage.prompt_tokens == len(tokens)
    assert (
        b"".join(bytes(x.bytes) for x in choice.logprobs.content).decode() == choice.message.content
    )
    assert all(
        x.top_logprobs[0].logprob == x.logprob > x.top_logprobs[1].logprob
        for x in choice.logprobs.content
    )
    assert server.post("/tokenize", {"messages": QUESTION}).json()["tokens"] == tokens


def test_the_clients_stream_helper_assembles_a_chat(server):
    options = {"model": SMOL, "messages": QUESTION, "temperature": 0, "stop": "."}
    with server.client.chat.completions.stream(**options) as stream:
        (choice,) = stream.get_final_completion().choices
    assert (choice.message.content, choice.finish_reason) == (
        "The capital of France is Paris",
        "stop",
    )


def test_tokenize_and_detokenize(server, tokenizer):
    text = "naïve 😀"
    answer = server.post("/tokenize", {"model": SMOL, "prompt": text}).json()
    assert (answer["tokens"], answer["max_model_len"]) == (tokenizer.encode(text), 8192)
    assert server.post("/detokenize", {"tokens": answer["tokens"]}).json() == {"prompt": text}


def test_logit_bias_decides(server, tokenizer):
    (token,) = tokenizer.encode(" Rome")
    answer = server.complete(PROMPT, logit_bias={str(token): 100}, max_tokens=2)
    assert answer.choices[0].text == " Rome Rome"


class Place(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12)
    is_capital: bool


class Trip(pydantic.BaseModel):
    to: Place
    days: int = pydantic.Field(ge=1, le=9)


def test_structured_output_parses_into_the_clients_class(server):
    answer = server.client.chat.completions.parse(
        model=SMOL, messages=QUESTION, response_format=Trip, n=2, seed=0, max_tokens=80
    )
    assert [type(choice.message.parsed) for choice in answer.choices] == [Trip, Trip]
    (choice,) = server.chat(QUESTION, response_format={"type": "json_object"}, max_tokens=3).choices
    assert choice.message.content.startswith("{")


def test_forced_tool_calls_keep_to_the_tools_schemas(server):
    tools = [openai.pydantic_function_tool(Place), openai.pydantic_function_tool(Trip)]
    options = {"temperature": 0, "max_tokens": 90, "parallel_tool_calls": False}
    named = {"type": "function", "function": {"name": "Trip"}}
    for offered, choice, reason in [(tools[1:], "required", "tool_calls"), (tools, named, "stop")]:
        (answer,) = server.chat(QUESTION, tools=offered, tool_choice=choice, **options).choices
        (call,) = answer.message.tool_calls
        assert (call.function.name, answer.message.content, answer.finish_reason) == (
            "Trip",
            None,
            reason,
        )
        jsonschema.validate(json.loads(call.function.arguments), Trip.model_json_schema())
    with pytest.raises(openai.BadRequestError, match="--enable-auto-tool-choice"):
        server.chat(QUESTION, tools=tools)


def test_metrics_count_what_was_served(server):
    names = [
        *("prompt_tokens_total", "generation_tokens_total", "request_success_total"),
        *("prefix_cache_queries_total", "prefix_cache_hits_total", "num_preemptions_total"),
        *("time_to_first_token_seconds_count", "inter_token_latency_seconds_count"),
        "e2e_request_latency_seconds_count",
    ]
    before = list(map(server.metric, names))
    for _ in range(2):
        server.complete(list(range(100, 170)), max_tokens=3, extra_body={"ignore_eos": True})
    gains = [server.metric(name) - old for name, old in zip(names, before, strict=True)]
    assert gains == [140, 6, 2, 140, 64, 0, 2, 4, 2]
    assert server.is_idle()
    assert f'vllm:num_requests_running{{model_name="{SMOL}"}} 0' in server.get("/metrics").text


def test_hanging_up_frees_the_blocks_even_in_the_middle_of_a_long_step(server):
    with server.complete(list(range(5000)), stream=True):
        eventually(lambda: server.metric("kv_cache_usage_perc") > 0)
    eventually(server.is_idle, seconds=1)


def test_requests_that_arrive_together_get_what_they_get_alone(server):
    def ask(seed):
        answer = server.complete(f"Fact {seed}:" * (1 + seed), seed=seed, max_tokens=6, logprobs=2)
        return answer.choices

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == list(map(ask, range(8)))


def test_prompt_logprobs_and_token_ids_on_both_routes(server, tokenizer):
    extra = {"prompt_logprobs": 2, "return_token_ids": True, "return_tokens_as_token_ids": True}
    options = {"max_tokens": 3, "temperature": 0, "extra_body": extra}
    chat, (completion,) = (
        server.chat(QUESTION, logprobs=True, **options),
        server.complete(PROMPT, logprobs=0, **options).choices,
    )
    assert completion.prompt_token_ids == tokenizer.encode(PROMPT)
    for answer, choice in [(chat, chat.choices[0]), (completion, completion)]:
        tokens, (none, *rows) = answer.prompt_token_ids, answer.prompt_logprobs
        table = reference_logits(SMOL, tokens).log_softmax(1)
        assert (none, choice.token_ids) == (None, reference_continuation(SMOL, tokens, 3))
        for row, token, expected in zip(rows, tokens[1:], table[:-1], strict=True):
            assert set(map(int, row)) == {token, *expected.topk(2).indices.tolist()}
            assert row[str(token)]["logprob"] == pytest.approx(expected[token].item(), abs=1e-3)
    assert completion.logprobs.tokens == [f"token_id:{x}" for x in completion.token_ids]
    assert chat.choices[0].logprobs.content[0].token == f"token_id:{chat.choices[0].token_ids[0]}"
    first, *_ = chunks = list(server.chat(QUESTION, stream=True, **options))
    assert (first.prompt_token_ids, first.prompt_logprobs) == (
        chat.prompt_token_ids,
        chat.prompt_logprobs,
    )
    streamed = [x for chunk in chunks for x in chunk.choices[0].to_dict().get("token_ids", ())]
    assert streamed == chat.choices[0].token_ids


def test_usage_can_come_with_every_chunk(server):
    asked = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.complete(PROMPT, max_tokens=3, temperature=0, stream=True, stream_options=asked)
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 3, 3]


def test_cached_tokens_are_counted_within_one_salt(server):
    def cached(salt):
        answer = server.complete(
            list(range(200, 270)), n=2, max_tokens=1, extra_body={"cache_salt": salt}
        )
        return answer.usage.prompt_tokens_details.cached_tokens

    assert list(map(cached, ["a", "b", None, "a", None])) == [0, 0, 0, 64, 64]


def test_vllms_ways_to_shape_a_prompt_and_an_answer(server, tokenizer):
    def choice(prompt=PROMPT, **fields):
        return server.complete(prompt, temperature=0, max_tokens=6, extra_body=fields).choices[0]

    kept = choice(stop=".", include_stop_str_in_output=True)
    assert (kept.text, kept.stop_reason) == (" Paris.", ".")
    assert "Paris" not in choice(bad_words=["Paris"]).text
    assert choice(guided_choice=["Rome", "Oslo"]).text in ("Rome", "Oslo")
    assert choice(guided_json={"const": 7}, guided_decoding_backend="outlines").text == "7"
    count, junk = len(tokenizer.encode(PROMPT)), "word\n" * 100_000
    cut = choice(junk + PROMPT, truncate_prompt_tokens=count, echo=True)
    assert cut.text == PROMPT + choice().text
    assert (
        choice(f"{PROMPT} {junk}", truncate_prompt_tokens=count, truncation_side="right").text
        == choice().text
    )


def test_the_same_question_gets_the_same_answer_on_every_route(server):
    options = {"seed": 3, "temperature": 0.9}
    expected = server.chat(QUESTION, max_tokens=12, **options).choices[0].message.content
    response = server.post("/v1/responses", {"input": QUESTION, "max_output_tokens": 12, **options})
    message = server.post("/v1/messages", {"messages": QUESTION, "max_tokens": 12, **options})
    assert response.json()["output"][0]["content"][0]["text"] == expected
    assert message.json()["content"] == [{"type": "text", "text": expected}]
