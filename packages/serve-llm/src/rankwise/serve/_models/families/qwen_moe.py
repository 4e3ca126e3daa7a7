"""Qwen2 and Qwen3 with mixtures of experts in some or all layers. Qwen2's share one more expert."""

from dataclasses import replace
from typing import Any

from rankwise.serve._models.families.experts import MLP, fused_experts, separate_experts
from rankwise.serve._models.families.llama import llama_like, window_everywhere, windows_by_layer
from rankwise.serve._models.families.qwen import QWEN2, QWEN3
from rankwise.serve._models.spec import ExpertsSpec, ModelSpec


def _experts(config: Any, shared_size: int = 0) -> ExpertsSpec | None:
    if not config.num_experts:
        return None
    return ExpertsSpec(
        count=config.num_experts,
        per_token=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        renormalises=config.norm_topk_prob,
        dense_layers=frozenset(
            layer
            for layer in range(config.num_hidden_layers)
            if layer in config.mlp_only_layers or (layer + 1) % config.decoder_sparse_step
        ),
        shared_size=shared_size,
    )


def _qwen2(config: Any) -> ModelSpec:
    return llama_like(
        config,
        windows=windows_by_layer(config),
        qkv_bias=config.qkv_bias,
        experts=_experts(config, config.shared_expert_intermediate_size),
    )


def _qwen3(config: Any) -> ModelSpec:
    return llama_like(
        config,
        windows=window_everywhere(config),
        head_norms=True,
        qkv_bias=config.attention_bias,
        attention_out_bias=config.attention_bias,
        experts=_experts(config),
    )


_QWEN2_MODULES = {
    **QWEN2.modules,
    "router": f"{MLP}.gate",
    "shared_router": f"{MLP}.shared_expert_gate",
    "shared_gate": f"{MLP}.shared_expert.gate_proj",
    "shared_up": f"{MLP}.shared_expert.up_proj",
    "shared_down": f"{MLP}.shared_expert.down_proj",
}
_QWEN3_MODULES = {**QWEN3.modules, "router": f"{MLP}.gate"}

QWEN2_MOE = replace(
    QWEN2,
    architecture="Qwen2MoeForCausalLM",
    model_type="qwen2_moe",
    spec_of=_qwen2,
    modules=_QWEN2_MODULES | separate_experts(MLP),
    other_modules=[_QWEN2_MODULES | fused_experts(MLP)],
)
QWEN3_MOE = replace(
    QWEN3,
    architecture="Qwen3MoeForCausalLM",
    model_type="qwen3_moe",
    spec_of=_qwen3,
    modules=_QWEN3_MODULES | separate_experts(MLP),
    other_modules=[_QWEN3_MODULES | fused_experts(MLP)],
)
