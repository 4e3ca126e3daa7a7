"""The same bits, whatever the layout and whatever else the engine is doing."""

import functools
import itertools
import os
import signal

import pytest
from transformers import AutoTokenizer

from rankwise.serve import LLM, SamplingParams
from rankwise.serve._config import EngineOptions
from rankwise.serve._engine.cache_sizing import block_bytes
from rankwise.serve._engine.sizing import make_plan
from rankwise.serve._models.loaders.model_info import read_model
from rankwise.serve._models.loaders.source import ModelSource
from testkit.clusters import ray_cluster
from testkit.models import (
    FAMILIES,
    SMOL,
    random_tokens,
    reference_continuations,
    reference_logits,
    tiny_checkpoint,
)
from testkit.processes import run
from testkit.servers import RANKWISE

heavy = pytest.mark.heavy
MODELS = [SMOL, *FAMILIES, "gemma3_text", "phi4", "qwen2_moe", "olmoe"]
PROMPTS = ["The capital of France is", "def fibonacci(n):", "Once upon a time,"]
# Over a block long, even in a real tokenizer's tokens.
STORY = "On 3 May 1871 the river rose 12 feet, and by 9 at night 240 houses stood in it. Then"
SAMPLED = SamplingParams(seed=7, top_p=0.95, max_tokens=70, ignore_eos=True, logprobs=5)


def checkpoint(model):
    if model == "mistral":  # all its layers slide, so in a narrow window a sequence hardly grows
        return tiny_checkpoint(model, sliding_window=70)
    return model if model == SMOL else tiny_checkpoint(model)


def start(model, tp=1, pp=1, launcher="mp", **options):
    return LLM(
        checkpoint(model),
        tensor_parallel_size=tp,
        pipeline_parallel_size=pp,
        trust_remote_code=True,
        **{"distributed_executor_backend": launcher, "max_model_len": 160} | options,
    )


def sample(llm, others=0):
    """The sample's tokens and logprobs. It comes last, so it is the first to be preempted."""
    prompts = [{"prompt_token_ids": random_tokens(3 + seed, seed)} for seed in range(others)]
    params = [SamplingParams(max_tokens=90, ignore_eos=True, seed=0)] * others
    return llm.generate([*prompts, STORY], [*params, SAMPLED], use_tqdm=False)[-1].outputs[0]


def bytes_of_blocks(model, count, pp=2, dtype="float16"):
    source = ModelSource(str(checkpoint(model)))
    options = EngineOptions(pipeline_parallel_size=pp, dtype=dtype)
    plan = make_plan(options, read_model(source, trust_remote_code=True)[0])
    return count * max(block_bytes(plan, shard) for shard in plan.shards)


@functools.cache
def alone(model):
    with start(model, dtype="float16", enable_prefix_caching=False) as llm:
        return sample(llm)


@pytest.mark.parametrize(
    "model",
    ["qwen2", *(pytest.param(model, marks=heavy) for model in MODELS if model != "qwen2")],
)
def test_batching_chunking_caching_preemption_and_a_crash_change_no_bit(model, monkeypatch):
    expected = alone(model)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    cache = bytes_of_blocks(model, 38)  # enough for sixteen sequences to start, and not to end
    options = {"max_num_batched_tokens": 23, "kv_cache_memory_bytes": cache, "max_restarts": 1}
    with start(model, pp=2, dtype="float16", **options) as llm:
        engine_client = llm._service.engine_client
        assert (sample(llm), engine_client.stats.prefix_hits) == (expected, 0)
        assert sample(llm) == expected
        assert engine_client.stats.prefix_hits > 0
        assert sample(llm, others=15) == expected
        assert engine_client.stats.preemptions > 0

        first_workers = engine_client.engine.executor.group
        deliver, tokens = llm._extend, itertools.count()

        def crash_after_ten_tokens(*arguments):
            if next(tokens) == 10:
                os.kill(first_workers.workers[0].metadata.pid, signal.SIGKILL)
            deliver(*arguments)

        monkeypatch.setattr(llm, "_extend", crash_after_ten_tokens)
        assert sample(llm) == expected
        assert engine_client.engine.executor.group is not first_workers


def greedy(llm, prompts, count):
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=0)
    results = llm.generate([{"prompt_token_ids": each} for each in prompts], params, use_tqdm=False)
    return [result.outputs[0] for result in results]


def assert_follows_transformers(model, prompt, output, every=1):
    """Each token's reference is a pass of its own over all before it."""
    for count in range(0, len(output.token_ids), every):
        tokens, token = [*prompt, *output.token_ids[:count]], output.token_ids[count]
        expected = reference_logits(checkpoint(model), tokens)[-1].log_softmax(0).max().item()
        assert output.logprobs[count][token].logprob == pytest.approx(expected, abs=1e-4)


def test_a_sequence_that_grows_past_the_original_length_of_longrope_is_rotated_anew():
    prompts = [random_tokens(100)[:length] for length in (40, 58, 64, 65)]  # the length is 64
    with start("phi4", max_num_batched_tokens=50) as llm:
        outputs = greedy(llm, prompts, 10)
        assert greedy(llm, prompts, 10) == outputs  # from both kinds of cached prefix
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_follows_transformers("phi4", prompt, output)


@pytest.mark.parametrize(
    ("model", "blocks"), [("mistral", 5), pytest.param("gemma3_text", 7, marks=heavy)]
)
def test_with_a_window_a_context_of_16_blocks_runs_in_far_fewer(model, blocks):
    size, prompt = bytes_of_blocks(model, blocks, 1, "float32"), random_tokens(400)
    options = {"max_model_len": 512, "max_num_batched_tokens": 32, "kv_cache_memory_bytes": size}
    with start(model, **options) as llm:
        (output,) = greedy(llm, [prompt], 100)
    assert_follows_transformers(model, prompt, output, every=33)


@pytest.fixture(scope="module")
def two_nodes():
    with ray_cluster({"num_cpus": 0}, {"num_cpus": 2}, {"num_cpus": 2}):
        yield


@functools.cache
def transformers_greedy():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    return reference_continuations(SMOL, [tokenizer.encode(prompt) for prompt in PROMPTS], 32)


def layouts(every, always):
    return [pytest.param(*each, marks=() if each in always else heavy) for each in every]


@pytest.mark.parametrize(
    ("tp", "pp", "launcher"),
    layouts(
        [
            (*shape, launcher)
            for launcher in ("mp", "ray")
            for shape in [(1, 1), (2, 1), (1, 3), (2, 2)]
        ],
        always=[(1, 3, "mp")],
    ),
)
def test_greedy_output_equals_transformers_in_float32(tp, pp, launcher, request):
    if launcher == "ray":
        request.getfixturevalue("two_nodes")
    with start(SMOL, tp, pp, launcher) as llm:
        results = llm.generate(
            PROMPTS, SamplingParams(temperature=0, max_tokens=32, ignore_eos=True)
        )
    assert [result.outputs[0].token_ids for result in results] == transformers_greedy()


# On two nodes of two CPUs, tensor groups of three and four span both.
@pytest.mark.parametrize(
    ("model", "tp", "pp", "launcher"),
    layouts(
        [
            *itertools.product([SMOL], (1, 2, 3, 4), (1, 2, 3), ["mp"]),
            *((SMOL, tp, pp, "ray") for tp, pp in [(1, 2), (2, 3), (3, 1), (4, 1), (3, 2)]),
            *((family, 4, 3, "mp") for family in FAMILIES),
            *((family, 3, 1, "ray") for family in FAMILIES),
        ],
        always=[("mistral", 3, 1, "ray")],
    ),
)
def test_a_seeded_sample_has_the_same_bits_on_every_layout(model, tp, pp, launcher, request):
    if launcher == "ray":
        request.getfixturevalue("two_nodes")
    with start(model, tp, pp, launcher, dtype="float16") as llm:
        assert sample(llm) == alone(model)


def test_the_generate_command_writes_the_completion_alone():
    command = [RANKWISE, "generate", SMOL, PROMPTS[0], "-tp", "2", "-pp", "2", "--temperature", "0"]
    result = run([*command, "--max-tokens", "32"])
    expected = AutoTokenizer.from_pretrained(SMOL).decode(transformers_greedy()[0])
    assert (result.returncode, result.stdout) == (0, expected + "\n")
