"""Phi-3 and Phi-4: Mistral with fused matrices, and a rotation that may cover part of each head."""

from dataclasses import replace

from rankwise.serve._models.families.family import stacked_qkv_rows, without
from rankwise.serve._models.families.mistral import MISTRAL

PHI3 = replace(
    MISTRAL,
    architecture="Phi3ForCausalLM",
    model_type="phi3",
    modules={
        **without(MISTRAL.modules, "query", "key", "value", "gate", "up"),
        "qkv": "model.layers.{}.self_attn.qkv_proj",
        "gate_up": "model.layers.{}.mlp.gate_up_proj",
    },
    qkv_rows=stacked_qkv_rows,
    has_partial_rotary=True,
    published_code="modeling_phi3.Phi3ForCausalLM",
)
