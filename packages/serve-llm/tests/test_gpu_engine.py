"""`LLM(device="cuda")` against references. In a file by itself, as an engine needs whole GPUs."""

import sys

import pytest
import torch

from rankwise.serve import LLM, LoRARequest, SamplingParams, StructuredOutputsParams
from testkit import speculation
from testkit.adapters import peft_logprobs, tiny_adapter
from testkit.embedders import in_old_format, reference_embeddings, with_end_token
from testkit.gpus import HEAVY_PLACES, environment
from testkit.models import MIXTURES, random_tokens, tiny_checkpoint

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


@pytest.mark.parametrize("place", HEAVY_PLACES)
@pytest.mark.parametrize(
    ("family", "length", "layout"),
    [
        ("granitemoe", 35, {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("gemma2", 56, {"tensor_parallel_size": 2}),  # blocks leave its window
        ("phi4", 70, {"pipeline_parallel_size": 2}),  # only the longest takes the long factors
    ],
)
def test_requests_with_and_without_adapters_score_as_in_peft(place, family, length, layout):
    model, prompt = tiny_checkpoint(family, num_hidden_layers=2), random_tokens(length)
    targets = {"target_modules": ["q_proj", "v_proj", "o_proj"]} if family in MIXTURES else {}
    adapters = [tiny_adapter(model, **targets), None, tiny_adapter(model, seed=1, r=7, **targets)]
    requests = [each and LoRARequest("adapter", 1, each) for each in adapters]
    prompts = [{"prompt_token_ids": prompt[:count]} for count in (length, 3, 7)]
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=0, prompt_logprobs=0)
    options = {"max_num_batched_tokens": 40, "max_num_seqs": 3, "enable_lora": True} | layout
    with environment(place), LLM(model, device="cuda", **options) as llm:
        results = llm.generate(prompts, params, use_tqdm=False, lora_request=requests)
    for adapter, result in zip(adapters, results, strict=True):
        tokens = [*result.prompt_token_ids, *result.outputs[0].token_ids]
        scored = zip(
            tokens[1:], [*result.prompt_logprobs[1:], *result.outputs[0].logprobs], strict=True
        )
        found = [each[token].logprob for token, each in scored]
        assert found == pytest.approx(peft_logprobs(model, adapter, tokens), abs=1e-3)


@pytest.mark.parametrize("place", HEAVY_PLACES)
def test_embeddings_are_those_of_sentence_transformers(place, tmp_path):
    folder = in_old_format(with_end_token("qwen3", tmp_path / "model", num_hidden_layers=1), "mean")
    texts = ["a", "This one is cut into several chunks."]
    options = {"max_num_batched_tokens": 24, "max_num_seqs": 2, "tensor_parallel_size": 2}
    with environment(place), LLM(folder, device="cuda", **options) as llm:
        found = torch.tensor([each.outputs.embedding for each in llm.embed(texts, use_tqdm=False)])
    torch.testing.assert_close(found, reference_embeddings(folder, texts), atol=1e-4, rtol=0)


@pytest.mark.parametrize("place", HEAVY_PLACES)
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_guesses_are_checked_as_on_the_cpu(place, method):
    model, params = (
        tiny_checkpoint("llama", num_hidden_layers=1),
        speculation.varied_params(12)[::4],
    )
    config = {"method": method, "model": model if method == "draft_model" else None}
    config |= {"num_speculative_tokens": 3, "adaptive": False}

    def tokens(**options):
        with LLM(model, max_num_seqs=4, **options) as llm:
            found = speculation.answers(llm, params, list(b"abcabbacbcaacb"))
            accepted = sum(llm._service.engine_client.stats.drafts.accepted)
        return [outputs[0].token_ids for _, outputs in found], accepted

    with environment(place):
        found, accepted = tokens(device="cuda", speculative_config=config)
    assert found == tokens(device="cpu", speculative_config={"method": "none"})[0]
    assert accepted > 0
