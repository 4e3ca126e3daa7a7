"""Checkpoints to serve, and transformers as the reference for them."""

import contextlib
import functools
import itertools
import json
import string
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from testkit.published_configs import PUBLISHED

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"
FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "internlm2", "gpt2"]
# Many tests run once for each of FAMILIES. The others are in these lists, to take by choice.
MIXTURES = ["granitemoe", "mixtral", "qwen2_moe", "qwen3_moe", "olmoe"]
MORE_DENSE = [name for name in PUBLISHED if name not in MIXTURES]

# The tiny tokenizer: a token for each byte, with the byte's value as its id, and then this one.
END = 256
CHAT_TEMPLATE = (
    "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{{ '\n' if not loop.first }}{{ m.role }}: "
    "{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}"
    "{{ m.content }}{% endfor %}"
)

# No size is a multiple of a vector's or a panel's, and four ranks outnumber the MLP's blocks.
_SHAPE = {
    "vocab_size": 301,
    "hidden_size": 90,
    "num_hidden_layers": 4,
    "num_attention_heads": 9,
    "max_position_embeddings": 512,
    "bos_token_id": END,
    "eos_token_id": END,
}
_GATED = {"intermediate_size": 300, "num_key_value_heads": 3}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_CONFIGS = {
    "llama": {**_GATED, "rope_parameters": _LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True},
    "mistral": {**_GATED, "sliding_window": 21, "num_key_value_heads": 1},
    "qwen2": {
        **_GATED,
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": 40,
        "max_window_layers": 2,
    },
    "qwen3": {**_GATED, "head_dim": 38},
    "gpt2": {"n_inner": 300},
}
# What shrinks in each published config. Five experts are dealt unevenly; three leave a rank none.
_SHRUNK = {
    "granite": {},
    "granitemoe": {"num_local_experts": 5, "num_experts_per_tok": 3},
    "mixtral": {"num_local_experts": 3},
    "qwen2_moe": {
        "num_experts": 6,
        "moe_intermediate_size": 70,
        "shared_expert_intermediate_size": 280,
    },
    "qwen3_moe": {
        "num_experts": 7,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 150,
        "head_dim": 38,
    },
    "olmoe": {"num_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 140},
    "gemma2": {"head_dim": 14, "sliding_window": 21, "query_pre_attn_scalar": 12},
    "gemma3_text": {
        "head_dim": 14,
        "sliding_window": 21,
        "sliding_window_pattern": 3,
        "query_pre_attn_scalar": 12,
    },
    "gemma3": {"head_dim": 14, "sliding_window": 21, "num_hidden_layers": 6},
    "phi3": {"sliding_window": 47, "original_max_position_embeddings": 512},
    "phi4": {
        "hidden_size": 144,
        "original_max_position_embeddings": 64,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.0, 1.05, 1.1, 1.3, 1.7, 2.1],
            "long_factor": [1, 1.4, 2.5, 4.0, 6.5, 8.0],
        },
    },
    "olmo2": {},
    "smollm3": {},
    "ministral": {"head_dim": 12, "sliding_window": 21},
}
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 32,
    "patch_size": 2,
}

_INTERNLM2_CONFIG_CODE = """
from pathlib import Path

from transformers import PretrainedConfig


class InternLM2Config(PretrainedConfig):
    model_type = "internlm2"

    def __init__(self, bias=True, rope_theta=10000, rope_scaling=None, witness=None, **kwargs):
        self.bias, self.rope_theta, self.rope_scaling = bias, rope_theta, rope_scaling
        super().__init__(**kwargs)
        if witness:
            Path(witness).touch()
"""

_scratch = tempfile.TemporaryDirectory(prefix="rankwise-models-")


def _new_folder():
    return Path(tempfile.mkdtemp(dir=_scratch.name))


@contextlib.contextmanager
def one_thread():
    """When other processes take the cores, torch's threads spend most of their time spinning."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@functools.cache
@one_thread()
def tiny_checkpoint(family, **overrides):
    """A folder with random weights. It is shared, so copy it before changing it."""
    if family == "internlm2":
        return _as_internlm2(_internlm2_twin())
    if family in PUBLISHED:
        return checkpoint_of(tiny_config(family, **overrides))
    settings = {k: v for k, v in (_SHAPE | _CONFIGS[family] | overrides).items() if v is not None}
    return _save(_random_model(transformers.AutoConfig.for_model(family, **settings)))


def tiny_config(family, **overrides):
    """A published config.json with small sizes. An override of None is written as null."""
    published = PUBLISHED[family] | {"torch_dtype": "float32"}
    sizes = _SHAPE | _GATED | {"pad_token_id": 0} | _SHRUNK[family] | overrides
    for key in published.keys() & {"layer_types", "no_rope_layers"}:
        published[key] = published[key][: sizes["num_hidden_layers"]]
    if "text_config" not in published:
        return published | sizes
    return published | {
        "eos_token_id": [sizes.pop("eos_token_id")],
        "text_config": published["text_config"] | sizes,
        "vision_config": published["vision_config"] | _VISION,
    }


@one_thread()
def checkpoint_of(written):
    """A new folder with random weights, whose config.json is just that."""
    source = _new_folder() / "config.json"
    source.write_text(json.dumps(written))
    config = transformers.AutoConfig.from_pretrained(source.parent, trust_remote_code=False)
    folder = _save(_random_model(config))
    source.replace(folder / "config.json")
    return folder


def _random_model(config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    # Fresh norms are all ones and fresh biases all zeros, which would hide a mix-up of them.
    for name, weight in model.named_parameters():
        is_scale = weight.dim() == 1 and name.endswith("weight")
        weight.data.normal_(is_scale and not config.model_type.startswith("gemma"), 0.12)
    return model


def _save(model, pieces=()):
    folder = _new_folder()
    model.save_pretrained(folder)
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = itertools.count(256)  # byte-level BPE writes the rest as the characters from here on
    alphabet = {chr(byte if byte in printable else next(others)): byte for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(alphabet, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|end|>"])
    backend.add_tokens(list(pieces))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)
    return folder


def byte_fallback_tokenizer():
    """As Llama 2's: it adds a BOS and a space, and spells what it has no piece for in bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "\ufffd"]
    merges = [("▁", letter) for letter in string.ascii_lowercase[:8]]
    pieces += [*string.ascii_lowercase, *map("".join, merges)]
    return transformers.LlamaTokenizer(
        vocab={piece: index for index, piece in enumerate(pieces)},
        merges=merges,
        add_bos_token=True,
    )


def _internlm2_twin():
    return tiny_checkpoint("llama", rope_parameters=None, attention_bias=False, mlp_bias=False)


def _as_internlm2(llama):
    folder, weights = _new_folder(), load_file(llama / "model.safetensors")
    config = json.loads((llama / "config.json").read_text())
    for layer in range(config["num_hidden_layers"]):
        parts = [weights.pop(f"model.layers.{layer}.self_attn.{p}_proj.weight") for p in "qkv"]
        by_kv_head = [part.unflatten(0, (config["num_key_value_heads"], -1)) for part in parts]
        weights[f"model.layers.{layer}.attention.wqkv.weight"] = torch.cat(by_kv_head, 1).flatten(
            0, 1
        )
    for old, new in {
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn.o_proj": "attention.wo",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.up_proj": "feed_forward.w3",
        "mlp.down_proj": "feed_forward.w2",
    }.items():
        weights = {name.replace(old, new): weight for name, weight in weights.items()}
    save_file(weights, folder / "model.safetensors")
    config |= {
        "architectures": ["InternLM2ForCausalLM"],
        "model_type": "internlm2",
        "bias": False,
        "auto_map": {"AutoConfig": "configuration_internlm2.InternLM2Config"},
        "rope_theta": config.pop("rope_parameters")["rope_theta"],
        "rope_scaling": {"type": "dynamic", "factor": 2.0},
    }
    config.pop("rope_parameters", None)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "configuration_internlm2.py").write_text(_INTERNLM2_CONFIG_CODE)
    for path in [*llama.glob("tokenizer*"), *llama.glob("*.jinja")]:
        (folder / path.name).write_bytes(path.read_bytes())
    return folder


def scripted_checkpoint(*scripts):
    """A Llama that, after any piece of a script, says the rest of it and then ends.

    A piece is one token: a string, or a byte's value. None may occur twice.
    """
    texts = [piece for script in scripts for piece in script if isinstance(piece, str)]
    ids = {text: END + 1 + index for index, text in enumerate(texts)}
    size = 2 * (END + 1 + len(texts))
    shape = {"vocab_size": size // 2, "hidden_size": size, "num_attention_heads": 1, "head_dim": 8}
    config = transformers.LlamaConfig(
        **_SHAPE | shape | {"intermediate_size": 8, "num_hidden_layers": 1},
    )
    config.max_position_embeddings = 2048
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for weight in model.model.layers.parameters():
        weight.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(size // 2, size))
    model.lm_head.weight.zero_()[END] = 1
    for script in scripts:
        for before, after in itertools.pairwise(ids.get(piece, piece) for piece in script):
            model.lm_head.weight[after, before] = 2
    return _save(model, texts)


@functools.lru_cache(2)
@one_thread()
def reference_model(model, dtype=torch.float32):
    """transformers has no InternLM2, so that one's reference is the Llama it was made from."""
    if isinstance(model, Path) and (model / "configuration_internlm2.py").exists():
        model = _internlm2_twin()
    # The default for experts takes only sizes that are multiples of 16 bytes.
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=dtype, trust_remote_code=False, experts_implementation="eager"
    )
    if getattr(loaded.config, "attn_logit_softcapping", None):
        loaded.set_attn_implementation("eager")  # the default leaves the cap out
    return loaded.eval().requires_grad_(False)


@one_thread()
def reference_logits(model, tokens, dtype=torch.float32):
    return reference_model(model, dtype)(torch.tensor([tokens])).logits[0].float()


def reference_continuation(model, tokens, count, **options):
    return reference_continuations(model, [tokens], count, **options)[0]


@one_thread()
def reference_continuations(model, prompts, count, **options):
    """Greedy, and past any end-of-sequence token. One batch takes about as long as one prompt."""
    longest = max(map(len, prompts))

    def left_padded(rows):
        return torch.tensor([[0] * (longest - len(row)) + list(row) for row in rows])

    generated = reference_model(model).generate(
        left_padded(prompts),
        attention_mask=left_padded([1] * len(each) for each in prompts),  # a prompt may hold a 0
        do_sample=False,
        max_new_tokens=count,
        eos_token_id=[],
        pad_token_id=0,
        **options,
    )
    return generated[:, longest:].tolist()


def random_tokens(count, seed=0):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(seed)).tolist()
