"""OLMo 2 and OLMoE normalise queries and keys across heads. OLMo 2's norms follow each sublayer."""

from dataclasses import replace
from typing import Any

from rankwise.serve._models.families.experts import MLP, fused_experts, separate_experts
from rankwise.serve._models.families.family import without
from rankwise.serve._models.families.llama import LLAMA, llama_like
from rankwise.serve._models.families.qwen import QWEN3
from rankwise.serve._models.spec import ExpertsSpec, ModelSpec


def _olmo_like(config: Any, **differences: Any) -> ModelSpec:
    bias = config.attention_bias
    return llama_like(
        config, norms_across_heads=True, qkv_bias=bias, attention_out_bias=bias, **differences
    )


def _olmo2(config: Any) -> ModelSpec:
    return _olmo_like(config, pre_norms=False, post_norms=True)


def _olmoe(config: Any) -> ModelSpec:
    experts = ExpertsSpec(
        count=config.num_experts,
        per_token=config.num_experts_per_tok,
        size=config.intermediate_size,
        renormalises=config.norm_topk_prob,
    )
    return _olmo_like(config, experts=experts)


_OLMOE_MODULES = {**QWEN3.modules, "router": f"{MLP}.gate"}

OLMO2 = replace(
    LLAMA,
    architecture="Olmo2ForCausalLM",
    model_type="olmo2",
    spec_of=_olmo2,
    modules={
        **without(QWEN3.modules, "attention_norm", "mlp_norm"),
        "attention_post_norm": "model.layers.{}.post_attention_layernorm",
        "mlp_post_norm": "model.layers.{}.post_feedforward_layernorm",
    },
)
OLMOE = replace(
    LLAMA,
    architecture="OlmoeForCausalLM",
    model_type="olmoe",
    spec_of=_olmoe,
    modules=_OLMOE_MODULES | separate_experts(MLP),
    other_modules=[_OLMOE_MODULES | fused_experts(MLP)],
    requires={**LLAMA.requires, "clip_qkv": (None,)},
)
