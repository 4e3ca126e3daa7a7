"""Mixtures of experts and the later dense families from GGUF files, and their tokenizers."""

import io
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
import transformers

from rankwise import comm
from rankwise.comm import SetupError
from rankwise.serve._frontend.generation_config import end_tokens
from rankwise.serve._frontend.gguf_files import generation_folder
from rankwise.serve._models.loaders.gguf import source_of
from rankwise.serve._models.loaders.gguf.config import config_of
from rankwise.serve._models.loaders.model_info import read_model
from testkit.gguf_conversion import architecture_of, converted_settings
from testkit.layouts import checked_model, logits, lone_logits
from testkit.models import MIXTURES, random_tokens, reference_logits, reference_model
from testkit.quantized import (
    MIXED,
    gguf_sized,
    gguf_tokenizer,
    gguf_vocabulary,
    logits_of,
    model_with,
    write_gguf,
)

TOKENS = random_tokens(100)
DENSE = ["granite", "gemma2", "gemma3_text", "phi3", "phi4", "olmo2", "smollm3"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", [*MIXTURES, *DENSE])
def test_each_architecture_matches_transformers(family):
    folder = gguf_sized(family)
    assert_close(lone_logits(write_gguf(folder)[0], TOKENS), reference_logits(folder, TOKENS))
    path, weights = write_gguf(folder, "Q5_1")
    expected = logits_of(model_with(reference_model(folder).config, weights), TOKENS)
    assert_close(lone_logits(path, TOKENS, enforce_eager=True, dtype="float32"), expected)
    # The native kernels round activations to 8 bits, and so a few tokens take other experts.
    errors = (lone_logits(path, TOKENS) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.quantile(0.8) < 0.04


@pytest.mark.parametrize(
    ("family", "rope"),
    [
        ("qwen3", YARN),
        ("llama", YARN | {"attention_factor": 1.3, "beta_fast": 4.0, "beta_slow": 0.5}),
        ("qwen2", YARN | {"truncate": False}),
    ],
)
def test_yarn(family, rope):
    folder, rope = gguf_sized(family), rope | {"rope_theta": 10_000.0}
    model = model_with(
        transformers.AutoConfig.from_pretrained(folder, rope_parameters=rope),
        reference_model(folder).state_dict(),
    )
    path, _ = write_gguf(folder, settings=converted_settings(model.config))
    assert_close(lone_logits(path, TOKENS), logits_of(model, TOKENS))


def test_a_yarn_factor_below_1_scales_the_usual_one():
    settings = {"type": "yarn", "factor": 4.0, "yarn_attn_factor": 0.8782488562869419}
    settings = {f"qwen3.rope.scaling.{key}": value for key, value in settings.items()}
    spec = checked_model(write_gguf(gguf_sized("qwen3"), settings=settings)[0]).spec
    assert spec.rope["attention_factor"] == pytest.approx(1)


def test_a_sequence_within_phis_trained_length_takes_the_short_factors():
    folder, tokens = gguf_sized("phi4"), TOKENS[:60]
    assert_close(lone_logits(write_gguf(folder)[0], tokens), reference_logits(folder, tokens))


def test_gemma_3_scales_only_the_rope_of_its_full_layers_and_takes_a_pattern():
    def spec_with(pattern):
        settings = {"rope.scaling.factor": 8.0, "attention.sliding_window_pattern": pattern}
        settings = {f"gemma3.{key}": value for key, value in settings.items()}
        return checked_model(write_gguf(gguf_sized("gemma3_text"), settings=settings)[0]).spec

    spec = spec_with(3)
    assert spec.windows == (21, 21, None) * 2
    ropes = [(rope["rope_theta"], rope.get("factor")) for rope in spec.layer_ropes]
    assert ropes == [(1e4, None), (1e4, None), (1e6, 8)] * 2
    assert spec_with([True, True, False] * 2) == spec


@pytest.mark.parametrize(("family", "layers"), [("gemma2", 46), ("gemma3_text", 62)])
def test_the_largest_gemmas_scale_attention_by_the_hidden_size(family, layers):
    header = source_of(str(write_gguf(gguf_sized(family))[0])).header
    filler = dict.fromkeys(map(str, range(layers)), header.tensors["output_norm.weight"])
    header, name = replace(header, tensors=header.tensors | filler), family.removesuffix("_text")
    for count, scalar in ((layers, 96 // 6), (layers - 4, 32)):
        metadata = {**header.metadata, f"{name}.block_count": count}
        assert config_of(replace(header, metadata=metadata))["query_pre_attn_scalar"] == scalar


def test_overrides_give_what_the_converter_leaves_out():
    def spec_of(family, **overrides):
        source = source_of(str(write_gguf(gguf_sized(family))[0]), overrides=overrides)
        return read_model(source, False)[0].spec

    assert not spec_of("qwen3_moe", norm_topk_prob=False).experts.renormalises
    spec = spec_of("gemma2", query_pre_attn_scalar=4, layer_types=["sliding_attention"] * 2)
    assert (spec.attention_multiplier, spec.windows) == (0.5, (21, 21))


def rewritten(family, change):
    """A quantised file, and one in which `change` has rearranged the tensors."""
    path, _ = write_gguf(gguf_sized(family), "Q4_0")
    before = {x.name: (x.data, x.tensor_type) for x in gguf.GGUFReader(path).tensors}
    change(after := dict(before))
    return path, write_gguf(gguf_sized(family), tensors=dict.fromkeys(before) | after)[0]


def separate_experts(tensors):
    for name in [name for name in tensors if "_exps" in name]:
        data, kind = tensors.pop(name)
        tensors |= {name.replace("_exps", f".{i}"): (x, kind) for i, x in enumerate(data)}


def fuse_qkv(tensors):
    for name in [name for name in tensors if ".attn_q." in name]:
        parts, kinds = zip(*(tensors.pop(name.replace("_q", f"_{x}")) for x in "qkv"), strict=True)
        tensors[name.replace("_q", "_qkv")] = (np.concatenate(parts), kinds[0])


def flatten_shared_routers(tensors):
    tensors |= {name: (x[0], kind) for name, (x, kind) in tensors.items() if "inp_shexp" in name}


@pytest.mark.parametrize(
    ("family", "change"),
    [("mixtral", separate_experts), ("llama", fuse_qkv), ("qwen2_moe", flatten_shared_routers)],
)
def test_the_converters_other_arrangements_give_the_same_bits(family, change):
    usual, other = rewritten(family, change)
    assert usual.read_bytes() != other.read_bytes()
    assert torch.equal(lone_logits(other, TOKENS), lone_logits(usual, TOKENS))


def test_a_quantised_mixture_has_the_same_bits_on_every_layout():
    paths = [write_gguf(gguf_sized(x), "Q4_1")[0] for x in ("granitemoe", "qwen2_moe")]
    with comm.WorkerGroup(3, launcher="mp") as group:
        for path in paths:
            expected = logits(group, path, TOKENS)
            for tp, pp, chunk in ((2, 2, 7), (3, 1, 33)):
                for deals_experts in (False, True):
                    options = {"mixes_cpus": True, "enable_expert_parallel": deals_experts}
                    found = logits(group, path, TOKENS, tp, pp, chunk, **options)
                    assert torch.equal(found, expected), (tp, pp, deals_experts)


@pytest.mark.parametrize(
    ("family", "key", "value", "message"),
    [
        ("granitemoe", "expert_count", 4, r"gate_exps.weight as \(5, 288, 96\), not .* 4 experts"),
        ("granitemoe", "expert_count", 2**30, "over 1024 experts"),
        ("granitemoe", "expert_used_count", 6, "6 experts for each token, of only 5"),
        ("granitemoe", "expert_shared_feed_forward_length", 64, "length' set to 64"),
        ("granite", "rope.scaling.finetuned", False, "finetuned' set to False"),
        ("olmoe", "expert_count", 0, "expert_count as 0"),
        ("olmoe", "attention.clamp_kqv", 8.0, "clamp_kqv' set to 8.0"),
        ("qwen3_moe", "expert_gating_func", 2, "expert_gating_func' set to 2"),
        ("qwen3_moe", "expert_weights_scale", 2.5, "expert_weights_scale' set to 2.5"),
        ("qwen3_moe", "expert_weights_norm", False, "expert_weights_norm' set to False"),
        ("olmo2", "attention.sliding_window", 64, "sliding_window' set to 64"),  # OLMo 3
        ("gemma2", "rope.freq_base_swa", 500.0, "freq_base_swa' set to 500.0"),
        ("smollm3", "attention.rope_pattern", [True, False], "rope_pattern as"),
        ("phi4", "rope.dimension_count", 32, "each frequency in rope_factors_long"),
        ("phi3", "rope.dimension_count", 32, "dimension_count as 32"),
    ],
)
def test_what_is_unsupported_or_inconsistent_is_named(family, key, value, message):
    folder = gguf_sized(family)
    settings = {f"{architecture_of(reference_model(folder).config)}.{key}": value}
    with pytest.raises(SetupError, match=message):
        checked_model(write_gguf(folder, settings=settings)[0])


def test_a_vocabulary_like_gemmas_gives_sentencepieces_tokens_and_ends_a_turn():
    marks, runs = ["<start_of_turn>", "<end_of_turn>"], ["\n", "\n\n", "▁▁", "▁▁▁", "</s>"]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        input=Path(__file__).parents[1] / "LICENSE",
        model_writer=model,
        vocab_size=400,
        model_type="bpe",
        byte_fallback=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=marks + runs,
        eos_piece="<eos>",
        minloglevel=2,
    )
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    pieces = theirs.id_to_piece(ids := list(range(400)))
    kinds = {"<unk>": 2, "<s>": 3, "<eos>": 3} | dict.fromkeys(runs, 4)
    settings = {
        "model": "llama",
        "add_space_prefix": False,
        "tokens": [x.replace("▁", " ") if x in runs else x for x in pieces],
        "scores": theirs.get_score(ids),
        "token_type": [6 if theirs.is_byte(i) else kinds.get(pieces[i], 1) for i in ids],
        "eos_token_id": 2,
    }
    settings = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    path, _ = write_gguf(gguf_sized("gemma2"), settings=settings)
    ours = gguf_tokenizer(path)
    for text in ["<start_of_turn>the Work\n\n\n of<end_of_turn>\n", " a  b    the     日本</s> é"]:
        assert (tokens := ours.encode(text, True, "prompt")) == [1, *theirs.encode(text)]
        assert ours.decode(tokens[1:], skip_special_tokens=False) == text
    with generation_folder(source_of(str(path))) as folder:
        assert end_tokens(folder, None, 400) == {2, pieces.index("<end_of_turn>")}


@pytest.mark.parametrize("family", ["phi3", "llama"])
def test_only_phi_3s_special_tokens_swallow_the_space_after_them(family):
    metadata = source_of(str(MIXED)).header.metadata
    settings = {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}
    encode = gguf_tokenizer(write_gguf(gguf_sized(family), settings=settings)[0]).encode
    for mark, swallows in (("</s>", family == "phi3"), ("<s>", False)):
        spaced, plain = (encode(f"{mark}{gap}the", False, "prompt") for gap in ("\n", ""))
        assert (spaced == plain) == swallows


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("family", "splitter", "name"),
    [
        ("granitemoe", "refact", "ibm-granite/granite-3.1-1b-a400m-instruct"),
        ("olmo2", "dbrx", "allenai/OLMo-2-0425-1B-Instruct"),
        ("smollm3", "smaug-bpe", "HuggingFaceTB/SmolLM3-3B"),
    ],
)
def test_published_vocabularies_under_the_converters_names(family, splitter, name):
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    settings = gguf_vocabulary(theirs, len(theirs)) | {"tokenizer.ggml.pre": splitter}
    ours = gguf_tokenizer(write_gguf(gguf_sized(family), settings=settings)[0])
    chat = theirs.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    for text in [chat, "a  1, I'M 12345.6\n\n  x", "Cửa Việt é 日本 🙂"]:
        assert ours.encode(text, True, "prompt") == theirs.encode(text)
