"""Phi-3 and Phi-4: Mistral with fused matrices, and a rotation that may cover part of each head."""

from dataclasses import replace
from typing import Any

from rankwise.serve._models.families.family import stacked_qkv_rows, without
from rankwise.serve._models.families.llama import LLAMA, llama_like, window_everywhere
from rankwise.serve._models.spec import ModelSpec


def _spec(config: Any) -> ModelSpec:
    return llama_like(config, windows=window_everywhere(config))


PHI3 = replace(
    LLAMA,
    architecture="Phi3ForCausalLM",
    model_type="phi3",
    spec_of=_spec,
    modules={
        **without(LLAMA.modules, "query", "key", "value", "gate", "up"),
        "qkv": "model.layers.{}.self_attn.qkv_proj",
        "gate_up": "model.layers.{}.mlp.gate_up_proj",
    },
    qkv_rows=stacked_qkv_rows,
    has_partial_rotary=True,
    published_code="modeling_phi3.Phi3ForCausalLM",
)
