"""A GGUF file's model, as a config.json and a family would describe it."""

from dataclasses import replace
from typing import Any

import numpy as np

from rankwise.comm import SetupError
from rankwise.serve._models.families import Family
from rankwise.serve._models.loaders.gguf.blocks import FLOAT_TYPES
from rankwise.serve._models.loaders.gguf.header import GgufHeader
from rankwise.serve._models.spec import ModelSpec

# Each architecture's `model_type`. Mistral's files say llama.
_MODEL_TYPES = {
    **{name: name for name in ("llama", "qwen2", "qwen3", "gpt2")},
    "internlm2": "llama",
}
_MODULES = {
    "embedding": "token_embd",
    "positions": "position_embd",
    "attention_norm": "blk.{}.attn_norm",
    "query": "blk.{}.attn_q",
    "key": "blk.{}.attn_k",
    "value": "blk.{}.attn_v",
    "qkv": "blk.{}.attn_qkv",
    "query_norm": "blk.{}.attn_q_norm",
    "key_norm": "blk.{}.attn_k_norm",
    "attention_out": "blk.{}.attn_output",
    "mlp_norm": "blk.{}.ffn_norm",
    "gate": "blk.{}.ffn_gate",
    "up": "blk.{}.ffn_up",
    "down": "blk.{}.ffn_down",
    "final_norm": "output_norm",
    "head": "output",
}
_ROPE_DIVISORS = "rope_freqs.weight"
# Keys under the architecture's name. Any other might change the arithmetic, and so is refused.
_READ = """
    block_count context_length embedding_length feed_forward_length attention.head_count
    attention.head_count_kv attention.layer_norm_rms_epsilon attention.layer_norm_epsilon
    rope.freq_base rope.scaling.type rope.scaling.factor rope.scale_linear
"""
_WITHOUT_EFFECT = """
    vocab_size rope.scaling.original_context_length rope.scaling.finetuned tensor_data_layout
"""
_HEAD_SIZES = ("attention.key_length", "attention.value_length", "rope.dimension_count")
_NEUTRAL = {"expert_count": 0, "expert_used_count": 0, "attention.causal": True}
_MOST_LAYERS = 1024


def config_of(header: GgufHeader) -> dict[str, Any]:
    architecture = header.get("general.architecture", str)
    if (kind := header.get("general.type", str, "model")) != "model":
        raise SetupError(f"{header.path} is not a model, but of type {kind!r:.80}; name the model")
    if architecture not in _MODEL_TYPES:
        raise SetupError(
            f"{header.path} has the architecture {architecture!r:.80}, which is not supported; the "
            f"supported architectures are: {', '.join(_MODEL_TYPES)}"
        )

    def count(key: str, default: int | None = None) -> int:
        return header.get(f"{architecture}.{key}", int, default)

    def number(key: str, default: float | None = None) -> float:
        value = header.get(f"{architecture}.{key}", float, default)
        if not 0 <= value < np.inf:
            raise header.invalid(f"has {architecture}.{key} as {value}")
        return value

    hidden, heads = count("embedding_length"), count("attention.head_count")
    head_size = count("attention.key_length", hidden // max(heads, 1))
    if (embedding := header.tensors.get("token_embd.weight")) is None:
        raise header.invalid("lacks the weight token_embd.weight")
    if count("block_count") > min(len(header.tensors), _MOST_LAYERS):
        raise header.invalid(f"has too few weights for {count('block_count')} layers")
    config = {
        "model_type": _MODEL_TYPES[architecture],
        "dtype": str(FLOAT_TYPES[_float_type(header)]).removeprefix("torch."),
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if architecture == "gpt2":
        config |= {
            "n_layer": count("block_count"),
            "n_embd": hidden,
            "n_inner": count("feed_forward_length"),
            "n_head": heads,
            "n_positions": count("context_length"),
            "layer_norm_epsilon": number("attention.layer_norm_epsilon"),
        }
    else:
        factor = number("rope.scaling.factor", number("rope.scale_linear", 0)) or 1.0
        scaling = header.get(f"{architecture}.rope.scaling.type", str, "linear")
        if scaling not in ("none", "linear"):
            raise _unsupported(header, f"rope scaling of type {scaling!r:.80}")
        is_scaled = scaling == "linear" and factor != 1
        config |= {
            "num_hidden_layers": count("block_count"),
            "hidden_size": hidden,
            "intermediate_size": count("feed_forward_length"),
            "num_attention_heads": heads,
            "num_key_value_heads": count("attention.head_count_kv", heads),
            "head_dim": head_size,
            "max_position_embeddings": count("context_length"),
            "rms_norm_eps": number("attention.layer_norm_rms_epsilon"),
            "rope_theta": number("rope.freq_base", 10_000) or 10_000.0,
            "rope_scaling": {"rope_type": "linear", "factor": factor} if is_scaled else None,
        }
    neutral = _NEUTRAL | dict.fromkeys(_HEAD_SIZES, head_size)
    if not 0 < (window := count("attention.sliding_window", 0)) < count("context_length"):
        neutral["attention.sliding_window"] = window
    _refuse_other_keys(header, architecture, neutral)
    return config


def _float_type(header: GgufHeader) -> str:
    """A quantised model computes as one in float16 does, as in llama.cpp."""
    return "F16" if header.quantization else header.commonest(FLOAT_TYPES) or "F16"


def _refuse_other_keys(header: GgufHeader, architecture: str, neutral: dict[str, Any]) -> None:
    known = [*_READ.split(), *_WITHOUT_EFFECT.split()]
    for full_key, value in header.metadata.items():
        prefix, _, key = full_key.partition(".")
        if prefix == architecture and key not in known and neutral.get(key) != value:
            raise _unsupported(header, f"{full_key!r:.200} set to {value!r:.80}")


def _unsupported(header: GgufHeader, what: str) -> SetupError:
    return SetupError(f"{header.path} has {what}, which is not supported")


def interleaved_heads(header: GgufHeader, name: str) -> int | None:
    """For Llama's queries and keys, the count of heads. Each has its two halves interleaved."""
    architecture = header.get("general.architecture", str)
    if _MODEL_TYPES[architecture] != "llama" or not (".attn_q." in name or ".attn_k." in name):
        return None
    heads = header.get(f"{architecture}.attention.head_count", int)
    kv_heads = header.get(f"{architecture}.attention.head_count_kv", int, heads)
    return heads if ".attn_q." in name else kv_heads


def as_stored(header: GgufHeader, family: Family, spec: ModelSpec) -> tuple[Family, ModelSpec]:
    """The family under GGUF's names, and the spec with what only the file's tensors tell."""
    has = header.tensors.__contains__
    spec = replace(
        spec,
        qkv_bias=has("blk.0.attn_q.bias") or has("blk.0.attn_qkv.bias"),
        attention_out_bias=has("blk.0.attn_output.bias"),
        mlp_bias=has("blk.0.ffn_down.bias"),
        tied_embeddings=not has("output.weight"),
    )
    if spec.rope is not None and has(_ROPE_DIVISORS):
        spec = replace(spec, rope=spec.rope | {"divisors": _divisors(header, spec.head_size)})
    modules = {role: _MODULES[role] for role in family.modules}
    return replace(family, modules=modules, buffers=[_ROPE_DIVISORS], is_transposed=False), spec


def _divisors(header: GgufHeader, head_size: int) -> list[float]:
    tensor = header.tensors[_ROPE_DIVISORS]
    if (tensor.type, tensor.shape) == ("F32", (head_size // 2,)):
        divisors: list[float] = header.bytes_of(_ROPE_DIVISORS).view(np.float32).tolist()
        if all(0 < each < np.inf for each in divisors):
            return divisors
    raise header.invalid(f"lacks a factor above 0 for each frequency in {_ROPE_DIVISORS}")
