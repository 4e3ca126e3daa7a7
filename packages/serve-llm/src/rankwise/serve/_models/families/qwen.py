"""Qwen2 is Llama with biased queries, keys and values. Qwen3 normalises queries and keys."""

from dataclasses import replace
from typing import Any

from rankwise.serve._models.families.llama import LLAMA, llama_like, windows_by_layer
from rankwise.serve._models.spec import ModelSpec


def _qwen2(config: Any) -> ModelSpec:
    return llama_like(config, windows=windows_by_layer(config), qkv_bias=True)


def _qwen3(config: Any) -> ModelSpec:
    bias = config.attention_bias
    return llama_like(
        config,
        windows=windows_by_layer(config),
        head_norms=True,
        qkv_bias=bias,
        attention_out_bias=bias,
    )


QWEN2 = replace(LLAMA, architecture="Qwen2ForCausalLM", model_type="qwen2", spec_of=_qwen2)
QWEN3 = replace(
    LLAMA,
    architecture="Qwen3ForCausalLM",
    model_type="qwen3",
    spec_of=_qwen3,
    modules={
        **LLAMA.modules,
        "query_norm": "model.layers.{}.self_attn.q_norm",
        "key_norm": "model.layers.{}.self_attn.k_norm",
    },
)
