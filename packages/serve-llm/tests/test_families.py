"""Each family's config fields and weight names: read as in transformers, or refused by name."""

import json
import shutil

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from rankwise.comm import SetupError
from rankwise.serve import LLM, SamplingParams
from rankwise.serve._models.families import FAMILIES
from rankwise.serve._models.loaders.config import read_config
from rankwise.serve._models.loaders.source import ModelSource
from testkit.layouts import checked_model, lone_logits
from testkit.models import (
    END,
    MIXTURES,
    MORE_DENSE,
    checkpoint_of,
    random_tokens,
    reference_continuation,
    reference_logits,
    reference_model,
    tiny_checkpoint,
    tiny_config,
)

TOKENS = random_tokens(80)
FILE = "model.safetensors"
TRAINED = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, TRAINED: 128}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1, 1.1, 1.2, 1.5, 2],
    "long_factor": [1, 2, 3, 5, 8],
}
ALTERNATING = ["full_attention", "sliding_attention"] * 2


def assert_as_in_transformers(folder, tokens=TOKENS, reference=None):
    expected = reference_logits(reference or folder, tokens)
    torch.testing.assert_close(lone_logits(folder, tokens, 45), expected, atol=1e-4, rtol=0)


def read(folder, written, trust=False):
    (folder / "config.json").write_text(json.dumps(written))
    return read_config(ModelSource(str(folder)), trust)


@pytest.mark.parametrize("family", MIXTURES + MORE_DENSE)
def test_a_published_config_gives_transformers_logits(family):
    assert_as_in_transformers(tiny_checkpoint(family))


@pytest.mark.parametrize("family", MIXTURES + MORE_DENSE)
def test_a_model_as_transformers_holds_it_is_the_same_model(family, tmp_path):
    """Its config is in the new spelling, its experts are fused, and its prefixes may differ."""
    published = tiny_checkpoint(family)
    model = reference_model(published)
    model.config.save_pretrained(tmp_path)
    save_file({key: x.clone() for key, x in model.state_dict().items()}, tmp_path / FILE)
    if family in [*MIXTURES, "gemma3"]:
        assert len(load_file(published / FILE).keys() - model.state_dict().keys()) > 4
    assert torch.equal(lone_logits(tmp_path, TOKENS), lone_logits(published, TOKENS))


def rounded(weight, kind):
    """As the gguf package quantises it, with each row padded to whole blocks."""
    width, kind = weight.shape[-1], gguf.GGMLQuantizationType[kind.upper()]
    padded = torch.nn.functional.pad(weight, (0, -width % 32)).numpy()
    values = gguf.dequantize(gguf.quantize(padded, kind), kind)
    return torch.from_numpy(values[..., :width].copy())


@pytest.mark.parametrize("kind", [pytest.param("q8_0", marks=pytest.mark.heavy), "q4_0"])
@pytest.mark.parametrize(
    "family",
    [
        pytest.param(f, marks=() if f in ("granitemoe", "qwen2_moe", "phi3") else pytest.mark.heavy)
        for f in MIXTURES + MORE_DENSE
    ],
)
def test_quantising_at_load_rounds_every_matrix_but_the_routers(family, kind, tmp_path):
    folder = tiny_checkpoint(family)
    weights = load_file(folder / FILE)
    for key, weight in weights.items():
        is_router = key.endswith((".gate.weight", "_gate.weight", ".router.layer.weight"))
        if weight.dim() > 1 and not is_router:
            weights[key] = rounded(weight, kind if ".layers." in key else "q8_0")
    save_file(weights, shutil.copytree(folder, tmp_path, dirs_exist_ok=True) / FILE)
    expected, options = reference_logits(tmp_path, TOKENS), {"quantization": kind}
    found = lone_logits(folder, TOKENS, enforce_eager=True, dtype="float32", **options)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    # The native kernels round activations too, so a token between two experts may take the other.
    lost = (lone_logits(folder, TOKENS, **options) - expected).norm(dim=1) / expected.norm(dim=1)
    assert lost.median() < 0.05


VARIANTS = {
    "Granite's biases": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "GraniteMoe's biases and own head": (
        "granitemoe",
        {"attention_bias": True, "tie_word_embeddings": False, "attention_multiplier": 0.5},
    ),
    "Mixtral's window, with every expert": (
        "mixtral",
        {"sliding_window": 9, "num_experts_per_tok": 3, "router_jitter_noise": 0.5},
    ),
    "Qwen2-MoE's dense layers and windows": (
        "qwen2_moe",
        {
            "mlp_only_layers": [3],
            "decoder_sparse_step": 2,
            "norm_topk_prob": True,
            "qkv_bias": False,
            "use_sliding_window": True,
            "sliding_window": 9,
        },
    ),
    "Qwen3-MoE's dense layer and window": (
        "qwen3_moe",
        {
            "mlp_only_layers": [0],
            "norm_topk_prob": False,
            "attention_bias": True,
            "use_sliding_window": True,
            "sliding_window": 9,
        },
    ),
    "a Qwen3-MoE without experts": ("qwen3_moe", {"num_experts": 0}),
    "OLMoE's options": ("olmoe", {"norm_topk_prob": True, "attention_bias": True}),
    "Gemma 2's caps, low enough to bite": (
        "gemma2",
        {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0, "attention_bias": True},
    ),
    "Gemma 2 without caps, and with a hidden_act that it never reads": (
        "gemma2",
        {"attn_logit_softcapping": None, "final_logit_softcapping": None, "hidden_act": "gelu"},
    ),
    "Gemma 3's caps, and YaRN in its full layers": (
        "gemma3_text",
        {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0, "rope_scaling": YARN},
    ),
    "a multimodal Gemma 3's unread settings": (
        "gemma3",
        {"final_logit_softcapping": 2.0, "tie_word_embeddings": False},
    ),
    "SmolLM3's windows": (
        "smollm3",
        {"layer_types": ALTERNATING, "sliding_window": 9, "no_rope_layers": [0, 1, 0, 1]},
    ),
    "a clip that OLMo 2 never reads": ("olmo2", {"clip_qkv": 0.1, "attention_bias": True}),
    "settings that a linear rope never reads": (
        "olmo2",
        {"rope_scaling": {"type": "linear", "factor": 2.0, "attention_factor": 2.0, "note": "x"}},
    ),
    "a partial rotation alone": ("phi3", {"partial_rotary_factor": 0.4}),
    "LongRoPE's first name": ("phi3", {"rope_scaling": LONGROPE | {"type": "su"}, TRAINED: 32}),
    "LongRoPE with a factor": ("olmo2", {"rope_scaling": LONGROPE | {"factor": 3.0, TRAINED: 32}}),
    "LongRoPE with an attention factor": (
        "phi3",
        {"rope_scaling": LONGROPE | {"attention_factor": 1.5}, TRAINED: 32},
    ),
    **{
        f"YaRN with {more}": ("olmo2", {"rope_theta": 100.0, "rope_scaling": YARN | more})
        for more in [
            {"finetuned": True},
            {"factor": None},
            {"factor": 0.5},
            {"attention_factor": 0.8},
            {"mscale": 2.0, "mscale_all_dim": 0.5},
            {"mscale": 2.0, "beta_fast": 8, "beta_slow": 2, "truncate": False},
        ]
    },
    "YaRN with its trained length outside": ("olmo2", {"rope_scaling": YARN, TRAINED: 16}),
}


@pytest.mark.parametrize("case", VARIANTS)
def test_other_settings_give_transformers_logits(case):
    family, settings = VARIANTS[case]
    assert_as_in_transformers(checkpoint_of(tiny_config(family, **settings)))


@pytest.mark.parametrize("length", [64, 65])
def test_longrope_changes_its_factors_just_past_the_trained_length(length):
    assert_as_in_transformers(tiny_checkpoint("phi4"), TOKENS[:length])


def test_yarns_attn_factor_multiplies_its_attention_factor():
    """DeepSeek-R1-0528-Qwen3-8B's, which brings that back to 1."""
    ours, theirs = (
        checkpoint_of(tiny_config("olmo2", rope_scaling=YARN | more))
        for more in ({"attn_factor": 0.8782488562869419}, {"attention_factor": 1.0})
    )
    assert_as_in_transformers(ours, reference=theirs)


REFUSED = {
    "clip_qkv set to 8": ("olmoe", {"clip_qkv": 8.0}),
    "hidden_act set to 'gelu'": ("mixtral", {"hidden_act": "gelu"}),
    "hidden_act set to 'relu'": ("phi3", {"hidden_act": "relu"}),
    "hidden_activation set to 'gelu'": ("gemma2", {"hidden_activation": "gelu"}),
    "use_bidirectional_attention set": ("gemma3_text", {"use_bidirectional_attention": True}),
    "use_bidirectional_attention": ("gemma3", {"use_bidirectional_attention": True}),
    "logits_scaling set to 0": ("granite", {"logits_scaling": 0}),
    "query_pre_attn_scalar set to -1": ("gemma2", {"query_pre_attn_scalar": -1}),
    "decoder_sparse_step set to 0": ("qwen3_moe", {"decoder_sparse_step": 0}),
    "9 experts for each token, of only 3": ("mixtral", {"num_experts_per_tok": 9}),
    "a soft cap that is not above 0": ("gemma2", {"final_logit_softcapping": 0.0}),
    "'chunked_attention' among": ("smollm3", {"layer_types": ["chunked_attention"] * 4}),
    "partial_rotary_factor. in a Olmo2": ("olmo2", {"partial_rotary_factor": 0.4}),
    "partial_rotary_factor that rotates 5": ("phi3", {"partial_rotary_factor": 0.5}),
    "partial_rotary_factor that rotates 20": ("phi3", {"partial_rotary_factor": 2.0}),
    "'llama_4_scaling_beta' among": ("olmo2", {"rope_scaling": YARN | {"llama_4_scaling_beta": 1}}),
    "'long_mscale' among": ("phi3", {"rope_scaling": LONGROPE | {"long_mscale": 1.2}}),
    "rope factor of -4": ("olmo2", {"rope_scaling": YARN | {"factor": -4}}),
    "rope factor of inf": ("olmo2", {"rope_scaling": YARN | {"factor": float("inf")}}),
    "rope rope_theta of 1": ("olmo2", {"rope_scaling": YARN, "rope_theta": 1}),
    "long_factor other than 5": ("olmo2", {"rope_scaling": LONGROPE | {"long_factor": [1]}}),
    "short_factor other than 5": ("phi3", {"rope_scaling": LONGROPE | {"short_factor": [0] * 5}}),
    "attn_factor in a rope of type longrope": (
        "phi3",
        {"rope_scaling": LONGROPE | {"attn_factor": 2.0}},
    ),
    "rope_scaling without a rope_type": (
        "gemma3_text",
        {"rope_scaling": {"type": "linear", "factor": 8.0}},
    ),
    "one set of rope_parameters": ("gemma3_text", {"rope_parameters": YARN}),
    "longrope of their own in its sliding": (
        "gemma3_text",
        {"head_dim": 10, "rope_parameters": {"sliding_attention": LONGROPE}},
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_setting_that_the_layers_lack_is_refused_by_name(message, tmp_path):
    family, settings = REFUSED[message]
    with pytest.raises(SetupError, match=f"{message}.*not supported"):
        read(tmp_path, tiny_config(family, **settings))


def test_a_bias_that_transformers_would_drop_is_refused(tmp_path):
    folder = shutil.copytree(tiny_checkpoint("phi4"), tmp_path / "model")
    save_file(load_file(folder / FILE) | {"lm_head.bias": torch.ones(301)}, folder / FILE)
    with pytest.raises(SetupError, match=r"lm_head\.bias, which the model has no place for"):
        checked_model(folder)


def test_a_missing_expert_is_named(tmp_path):
    folder = shutil.copytree(tiny_checkpoint("mixtral"), tmp_path / "model")
    weights, lost = load_file(folder / FILE), "model.layers.1.block_sparse_moe.experts.2.w3.weight"
    del weights[lost]
    save_file(weights, folder / FILE)
    with pytest.raises(SetupError, match=f"lacks the weight {lost}"):
        checked_model(folder)


@pytest.mark.parametrize("repository", ["", "microsoft/Phi-3-mini-4k-instruct--"])
def test_trust_in_phis_published_code_changes_nothing_but_other_code_is_refused(
    repository, tmp_path
):
    def with_code(name):
        return tiny_config("phi3", auto_map={"AutoModelForCausalLM": repository + name})

    published = with_code("modeling_phi3.Phi3ForCausalLM")
    assert read(tmp_path, published, trust=True)[:2] == read(tmp_path, published)[:2]
    with pytest.raises(SetupError, match="model code of its own"):
        read(tmp_path, with_code("modeling_mine.Phi3ForCausalLM"), trust=True)


def test_a_multimodal_config_speaks_for_its_text_model(tmp_path):
    outer = {"torch_dtype": "bfloat16", "quantization_config": {"quant_method": "fp8"}}
    _, spec, config = read(tmp_path, tiny_config("gemma3", dtype="float32") | outer)
    assert (config.dtype, config.eos_token_id) == (torch.bfloat16, [END])
    assert config.quantization_config == outer["quantization_config"]
    assert spec.windows == (21, 21, 21, 21, 21, None)
    only_inner = tiny_config("gemma3", dtype="float16") | {"torch_dtype": None}
    assert read(tmp_path, only_inner)[2].dtype == torch.float16


@pytest.mark.parametrize(
    "family",
    [f for f in FAMILIES if "ForCausalLM" in f.architecture and not f.has_remote_config],
    ids=lambda family: family.model_type,
)
def test_a_base_models_architecture_finds_its_family(family, tmp_path):
    name = "Gemma3TextModel" if family.model_type == "gemma3_text" else family.architecture
    written = {"model_type": family.model_type, "head_dim": 64}
    written["architectures"] = [name.replace("ForCausalLM", "Model")]
    assert read(tmp_path, written)[0] == family


@pytest.mark.parametrize(
    ("model_type", "architecture"),
    [
        ("bert", "BertModel"),
        ("mpnet", "MPNetForMaskedLM"),
        ("xlm-roberta", "XLMRobertaModel"),
        ("modernbert", None),
        ("nomic_bert", "NomicBertModel"),
        ("new", "NewModel"),
        ("t5", "T5EncoderModel"),
    ],
)
def test_an_encoder_is_refused_as_one(model_type, architecture, tmp_path):
    written = {"model_type": model_type, "architectures": architecture and [architecture]}
    if model_type == "new":  # GTE, which only its code gives away
        written["auto_map"] = {"AutoModelForMaskedLM": "modeling.NewForMaskedLM"}
    with pytest.raises(SetupError, match=r"encoders are not supported.*decoder embedding model"):
        read(tmp_path, written)


@pytest.mark.heavy
@pytest.mark.parametrize("family", ["gemma3", "phi4", "qwen2_moe"])
def test_the_engine_generates_as_transformers_does(family):
    """Past the window, and across the length where LongRoPE changes its factors."""
    folder, prompt = tiny_checkpoint(family), TOKENS[:50]
    options = {"tensor_parallel_size": 2, "trust_remote_code": True}
    with LLM(folder, **options) as llm:
        params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
        (result,) = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    assert result.outputs[0].token_ids == reference_continuation(folder, prompt, 40)
