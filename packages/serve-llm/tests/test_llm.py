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
from rankwise.serve import LLM, SamplingParams, StructuredOutputsParams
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
        ([1], {"max_tokens": 512}, "max_tokens"),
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
