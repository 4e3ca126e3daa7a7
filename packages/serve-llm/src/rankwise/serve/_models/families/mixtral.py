"""Mixtral: Mistral with a mixture of experts for its MLP."""

from dataclasses import replace
from typing import Any

from rankwise.serve._models.families.experts import MLP, fused_experts, separate_experts
from rankwise.serve._models.families.llama import LLAMA, llama_like, window_everywhere
from rankwise.serve._models.spec import ExpertsSpec, ModelSpec

_MIXTURE = "model.layers.{}.block_sparse_moe"


def mixtral_experts(config: Any) -> ExpertsSpec:
    return ExpertsSpec(
        count=config.num_local_experts,
        per_token=config.num_experts_per_tok,
        size=config.intermediate_size,
        renormalises=True,
    )


def _spec(config: Any) -> ModelSpec:
    return llama_like(config, windows=window_everywhere(config), experts=mixtral_experts(config))


MIXTRAL = replace(
    LLAMA,
    architecture="MixtralForCausalLM",
    model_type="mixtral",
    spec_of=_spec,
    modules={
        **LLAMA.modules,
        "router": f"{_MIXTURE}.gate",
        **separate_experts(_MIXTURE, gate="w1", up="w3", down="w2"),
    },
    other_modules=[{**LLAMA.modules, "router": f"{MLP}.gate", **fused_experts(MLP)}],
)
