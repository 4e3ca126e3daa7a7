"""Mistral: Llama with a sliding window."""

from dataclasses import replace
from typing import Any

from rankwise.serve._models.families.llama import LLAMA, llama_like
from rankwise.serve._models.spec import ModelSpec


def _spec(config: Any) -> ModelSpec:
    return llama_like(config, windows=(config.sliding_window,) * config.num_hidden_layers)


MISTRAL = replace(LLAMA, architecture="MistralForCausalLM", model_type="mistral", spec_of=_spec)
