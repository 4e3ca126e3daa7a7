"""Generating from Python, on a tiny model."""

import functools
import json
import os
import re
import shutil
import signal
import threading
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from rankwise.comm import PeerLostError, RankwiseError
from rankwise.serve import (
    LLM,
    LoRARequest,
    RequestError,
    SamplingParams,
    StructuredOutputsParams,
    TokensPrompt,
)
from testkit.models import (
    END,
    random_tokens,
    reference_continuation,
    reference_logits,
    tiny_checkpoint,
)
from testkit.processes import await_end

PROMPT = random_tokens(70)
POISON = 300  # a token whose embedding is NaN


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = shutil.copytree(tiny_checkpoint("llama"), tmp_path_factory.mktemp("llm") / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][POISON] = torch.nan
    weights["lm_head.weight"][POISON] = 0
    save_file(weights, folder / "model.safetensors")
    (folder / "generation_config.json").write_text('{"top_k": 1, "max_new_tokens": 7}')
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(
        folder, tensor_parallel_size=2, pipeline_parallel_size=2, max_num_batched_tokens=50
    ) as llm:
        yield llm


def run(llm, prompt=PROMPT, **params):
    defaults = {"temperature": 0, "logit_bias": {POISON: -100}}
    return llm.generate({"prompt_token_ids": prompt}, SamplingParams(**defaults | params))[0]


@pytest.fixture
def expected(folder):
    return functools.partial(reference_continuation, folder, PROMPT)


def test_results_keep_the_order_of_their_prompts(llm, capfd):
    params = [SamplingParams(n=n, max_tokens=9 - n, top_k=1, ignore_eos=True) for n in (1, 2, 3)]
    results = llm.generate(["a", {"prompt": "bb"}, {"prompt_token_ids": [99] * 3}], params)
    assert [r.prompt for r in results] == ["a", "bb", None]
    assert [bytes(r.prompt_token_ids) for r in results] == [b"a", b"bb", b"ccc"]
    assert [[len(o.token_ids) for o in r.outputs] for r in results] == [[8], [7, 7], [6, 6, 6]]
    assert re.search(r"Generating: 100%.*6/6", capfd.readouterr().err)


def test_the_models_defaults_apply_without_params(llm, expected, capfd):
    (result,) = llm.generate({"prompt_token_ids": PROMPT}, use_tqdm=False)
    assert (result.outputs[0].token_ids, capfd.readouterr().err) == (expected(7), "")


def test_logprobs_of_prompt_and_output_match_transformers(llm, folder):
    run(llm)  # a cached prefix must not hide the prompt's logprobs
    result = run(llm, logprobs=2, prompt_logprobs=0, max_tokens=5)
    output = result.outputs[0]
    tokens = PROMPT + output.token_ids
    table = reference_logits(folder, tokens).log_softmax(1)
    wanted = [table[position, token].item() for position, token in enumerate(tokens[1:])]
    none, *found = result.prompt_logprobs + output.logprobs
    assert none is None
    assert [x[token].logprob for x, token in zip(found, tokens[1:], strict=True)] == pytest.approx(
        wanted, abs=1e-4
    )
    assert output.cumulative_logprob == pytest.approx(sum(wanted[-5:]), abs=1e-4)


def test_the_repetition_penalty_matches_transformers(llm, expected):
    tokens = run(llm, repetition_penalty=1.8, max_tokens=40, ignore_eos=True).outputs[0].token_ids
    assert tokens == expected(40, repetition_penalty=1.8) != expected(40)


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_negative_penalties_make_tokens_recur(llm, expected, penalty):
    tokens = run(llm, max_tokens=60, ignore_eos=True, **{penalty: -2}).outputs[0].token_ids
    assert len(set(tokens)) < len(set(expected(60)))


def test_ways_to_end(llm, expected):
    def ending(**params):
        output = run(llm, **params).outputs[0]
        return output.token_ids, output.finish_reason

    first = expected(3)
    assert ending(stop_token_ids=first[2:]) == (first, "stop")
    assert ending(logit_bias={END: 100}) == ([END], "stop")
    assert ending(logit_bias={END: 100}, min_tokens=3) == ([*first, END], "stop")
    assert ending(logit_bias={END: 100}, ignore_eos=True, max_tokens=2) == ([END] * 2, "length")
    assert ending(logit_bias={7: 100}, max_tokens=None) == ([7] * (512 - 70), "length")


def test_max_tokens_past_the_context_runs_to_the_limit(llm):
    output = run(llm, [1] * 500, max_tokens=10_000, ignore_eos=True).outputs[0]
    assert (len(output.token_ids), output.finish_reason) == (12, "length")


def test_a_result_says_which_request_it_is_and_what_stopped_it(llm):
    say_a = {"logit_bias": {97: 100}}
    asked = [{"stop": ["b", "aa"]}, {"stop_token_ids": [97]}, {"max_tokens": 1}]
    asked += [{**each, "include_stop_str_in_output": True} for each in asked[:2]]
    params = [SamplingParams(**say_a, **each) for each in asked]
    params += [SamplingParams(logit_bias={END: 100})]
    results = llm.generate([TokensPrompt(prompt_token_ids=[1])] * 6, params)
    assert [(r.outputs[0].text, r.outputs[0].stop_reason) for r in results] == [
        *(("", "aa"), ("", 97), ("a", None), ("aa", "aa"), ("a", 97), ("", None))
    ]
    assert all(result.finished and result.outputs[0].finished() for result in results)
    first = int(run(llm).request_id) - 6
    assert [result.request_id for result in results] == [str(first + i) for i in range(6)]


def test_bad_words_and_allowed_tokens_match_transformers(llm, folder):
    letters, options = list(b"abcdef"), {"max_tokens": 40, "ignore_eos": True}
    others = {"suppress_tokens": [token for token in range(301) if token not in letters]}
    free = run(llm, allowed_token_ids=letters, **options).outputs[0]
    assert free.token_ids == reference_continuation(folder, PROMPT, 40, **others)
    words = [free.text[2:4], free.text[20:23], "f"]
    held = run(llm, allowed_token_ids=letters, bad_words=words, **options).outputs[0]
    ids = [list(word.encode()) for word in words]
    assert held.token_ids == reference_continuation(folder, PROMPT, 40, bad_words_ids=ids, **others)
    assert not any(word in held.text for word in words)


def test_a_salt_separates_the_prefix_cache_and_changes_no_token(llm):
    prompt, params = random_tokens(70, seed=9), SamplingParams(top_k=1, logit_bias={POISON: -100})
    results = [
        llm.generate({"prompt_token_ids": prompt, "cache_salt": salt}, params)[0]
        for salt in (None, "a", "b", "a", None)
    ]
    assert [result.num_cached_tokens for result in results] == [0, 0, 0, 64, 64]
    assert len({tuple(result.outputs[0].token_ids) for result in results}) == 1


def test_chat_gives_its_prompt_as_the_tokenizer_renders_it(llm):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]
    template = (
        "{% for m in messages %}{{ m.content }}.{% endfor %}{{ '>' * add_generation_prompt }}"
    )
    for options, prompt in [
        ({}, "Hi.Well.>"),
        ({"add_generation_prompt": False}, "Hi.Well."),
        ({"add_generation_prompt": False, "continue_final_message": True}, "Hi.Well"),
        ({"continue_final_message": True}, "Hi.Well"),
    ]:
        (result,) = llm.chat(messages, chat_template=template, **options)
        assert (result.prompt, result.prompt_token_ids) == (
            prompt,
            llm.get_tokenizer().encode(prompt),
        )


def test_vllms_keywords_are_taken_unless_they_would_change_the_answer(llm):
    params = SamplingParams(max_tokens=1, top_k=1, spaces_between_special_tokens=False, best_of=1)
    assert llm.generate([[1, 2]], params, lora_request=None)[0].prompt_token_ids == [1, 2]
    with pytest.raises(RequestError, match="lora_request asks for a LoRA adapter"):
        llm.generate("a", params, lora_request=LoRARequest("a", 1, "adapter"))
    with pytest.raises(RequestError, match=r"LLM\.chat has no keyword 'tool'; did you mean tools"):
        llm.chat([], tool=[])
    with pytest.raises(RequestError, match="multi_modal_data"):
        llm.generate({"prompt": "a", "multi_modal_data": {"image": 1}})


def test_seeds(llm):
    def samples(seed):
        return [tuple(o.token_ids) for o in run(llm, temperature=1, n=3, seed=seed).outputs]

    assert samples(1) == samples(1)
    assert len({*samples(1), *samples(-1), *samples(None), *samples(None)}) == 12


@pytest.mark.parametrize(
    ("form", "holds"),
    [
        ({"regex": r"[a-f]{3}-\d\d"}, lambda text: re.fullmatch(r"[a-f]{3}-\d\d", text)),
        ({"choice": ['"yes"', "nö"]}, lambda text: text in ('"yes"', "nö")),
        ({"json": '{"enum": [[1], null]}'}, lambda text: json.loads(text) in ([1], None)),
        ({"grammar": 'root ::= "a" ("b" | "c")'}, lambda text: text in ("ab", "ac")),
        ({"grammar": '?start: "x" /[0-9]/'}, lambda text: re.fullmatch(r"x\d", text)),
        (
            {"json": {"const": [1]}, "whitespace_pattern": "_"},
            lambda text: text.replace("_", "") == "[1]",
        ),
    ],
)
def test_even_a_random_model_keeps_to_a_structured_output(llm, form, holds):
    form = StructuredOutputsParams(**form)
    outputs = run(llm, temperature=1, seed=0, n=6, structured_outputs=form).outputs
    assert all(holds(output.text) and output.finish_reason == "stop" for output in outputs)


@pytest.mark.parametrize(
    ("prompt", "params", "field"),
    [
        ([], {}, "prompt"),
        ([301], {}, "prompt"),
        ([1] * 512, {}, "prompt"),
        ([1], {"max_tokens": 600, "min_tokens": 512}, "min_tokens"),
        ([1], {"bad_words": "one string"}, "bad_words"),
        ([1], {"use_beam_search": True}, "use_beam_search"),
        ([1], {"best_of": 2}, "best_of"),
        ([1], {"temprature": 1}, "temprature"),
        ([1], {"max_tokens": 0}, "max_tokens"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"logit_bias": {301: 1}}, "logit_bias"),
        ([1], {"structured_outputs": StructuredOutputsParams(regex="(")}, "structured_outputs"),
    ],
)
def test_bad_requests_name_their_field(llm, prompt, params, field):
    with pytest.raises(ValueError, match=field) as caught:
        run(llm, prompt, **params)
    assert caught.value.field == field


def test_a_nan_fails_its_own_request_and_spoils_no_block(llm, expected):
    with pytest.raises(RankwiseError, match="not finite"):
        run(llm, [POISON] * 31)
    assert run(llm).outputs[0].token_ids == expected(16)


@pytest.mark.heavy
def test_structured_output_is_refused_if_the_tokenizer_hides_its_bytes(folder, tmp_path):
    folder = shutil.copytree(folder, tmp_path / "model")
    written = json.loads((folder / "tokenizer.json").read_text())
    written["decoder"] = {"type": "Metaspace", "replacement": "_", "prepend_scheme": "always"}
    (folder / "tokenizer.json").write_text(json.dumps(written))
    with LLM(folder, max_restarts=3) as llm:
        with pytest.raises(ValueError, match="structured_outputs needs a model with"):
            run(llm, structured_outputs=StructuredOutputsParams(regex="a"))
        assert run(llm, max_tokens=1).outputs[0].token_ids


def test_a_killed_worker_is_named_and_the_rest_end(llm):
    """It comes last, since it spoils the fixture."""
    pids = [w.metadata.pid for w in llm._service.engine_client.engine.executor.group.workers]
    threading.Timer(0.2, os.kill, (pids[3], signal.SIGKILL)).start()
    start = time.monotonic()
    with pytest.raises(PeerLostError, match=rf"rank 3 \(pid {pids[3]} .* killed by signal 9"):
        run(llm, n=128, max_tokens=400, ignore_eos=True)
    assert time.monotonic() - start < 0.2 + 5
    await_end(pids)
    with pytest.raises(PeerLostError):
        run(llm)
