"""A model's shape as plain data, so that workers need not import transformers."""

from dataclasses import dataclass
from typing import Any

from rankwise.serve._errors import SetupError

ARCHITECTURES = ("LlamaForCausalLM",)
ROPE_TYPES = ("default", "linear", "llama3")


@dataclass(frozen=True)
class ModelSpec:
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    max_positions: int
    norm_epsilon: float
    rope: dict[str, Any]
    attention_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    dtype: str  # as the checkpoint declares it


def check_architecture(model: str, config: dict[str, Any]) -> None:
    """`config` is config.json as it stands, so that this can come before any of its code runs."""
    named = config.get("architectures") or [config.get("model_type", "an unnamed architecture")]
    if not any(name in (*ARCHITECTURES, "llama") for name in named):
        raise SetupError(
            f"{model} is a {named[0]}, which is not supported; "
            f"the supported architectures are: {', '.join(ARCHITECTURES)}"
        )
    if config.get("quantization_config"):
        raise SetupError(f"{model} is quantised, which is not supported; use unquantised weights")


def spec_of(model: str, config: Any) -> ModelSpec:
    """`config` is transformers', which knows the defaults and the older spellings."""
    rope = dict(config.rope_parameters)
    problems = {
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        f"rope scaling of type {rope['rope_type']}": rope["rope_type"] not in ROPE_TYPES,
        "a partial rotary embedding": rope.get("partial_rotary_factor", 1) != 1,
        f"the odd head size {config.head_dim}": config.head_dim % 2,
        "KV heads that don't divide its heads": config.num_attention_heads
        % config.num_key_value_heads,
    }
    if problem := next((name for name, found in problems.items() if found), None):
        raise SetupError(f"{model} has {problem}, which is not supported")
    return ModelSpec(
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=config.head_dim,
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        norm_epsilon=config.rms_norm_eps,
        rope=rope,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        tied_embeddings=config.tie_word_embeddings,
        dtype=str(config.dtype or "float32").removeprefix("torch."),
    )
