"""AWQ, GPTQ, compressed-tensors and FP8, from files that their own tools wrote."""

import hashlib
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from rankwise.comm import SetupError
from rankwise.serve import LLM, SamplingParams
from rankwise.serve._config import EngineOptions
from rankwise.serve._engine.sizing import make_plan
from rankwise.serve._kernels.quantized import dequantize
from rankwise.serve._models.loaders.checkpoint import QUANTIZED
from testkit.layouts import checked_model, lone_logits
from testkit.mixtures import compressed_mixture
from testkit.models import random_tokens, reference_logits, tiny_checkpoint
from testkit.quantized import DATA, MIXED, compressed_checkpoint, logits_of, model_with

TOKENS = random_tokens(50)


def weights_of(folder):
    checkpoint, weights = checked_model(folder).open(), {}
    for key, (shape, dtype) in checkpoint.headers.items():
        if dtype == QUANTIZED:
            weights[key] = dequantize(checkpoint.quantized(key, *map(range, shape)))
            part = checkpoint.quantized(key, range(3, 29), range(21, 50))
            assert torch.equal(dequantize(part), weights[key][3:29, 21:50])
        elif (weight := checkpoint.read(key, ())).any():
            weights[key] = weight.float()
    return weights


def assert_as_in_transformers(folder, weights):
    config = transformers.AutoConfig.from_pretrained(folder)
    expected = logits_of(model_with(config, weights), TOKENS)
    found = lone_logits(folder, TOKENS, enforce_eager=True, dtype="float32")
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    # The native kernels round activations to 8 bits.
    assert (lone_logits(folder, TOKENS) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("name", ["awq", "gptq-4", "gptq-8"])
def test_awq_and_gptq_have_the_weights_that_their_tools_dequantise(name):
    weights = weights_of(DATA / name)
    digests = json.loads((DATA / name / "dequantized.json").read_text())
    assert len(digests) == 7
    for key, digest in digests.items():
        assert hashlib.sha256((weights[key].half() + 0).numpy()).hexdigest() == digest, key
    assert_as_in_transformers(DATA / name, weights)


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("W4A16", {}),
        ("W4A16_ASYM", {}),
        ("W4A16_ASYM", {"strategy": "tensor", "group_size": None}),  # its zero point isn't packed
        ("W4A16", {"strategy": "channel", "group_size": None}),
        ("W8A16", {"symmetric": False}),
        ("W8A8", {}),
        ("W8A8", {"symmetric": False}),
        ("FP8", {}),
        ("FP8_DYNAMIC", {}),
        ("FP8_BLOCK", {}),
    ],
)
def test_compressed_tensors_has_the_weights_that_it_decompresses(preset, changes):
    folder, expected = compressed_checkpoint(preset, **changes)
    found = weights_of(folder)
    torch.testing.assert_close({key: found[key] for key in expected}, expected, atol=1e-7, rtol=0)
    assert_as_in_transformers(folder, expected)


@pytest.mark.parametrize(("preset", "routers_too"), [("W4A16", False), ("FP8_DYNAMIC", True)])
def test_a_compressed_mixture_computes_with_the_weights_that_it_decompresses(preset, routers_too):
    folder, decompressed = compressed_mixture(preset, routers_too)
    headers = checked_model(folder).open().headers
    assert headers["model.layers.0.mlp.experts.2.up_proj.weight"][1] == QUANTIZED
    assert (headers["model.layers.0.mlp.gate.weight"][1] == QUANTIZED) == routers_too
    expected = reference_logits(decompressed, TOKENS)
    found = lone_logits(folder, TOKENS, enforce_eager=True, dtype="float32")
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    # With activations in 8 bits, a token at the edge of two experts may take the other.
    lost = (lone_logits(folder, TOKENS) - expected).norm(dim=1) / expected.norm(dim=1)
    assert lost.median() < 0.05


def changed(source, tmp_path, config=None, edit=lambda weights: None):
    folder = shutil.copytree(source, tmp_path / "model")
    written = json.loads((folder / "config.json").read_text())
    if config and "quant_method" in config:
        written["quantization_config"] = config
    else:
        written["quantization_config"] |= config or {}
    (folder / "config.json").write_text(json.dumps(written))
    edit(weights := load_file(folder / "model.safetensors"))
    save_file(weights, folder / "model.safetensors")
    return folder


def test_fp8_has_the_weights_that_transformers_dequantises(tmp_path):
    """It quantises a whole model only on a GPU, so its two ops are called weight by weight."""
    shape = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 4}
    source = tiny_checkpoint("llama", num_hidden_layers=1, intermediate_size=256, **shape)
    config, expected = transformers.FineGrainedFP8Config(), load_file(source / "model.safetensors")
    owner = SimpleNamespace(quantization_config=config)

    def quantize(weights):
        for key in [key for key in weights if key.endswith("proj.weight")]:
            weights |= Fp8Quantize(owner).convert({key: [weights[key]]})
            stored = {"weight": [weights[key]], "weight_scale_inv": [weights[f"{key}_scale_inv"]]}
            expected.update(Fp8Dequantize(owner).convert(stored, full_layer_name=key))

    folder = changed(source, tmp_path, config.to_dict(), quantize)
    assert checked_model(folder).quantization == "fp8"
    torch.testing.assert_close(weights_of(folder), expected, atol=1e-7, rtol=0)
    assert_as_in_transformers(folder, expected)


def test_gptq_v2_has_its_zero_points_without_the_offset(tmp_path):
    def add_one(weights):
        for key in (key for key in weights if key.endswith("qzeros")):
            weights[key] += 0x11111111

    folder = changed(DATA / "gptq-4", tmp_path, {"checkpoint_format": "gptq_v2"}, add_one)
    assert torch.equal(lone_logits(folder, TOKENS), lone_logits(DATA / "gptq-4", TOKENS))


def test_the_stored_zero_points_count_whatever_the_config_says(tmp_path):
    folder = changed(DATA / "gptq-8", tmp_path, {"sym": True})
    assert torch.equal(lone_logits(folder, TOKENS), lone_logits(DATA / "gptq-8", TOKENS))


def group(**weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "channel"} | weights
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"0": {"weights": weights}},
    }


@pytest.mark.parametrize(
    ("name", "config", "named"),
    [
        ("gptq-reordered", {}, r"activation order \(desc_act"),
        ("gptq-4", {"bits": 3}, "bits 3"),
        ("gptq-4", {"group_size": 16}, "group size of 16"),
        ("gptq-4", {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ("gptq-4", {"dynamic": {"-:.*down": {}}}, "dynamic"),
        ("awq", {"version": "gemv"}, "version 'gemv'"),
        ("awq", {"zero_point": False}, "zero_point False"),
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        ("awq", {"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
        ("awq", group() | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        ("awq", group() | {"transform_config": {"config_groups": 1}}, "transform_config"),
        ("awq", group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("awq", group(num_bits=3), "num_bits 3"),
        ("awq", group(type="float"), "num_bits 4"),
        ("awq", group(strategy="tensor_group"), "tensor_group"),
    ],
)
def test_other_variants_are_refused_by_name(tmp_path, name, config, named):
    with pytest.raises(SetupError, match=f"{named}.*not supported"):
        checked_model(changed(DATA / name, tmp_path, config))


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("config", "edit", "message"),
    [
        ({"group_size": 128}, lambda w: None, "scales .* doesn't fit"),
        ({"bits": 8}, lambda w: None, "doesn't fit"),
        ({}, lambda w: w.pop(f"{UP}.qzeros"), f"lacks the weight {UP}.qzeros"),
        ({}, lambda w: w[f"{UP}.scales"][0, 5].fill_(torch.nan), "scale that is not finite"),
        ({}, lambda w: w[f"{UP}.bias"].fill_(1), f"{UP}.bias, which the model has no place"),
    ],
)
def test_a_checkpoint_at_odds_with_itself_is_refused(tmp_path, config, edit, message):
    with pytest.raises(SetupError, match=message):
        lone_logits(changed(DATA / "gptq-4", tmp_path, config, edit), TOKENS)


def test_an_fp8_weight_that_is_not_a_number_is_refused(tmp_path):
    def edit(weights):
        weights[f"{UP}.weight"].view(torch.uint8)[3, 4] = 0xFF

    with pytest.raises(SetupError, match=f"{UP}.weight .* not a number"):
        lone_logits(changed(compressed_checkpoint("FP8")[0], tmp_path, edit=edit), TOKENS)


def test_the_flag_may_name_what_a_checkpoint_is_and_nothing_else():
    def plan(model, asked):
        return make_plan(EngineOptions(quantization=asked), checked_model(model)).settings

    for model, asked in [(DATA / "awq", "awq_marlin"), (DATA / "gptq-4", "gptq"), (MIXED, "gguf")]:
        assert plan(model, asked).quantize_to is None
    assert plan(tiny_checkpoint("llama"), "Q8_0").quantize_to == "q8_0"
    assert plan(tiny_checkpoint("llama"), None).quantization is None
    for model, asked, message in [
        (DATA / "awq", "q4_0", "already quantised, as awq"),
        (MIXED, "q8_0", "already quantised, as Q4_K_M"),
        (tiny_checkpoint("llama"), "fp8", "not quantised; .* give q8_0 or q4_0"),
        (MIXED, "bitsandbytes", "must be q8_0 or q4_0 or"),
    ]:
        with pytest.raises(SetupError, match=message):
            plan(model, asked)


def test_the_log_says_that_a_checkpoints_activation_scheme_is_not_used(caplog):
    folder, _ = compressed_checkpoint("W8A8")
    with LLM(folder, device="cpu") as llm:
        (result,) = llm.generate([TOKENS], SamplingParams(temperature=0, max_tokens=1))
    assert result.outputs[0].token_ids[0] == lone_logits(folder, TOKENS)[-1].argmax()
    assert "also quantises its activations" in caplog.text
