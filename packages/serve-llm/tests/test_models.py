"""Whole rows of logits from real ranks: right by transformers, and the same on every layout."""

import itertools

import pytest
import torch

from rankwise import comm
from testkit.layouts import logits, model_info
from testkit.models import (
    DISTILGPT2,
    FAMILIES,
    SMOL,
    random_tokens,
    reference_logits,
    tiny_checkpoint,
)
from testkit.quantized import DATA, MIXED, compressed_checkpoint, gguf_sized, write_gguf

TOKENS = random_tokens(100)
PROSE = (
    "The river rises in the hills north of the town and runs south for forty miles before it "
    "meets the sea. In 1871 a stone bridge was built across it, which still carries the main road."
)


@pytest.fixture(scope="module")
def group():
    with comm.WorkerGroup(4, launcher="mp") as workers:
        yield workers


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers_at_every_tensor_size(group, family, eager):
    model = tiny_checkpoint(family)
    expected = reference_logits(model, TOKENS)
    for tp in (1, 2, 3, 4):
        found = logits(group, model, TOKENS, tp, chunk=45, enforce_eager=eager)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "dtype",
    ["float16", *(pytest.param(d, marks=pytest.mark.heavy) for d in ("bfloat16", "float32"))],
)
def test_logits_have_the_same_bits_on_every_layout_and_mix_of_cpus(group, family, dtype):
    model = tiny_checkpoint(family)
    expected = logits(group, model, TOKENS, dtype=dtype)
    chunks, threads = itertools.cycle([1, 7, 32, 33, 128]), itertools.cycle([2, 1, 3, 1, 1, 5, 1])
    for layout in itertools.product((1, 2, 3, 4), (1, 2, 3)):
        found = logits(
            group, model, TOKENS, *layout, next(chunks), next(threads), True, dtype=dtype
        )
        assert torch.equal(found, expected), layout


def assert_as_accurate_as_transformers(group, model, tokens, dtype):
    exact = reference_logits(model, tokens)
    theirs = (reference_logits(model, tokens, getattr(torch, dtype)) - exact).abs()
    ours = (logits(group, model, tokens, tp=2, dtype=dtype) - exact).abs()
    assert ours.mean() <= theirs.mean()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_16_bit_storage_loses_no_more_than_it_does_in_transformers(group, family, dtype):
    assert_as_accurate_as_transformers(group, tiny_checkpoint(family), TOKENS, dtype)


def tokens_of_prose(model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model).encode(PROSE)


@pytest.mark.parametrize("model", [SMOL, DISTILGPT2])
def test_real_models_match_transformers(group, model):
    tokens = tokens_of_prose(model)
    found = logits(group, model, tokens, tp=4, dtype="float32")
    torch.testing.assert_close(found, reference_logits(model, tokens), atol=1e-3, rtol=0)


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("model", [SMOL, DISTILGPT2])
def test_real_models_lose_no_more_in_16_bits_than_in_transformers(group, model, dtype):
    assert_as_accurate_as_transformers(group, model, tokens_of_prose(model), dtype)


def test_a_real_models_logits_have_the_same_bits_on_every_tensor_size(group):
    tokens = tokens_of_prose(SMOL)
    expected = logits(group, SMOL, tokens, threads=2)
    for tp, pp, chunk in [(2, 3, 1), (3, 2, 5), (4, 1, 33)]:
        assert torch.equal(logits(group, SMOL, tokens, tp, pp, chunk), expected)


def test_dummy_weights_make_the_same_model_on_every_layout(group):
    model = tiny_checkpoint("qwen3")
    made_up = logits(group, model, TOKENS, load_format="dummy")
    assert torch.equal(logits(group, model, TOKENS, 3, 2, load_format="dummy"), made_up)
    assert not torch.equal(logits(group, model, TOKENS), made_up)


def assert_same_bits_everywhere(group, model, **options):
    expected = logits(group, model, TOKENS, **options)
    stages = min(2, model_info(model).spec.layers)
    for layout in [(1, stages, 1, 3), (2, 1, 7, 2), (3, stages, 33, 1), (4, 1, 70, 1)]:
        found = logits(group, model, TOKENS, *layout, mixes_cpus=True, **options)
        assert torch.equal(found, expected), layout


QUANTIZED = {
    "every GGUF type": lambda: MIXED,
    "GGUF with heads of 48": lambda: write_gguf(gguf_sized("qwen3"), "Q4_1")[0],
    "GGUF in 16 bits": lambda: write_gguf(gguf_sized("llama"), "BF16")[0],
    "awq": lambda: DATA / "awq",
    "gptq": lambda: DATA / "gptq-8",
    "int4 with zero points": lambda: compressed_checkpoint("W4A16_ASYM")[0],
    "fp8": lambda: compressed_checkpoint("FP8_BLOCK")[0],
}


@pytest.mark.parametrize("name", QUANTIZED)
def test_quantised_checkpoints_have_the_same_bits_on_every_layout_and_mix_of_cpus(group, name):
    assert_same_bits_everywhere(group, QUANTIZED[name]())


@pytest.mark.parametrize(
    ("family", "kind"), [("qwen3", "q4_0"), ("internlm2", "q8_0"), ("gpt2", "q4_0")]
)
def test_quantising_at_load_gives_the_same_bits_on_every_layout(group, family, kind):
    assert_same_bits_everywhere(group, tiny_checkpoint(family), quantization=kind)


def test_a_real_model_loses_little_in_8_bits_and_more_in_4(group):
    tokens = tokens_of_prose(SMOL)
    exact = reference_logits(SMOL, tokens).log_softmax(1)

    def divergence(kind):
        found = logits(group, SMOL, tokens, threads=2, quantization=kind).log_softmax(1)
        return (exact.exp() * (exact - found)).sum(1).mean()

    assert 0 < divergence("q8_0") < 0.01 < divergence("q4_0") < 0.3
