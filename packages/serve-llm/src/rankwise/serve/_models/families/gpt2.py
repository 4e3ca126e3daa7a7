"""GPT-2: learned positions, layer norm, a plain MLP, and biases throughout."""

from typing import Any

from rankwise.serve._models.families.family import TANH_GELUS, Family, stacked_qkv_rows
from rankwise.serve._models.spec import ModelSpec


def _spec(config: Any) -> ModelSpec:
    return ModelSpec(
        layers=config.n_layer,
        hidden_size=config.n_embd,
        mlp_size=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_size=config.n_embd // config.n_head,
        vocab_size=config.vocab_size,
        max_positions=config.n_positions,
        norm_epsilon=config.layer_norm_epsilon,
        tied_embeddings=config.tie_word_embeddings,
        rope=None,
        layer_norm=True,
        activation="gelu",
        gated_mlp=False,
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
    )


GPT2 = Family(
    architecture="GPT2LMHeadModel",
    model_type="gpt2",
    spec_of=_spec,
    modules={
        "embedding": "transformer.wte",
        "positions": "transformer.wpe",
        "attention_norm": "transformer.h.{}.ln_1",
        "qkv": "transformer.h.{}.attn.c_attn",
        "attention_out": "transformer.h.{}.attn.c_proj",
        "mlp_norm": "transformer.h.{}.ln_2",
        "up": "transformer.h.{}.mlp.c_fc",
        "down": "transformer.h.{}.mlp.c_proj",
        "final_norm": "transformer.ln_f",
        "head": "lm_head",
    },
    requires={
        "activation_function": TANH_GELUS,
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    },
    buffers=["transformer.h.{}.attn.bias", "transformer.h.{}.attn.masked_bias"],
    qkv_rows=stacked_qkv_rows,
    is_transposed=True,
    optional_prefix="transformer.",
)
