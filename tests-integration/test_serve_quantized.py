"""Quantised models from the command line, through real clients."""

import json

import pytest

from rankwise.serve import LLM, SamplingParams
from testkit.models import SMOL
from testkit.processes import run
from testkit.quantized import MIXED
from testkit.servers import RANKWISE, serving


def test_a_gguf_file_gives_one_ranks_bits_on_four_and_through_a_restart():
    with LLM(MIXED, device="cpu") as llm:
        params = SamplingParams(seed=3, logprobs=0, max_tokens=300, ignore_eos=True)
        (output,) = llm.generate("the License", params)[0].outputs
    pairs = zip(output.logprobs, output.token_ids, strict=True)
    expected = [logprobs[token].logprob for logprobs, token in pairs]

    with serving(MIXED, "-tp", 2, "-pp", 2, "--device", "cpu") as server:
        assert "weights Q4_K_M, kernels native" in server.log
        options = {"seed": 3, "logprobs": 0, "max_tokens": 300, "extra_body": {"ignore_eos": True}}
        for restarts in (0, 1):
            (choice,) = server.complete("the License", **options).choices
            assert choice.logprobs.token_logprobs == expected
            assert server.metric("worker_restarts_total") == restarts
            if not restarts:
                server.workers()[1].kill()
                server.await_log("error: rank 1")
        schema = {"name": "answer", "schema": {"enum": [["a"], 7]}}
        answer = server.chat("Hi", response_format={"type": "json_schema", "json_schema": schema})
        assert json.loads(answer.choices[0].message.content) in (["a"], 7)


@pytest.mark.heavy
def test_bench_serve_takes_its_tokenizer_from_the_servers_gguf_file():
    with serving(MIXED, "--device", "cpu") as server:
        sizes = ["--num-prompts", "2", "--random-input-len", "8", "--random-output-len", "4"]
        result = run([RANKWISE, "bench", "serve", "--base-url", server.url, *sizes])
    assert result.returncode == 0, result.stderr


@pytest.mark.heavy
def test_a_published_model_is_quantised_by_one_flag():
    flags = ["--temperature", "0", "--max-tokens", "3", "--device", "cpu", "-q", "q8_0"]
    result = run([RANKWISE, "generate", SMOL, "The capital of France is", *flags])
    assert (result.stdout.startswith(" Paris"), "weights q8_0" in result.stderr) == (True, True)
