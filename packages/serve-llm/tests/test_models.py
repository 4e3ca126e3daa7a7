"""Whole rows of logits from real ranks: right by transformers, and the same on every layout."""

import itertools

import pytest
import torch

from rankwise import comm
from testkit.layouts import logits, model_info
from testkit.mixtures import compressed_mixture
from testkit.models import (
    DISTILGPT2,
    FAMILIES,
    MIXTURES,
    MORE_DENSE,
    SMOL,
    one_thread,
    random_tokens,
    reference_logits,
    reference_model,
    tiny_checkpoint,
)
from testkit.quantized import DATA, MIXED, compressed_checkpoint, gguf_sized, write_gguf

TOKENS = random_tokens(100)
PROSE = (
    "The river rises in the hills north of the town and runs south for forty miles before it "
    "meets the sea. In 1871 a stone bridge was built across it, which still carries the main road."
)


def mostly_heavy(families, *light):
    return [pytest.param(f, marks=() if f in light else pytest.mark.heavy) for f in families]


def splits_of(family):
    """The ways to share its experts out, as options."""
    return [{}, {"enable_expert_parallel": True}] if family in MIXTURES else [{}]


@pytest.fixture(scope="module")
def group():
    with comm.WorkerGroup(4, launcher="mp") as workers:
        yield workers


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("family", [*FAMILIES, *mostly_heavy(MIXTURES + MORE_DENSE)])
def test_logits_match_transformers_at_every_tensor_size(group, family, eager):
    model = tiny_checkpoint(family)
    expected = reference_logits(model, TOKENS)
    for tp, split in itertools.product((1, 2, 3, 4), splits_of(family)):
        found = logits(group, model, TOKENS, tp, chunk=45, enforce_eager=eager, **split)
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


@pytest.mark.heavy
@pytest.mark.parametrize(
    "model",
    [
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        "ibm-granite/granite-3.3-2b-instruct",
        "allenai/OLMo-2-0425-1B-Instruct",
        "HuggingFaceTB/SmolLM3-3B",
    ],
)
def test_published_checkpoints_of_the_later_families_match_transformers(model):
    """Gigabytes each, so the reference is gone before the workers start, and they end with it."""
    tokens = tokens_of_prose(model)
    expected = float32_logits_in_little_memory(model, tokens)
    deals = {"enable_expert_parallel": model_info(model).spec.experts is not None}
    with comm.WorkerGroup(2, launcher="mp") as pair:
        found = logits(pair, model, tokens, 2, 4, dtype="float32", max_model_len=128, **deals)
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)


@one_thread()
def float32_logits_in_little_memory(model, tokens):
    """The weights stay in the bfloat16 that they were published in, but for the layer in use."""
    whole = reference_model.__wrapped__(model, torch.bfloat16)
    layers = whole.model.layers
    for part in (whole.model.embed_tokens, whole.model.norm, whole.lm_head):
        part.float()
    for layer in layers:
        layer.register_forward_pre_hook(lambda module, _: module.float() and None)
        layer.register_forward_hook(lambda module, *_: module.to("meta") and None)
    return whole(torch.tensor([tokens]), use_cache=False).logits[0]


@pytest.mark.parametrize("family", ["qwen3", "granitemoe"])
def test_dummy_weights_make_the_same_model_on_every_layout(group, family):
    model = tiny_checkpoint(family)
    made_up = logits(group, model, TOKENS, load_format="dummy")
    assert torch.equal(logits(group, model, TOKENS, 3, 2, load_format="dummy"), made_up)
    assert not torch.equal(logits(group, model, TOKENS), made_up)


def assert_same_bits_everywhere(group, model, **options):
    expected, spec = logits(group, model, TOKENS, **options), model_info(model).spec
    stages = min(2, spec.layers)
    layouts = [(1, stages, 1, 3), (2, 1, 7, 2), (3, stages, 33, 1), (4, 1, 70, 1)]
    for layout in layouts:
        found = logits(group, model, TOKENS, *layout, mixes_cpus=True, **options)
        assert torch.equal(found, expected), layout
    for layout in layouts[1:] if spec.experts else ():
        found = logits(group, model, TOKENS, *layout, True, enable_expert_parallel=True, **options)
        assert torch.equal(found, expected), f"{layout}, with whole experts"


@pytest.mark.parametrize(
    "family",
    mostly_heavy(MIXTURES + MORE_DENSE, "qwen2_moe", "gemma2", "olmoe"),
)
def test_the_later_families_have_the_same_bits_on_every_layout_and_mix_of_cpus(group, family):
    assert_same_bits_everywhere(group, tiny_checkpoint(family), dtype="float16")


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("family", ["olmoe", "gemma3"])
def test_the_later_families_have_the_same_bits_in_the_other_dtypes(group, family, dtype):
    assert_same_bits_everywhere(group, tiny_checkpoint(family), dtype=dtype)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("family", "kind"), list(zip(MIXTURES + MORE_DENSE, itertools.cycle(["q8_0", "q4_0"])))
)
def test_the_later_families_quantised_at_load_have_the_same_bits(group, family, kind):
    assert_same_bits_everywhere(group, tiny_checkpoint(family), quantization=kind)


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


@pytest.mark.heavy
def test_a_compressed_mixture_has_the_same_bits_on_every_layout_and_mix_of_cpus(group):
    assert_same_bits_everywhere(group, compressed_mixture("W4A16")[0])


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
