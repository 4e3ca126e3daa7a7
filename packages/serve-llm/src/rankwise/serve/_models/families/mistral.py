"""Mistral: Llama with a sliding window. In Ministral only some layers have it."""

from dataclasses import replace
from typing import Any

from rankwise.serve._models.families.llama import (
    LLAMA,
    llama_like,
    window_everywhere,
    windows_by_layer,
)
from rankwise.serve._models.spec import ModelSpec


def _spec(config: Any) -> ModelSpec:
    return llama_like(config, windows=window_everywhere(config))


def _ministral(config: Any) -> ModelSpec:
    return llama_like(config, windows=windows_by_layer(config))


MINISTRAL = replace(
    LLAMA, architecture="MinistralForCausalLM", model_type="ministral", spec_of=_ministral
)
MISTRAL = replace(LLAMA, architecture="MistralForCausalLM", model_type="mistral", spec_of=_spec)
