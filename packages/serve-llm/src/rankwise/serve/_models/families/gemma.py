"""Gemma 2 has norms on both sides of each sublayer, soft caps, and windows in alternate layers.

Gemma 3 normalises queries and keys in place of capping, and rotates its sliding layers faster.
"""

import math
from dataclasses import replace
from typing import Any

from rankwise.serve._models.families.family import TANH_GELUS
from rankwise.serve._models.families.llama import LLAMA, llama_like, windows_by_layer
from rankwise.serve._models.rope import longest_sequence, with_factor
from rankwise.serve._models.spec import ModelSpec


def _gemma_like(config: Any, **differences: Any) -> ModelSpec:
    return llama_like(
        config,
        windows=windows_by_layer(config),
        norm_offset=1.0,
        post_norms=True,
        activation="gelu",
        qkv_bias=config.attention_bias,
        attention_out_bias=config.attention_bias,
        embedding_multiplier=math.sqrt(config.hidden_size),
        attention_multiplier=1 / math.sqrt(config.query_pre_attn_scalar),
        logit_cap=config.final_logit_softcapping,
        **differences,
    )


def _gemma2(config: Any) -> ModelSpec:
    return _gemma_like(config, attention_cap=config.attn_logit_softcapping)


def _gemma3(config: Any) -> ModelSpec:
    positions, by_type = config.max_position_embeddings, config.rope_parameters
    ropes = {kind: with_factor(by_type[kind], positions) for kind in by_type}
    return _gemma_like(
        config,
        head_norms=True,
        rope=ropes["full_attention"],
        layer_ropes=tuple(ropes[kind] for kind in config.layer_types),
        max_positions=longest_sequence(ropes["full_attention"], positions),
    )


def _multimodal(config: Any) -> ModelSpec:
    return replace(_gemma3(config), logit_cap=None)  # transformers caps only the plain text model


GEMMA2 = replace(
    LLAMA,
    architecture="Gemma2ForCausalLM",
    model_type="gemma2",
    spec_of=_gemma2,
    modules={
        **LLAMA.modules,
        "attention_post_norm": "model.layers.{}.post_attention_layernorm",
        "mlp_norm": "model.layers.{}.pre_feedforward_layernorm",
        "mlp_post_norm": "model.layers.{}.post_feedforward_layernorm",
    },
    requires={"hidden_activation": TANH_GELUS, "use_bidirectional_attention": (None, False)},
)
GEMMA3_TEXT = replace(
    GEMMA2,
    architecture="Gemma3ForCausalLM",
    model_type="gemma3_text",
    spec_of=_gemma3,
    modules={
        **GEMMA2.modules,
        "query_norm": "model.layers.{}.self_attn.q_norm",
        "key_norm": "model.layers.{}.self_attn.k_norm",
    },
    has_ropes_by_layer_type=True,
)
GEMMA3 = replace(
    GEMMA3_TEXT,
    architecture="Gemma3ForConditionalGeneration",
    model_type="gemma3",
    spec_of=_multimodal,
    text_model_type="gemma3_text",
    wrapper_prefixes=["language_model."],
    ignored_prefixes=("vision_tower.", "multi_modal_projector."),
)
