"""Granite: Llama with four multipliers. GraniteMoe has a mixture of experts for its MLP."""

from dataclasses import replace
from typing import Any

from rankwise.serve._models.families.experts import fused_experts
from rankwise.serve._models.families.llama import LLAMA, llama_like
from rankwise.serve._models.families.mixtral import mixtral_experts
from rankwise.serve._models.spec import ModelSpec

_MIXTURE = "model.layers.{}.block_sparse_moe"


def _granite_like(config: Any, **differences: Any) -> ModelSpec:
    return llama_like(
        config,
        qkv_bias=config.attention_bias,
        attention_out_bias=config.attention_bias,
        embedding_multiplier=float(config.embedding_multiplier),
        attention_multiplier=float(config.attention_multiplier),
        residual_multiplier=float(config.residual_multiplier),
        logit_multiplier=1 / config.logits_scaling,
        **differences,
    )


def _dense(config: Any) -> ModelSpec:
    return _granite_like(config, mlp_bias=config.mlp_bias)


def _mixture(config: Any) -> ModelSpec:
    return _granite_like(config, experts=mixtral_experts(config))


GRANITE = replace(LLAMA, architecture="GraniteForCausalLM", model_type="granite", spec_of=_dense)
GRANITE_MOE = replace(
    LLAMA,
    architecture="GraniteMoeForCausalLM",
    model_type="granitemoe",
    spec_of=_mixture,
    modules={
        **LLAMA.modules,
        "router": f"{_MIXTURE}.router.layer",
        "experts_gate_up": f"{_MIXTURE}.input_linear",
        "experts_down": f"{_MIXTURE}.output_linear",
    },
    other_modules=[{**LLAMA.modules, "router": f"{_MIXTURE}.router", **fused_experts(_MIXTURE)}],
)
