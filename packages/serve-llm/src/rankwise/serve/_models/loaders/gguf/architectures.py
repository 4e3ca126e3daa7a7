"""llama.cpp's architectures, with what each adds to the config that they share.

Some of that is in no key: llama.cpp knows it by the architecture's name.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rankwise.comm import SetupError
from rankwise.serve._models.loaders.gguf.header import GgufHeader
from rankwise.serve._models.loaders.gguf.rope import original_length
from rankwise.serve._models.loaders.gguf.settings import GgufSettings

Config = dict[str, Any]

_MOST_EXPERTS = 1024


@dataclass(frozen=True)
class Architecture:
    model_type: str
    own_config: Callable[[GgufSettings], Config] = lambda _: {}
    interleaves_heads: bool = False  # the two halves of each query's and each key's rows
    has_fused_qkv: bool = False  # in transformers too
    rotates_part: bool = False  # of a head, if the file says so


def head_size(settings: GgufSettings) -> int:
    return settings.count("attention.key_length", _hidden_per_head(settings))


def _hidden_per_head(settings: GgufSettings) -> int:
    return settings.count("embedding_length") // max(settings.count("attention.head_count"), 1)


def _experts(settings: GgufSettings, name: str = "num_local_experts") -> Config:
    if (count := settings.count("expert_count")) > _MOST_EXPERTS:
        raise settings.unsupported(f"over {_MOST_EXPERTS} experts")
    if count < 1:
        raise settings.invalid("expert_count")
    return {name: count, "num_experts_per_tok": settings.count("expert_used_count")}


def _llama(settings: GgufSettings) -> Config:
    is_mixture = settings.count("expert_count", 0) > 0
    return {"model_type": "mixtral", **_experts(settings)} if is_mixture else {}


def _granite(settings: GgufSettings) -> Config:
    settings.require("rope.scaling.finetuned", True)  # here, false turns rope off
    return {
        "attention_multiplier": settings.number("attention.scale", 0)
        or max(head_size(settings), 1) ** -0.5,
        "embedding_multiplier": settings.number("embedding_scale", 0) or 1.0,
        "residual_multiplier": settings.number("residual_scale", 0) or 1.0,
        "logits_scaling": settings.number("logit_scale", 0) or 1.0,
    }


def _granite_moe(settings: GgufSettings) -> Config:
    settings.require("expert_shared_feed_forward_length", 0)
    return _granite(settings) | _experts(settings)


def _qwen_experts(settings: GgufSettings, renormalises: bool) -> Config:
    settings.require("expert_weights_norm", renormalises)
    size = settings.count("feed_forward_length") // max(settings.count("expert_used_count"), 1)
    return _experts(settings, "num_experts") | {
        "moe_intermediate_size": settings.count("expert_feed_forward_length", 0) or size,
        "norm_topk_prob": renormalises,
    }


def _qwen2_moe(settings: GgufSettings) -> Config:
    shared = settings.count("expert_shared_feed_forward_length", 0)
    return _qwen_experts(settings, renormalises=False) | {
        "shared_expert_intermediate_size": shared or settings.count("feed_forward_length")
    }


def _gemma(settings: GgufSettings, window: int, period: int, layers_of_27b: int) -> Config:
    window = settings.count("attention.sliding_window", window)
    slides = settings.pattern("attention.sliding_window_pattern", period)
    is_27b = settings.count("block_count") == layers_of_27b
    return {
        "sliding_window": window or settings.count("context_length"),
        "layer_types": ["sliding_attention" if x and window else "full_attention" for x in slides],
        "query_pre_attn_scalar": _hidden_per_head(settings) if is_27b else head_size(settings),
    }


def _gemma2(settings: GgufSettings) -> Config:
    settings.require("rope.freq_base_swa", settings.number("rope.freq_base", 10_000))
    return _gemma(settings, window=4096, period=2, layers_of_27b=46) | {
        "attn_logit_softcapping": settings.number("attn_logit_softcapping", 50) or None,
        "final_logit_softcapping": settings.number("final_logit_softcapping", 30) or None,
    }


def _gemma3(settings: GgufSettings) -> Config:
    return _gemma(settings, window=0, period=6, layers_of_27b=62) | {
        "rope_local_base_freq": settings.number("rope.freq_base_swa", 10_000),
        "final_logit_softcapping": settings.number("final_logit_softcapping", 0) or None,
    }


def _phi3(settings: GgufSettings) -> Config:
    """llama.cpp leaves the window out, but the model was trained with it."""
    return {
        "sliding_window": settings.count("attention.sliding_window", 0) or None,
        "original_max_position_embeddings": original_length(settings),
    }


def _smollm3(settings: GgufSettings) -> Config:
    # Despite its name, this has a 1 for each layer that rotates.
    return {"no_rope_layers": [int(x) for x in settings.pattern("attention.rope_pattern", 4)]}


ARCHITECTURES = {
    "llama": Architecture("llama", _llama, interleaves_heads=True),  # Mistral and Mixtral too
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "gpt2": Architecture("gpt2", has_fused_qkv=True),
    "internlm2": Architecture("llama", interleaves_heads=True),
    "qwen2moe": Architecture("qwen2_moe", _qwen2_moe),
    "qwen3moe": Architecture("qwen3_moe", lambda each: _qwen_experts(each, renormalises=True)),
    "granite": Architecture("granite", _granite, interleaves_heads=True),
    "granitemoe": Architecture("granitemoe", _granite_moe, interleaves_heads=True),
    "gemma2": Architecture("gemma2", _gemma2),
    "gemma3": Architecture("gemma3_text", _gemma3),
    "phi3": Architecture("phi3", _phi3, has_fused_qkv=True, rotates_part=True),
    "olmo2": Architecture("olmo2"),
    "olmoe": Architecture("olmoe", lambda each: _experts(each, "num_experts")),
    "smollm3": Architecture("smollm3", _smollm3, interleaves_heads=True),
}


def architecture_of(header: GgufHeader) -> Architecture:
    if (name := header.get("general.architecture", str)) not in ARCHITECTURES:
        raise SetupError(
            f"{header.path} has the architecture {name!r:.80}, which is not supported; the "
            f"supported architectures are: {', '.join(ARCHITECTURES)}"
        )
    return ARCHITECTURES[name]
