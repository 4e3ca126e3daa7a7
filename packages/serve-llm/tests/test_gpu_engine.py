"""`LLM(device="cuda")` against the CPU. In a file by itself, since an engine needs whole GPUs."""

import sys

import pytest
import torch

from rankwise.serve import LLM, SamplingParams, StructuredOutputsParams
from testkit.gpus import environment
from testkit.models import random_tokens, tiny_checkpoint

PROMPT = random_tokens(35)

pytestmark = pytest.mark.timeout(600)


def layouts():
    """With fewer GPUs than ranks, the ranks share them."""
    for tp, pp, eager in [(2, 2, False), (1, 1, False), (1, 1, True), (2, 1, False), (1, 2, False)]:
        yield pytest.param("gpu", tp, pp, eager, marks=pytest.mark.gpu)
        if not eager:
            marks = () if (tp, pp) == (2, 2) else pytest.mark.heavy
            yield pytest.param("interpreter", tp, pp, eager, marks=marks)


@pytest.mark.parametrize(("place", "tp", "pp", "eager"), list(layouts()))
def test_the_engine_answers_as_it_does_on_the_cpu(place, tp, pp, eager, capfd):
    model = tiny_checkpoint("llama", num_hidden_layers=2)
    prompts = [{"prompt_token_ids": PROMPT[:length]} for length in (35, 3, 7)]
    common = {"max_tokens": 3, "logprobs": 2, "seed": 5}
    form = StructuredOutputsParams(regex="[a-f]{9}")
    params = [
        SamplingParams(temperature=0, prompt_logprobs=1, **common),
        SamplingParams(top_p=0.9, top_k=50, repetition_penalty=1.5, presence_penalty=1, **common),
        SamplingParams(structured_outputs=form, **common),
    ]

    def answers(**options):
        with LLM(model, max_num_batched_tokens=24, max_num_seqs=8, **options) as llm:
            results = llm.generate(prompts, params, use_tqdm=False)
            workers = llm._service.engine_client.engine.executor.group
            has_triton = workers.execute(lambda: "triton" in sys.modules)
        assert set(has_triton) == {options["device"] == "cuda"}
        scored = [
            *results[0].prompt_logprobs[1:],
            *(x for r in results for x in r.outputs[0].logprobs),
        ]
        logprobs = [{token: each.logprob for token, each in place.items()} for place in scored]
        return [result.outputs[0].token_ids for result in results], logprobs

    with environment(place):
        tokens, logprobs = answers(
            device="cuda", tensor_parallel_size=tp, pipeline_parallel_size=pp, enforce_eager=eager
        )
    log = capfd.readouterr().err
    assert ("TRITON_INTERPRET is set" in log) == (place == "interpreter")
    assert ("ranks share" in log) == (place == "gpu" and tp * pp > torch.cuda.device_count())
    their_tokens, their_logprobs = answers(device="cpu")
    assert tokens == their_tokens
    assert logprobs == [pytest.approx(each, abs=1e-3) for each in their_logprobs]
