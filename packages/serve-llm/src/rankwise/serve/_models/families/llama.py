"""Llama, up to 3.3, and the many models that are saved as one."""

from typing import Any

from rankwise.serve._models.families.family import Family
from rankwise.serve._models.rope import longest_sequence, with_factor
from rankwise.serve._models.spec import ModelSpec, Rope


def llama_like(config: Any, **differences: Any) -> ModelSpec:
    heads, rope = config.num_attention_heads, differences.get("rope") or _rope(config)
    common: dict[str, Any] = {
        "layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "mlp_size": config.intermediate_size,
        "heads": heads,
        "kv_heads": config.num_key_value_heads or heads,
        "head_size": getattr(config, "head_dim", None) or config.hidden_size // heads,
        "vocab_size": config.vocab_size,
        "max_positions": longest_sequence(rope, config.max_position_embeddings),
        "norm_epsilon": config.rms_norm_eps,
        "tied_embeddings": config.tie_word_embeddings,
        "rope": rope,
    }
    return ModelSpec(**common | differences)


def _rope(config: Any) -> Rope:
    rope, trained = dict(config.rope_parameters), "original_max_position_embeddings"
    # transformers lets the top-level value win, but only once it builds the layers.
    if trained in rope and hasattr(config, trained):
        rope[trained] = getattr(config, trained)
    return with_factor(rope, config.max_position_embeddings)


def window_everywhere(config: Any) -> tuple[int | None, ...]:
    return tuple(config.sliding_window for _ in range(config.num_hidden_layers))


def windows_by_layer(config: Any) -> tuple[int | None, ...]:
    return tuple(
        config.sliding_window if kind == "sliding_attention" else None
        for kind in config.layer_types
    )


def _spec(config: Any) -> ModelSpec:
    bias = config.attention_bias
    return llama_like(config, qkv_bias=bias, attention_out_bias=bias, mlp_bias=config.mlp_bias)


LLAMA = Family(
    architecture="LlamaForCausalLM",
    model_type="llama",
    spec_of=_spec,
    modules={
        "embedding": "model.embed_tokens",
        "attention_norm": "model.layers.{}.input_layernorm",
        "query": "model.layers.{}.self_attn.q_proj",
        "key": "model.layers.{}.self_attn.k_proj",
        "value": "model.layers.{}.self_attn.v_proj",
        "attention_out": "model.layers.{}.self_attn.o_proj",
        "mlp_norm": "model.layers.{}.post_attention_layernorm",
        "gate": "model.layers.{}.mlp.gate_proj",
        "up": "model.layers.{}.mlp.up_proj",
        "down": "model.layers.{}.mlp.down_proj",
        "final_norm": "model.norm",
        "head": "lm_head",
    },
    requires={"hidden_act": ("silu", "swish")},
    buffers=["model.layers.{}.self_attn.rotary_emb.inv_freq", "model.rotary_emb.inv_freq"],
)
