"""A GGUF file's rotary embedding, as a config.json would describe it."""

import math
from typing import Any

import numpy as np

from rankwise.serve._models.loaders.gguf.header import GgufHeader
from rankwise.serve._models.loaders.gguf.settings import GgufSettings

DIVISORS = "rope_freqs.weight"
LONG_FACTORS, SHORT_FACTORS = "rope_factors_long.weight", "rope_factors_short.weight"


def rope_config(settings: GgufSettings, rotated_size: int) -> dict[str, Any]:
    return {
        "rope_theta": settings.number("rope.freq_base", 10_000) or 10_000.0,
        "rope_scaling": _scaling(settings, rotated_size),
    }


def original_length(settings: GgufSettings) -> int:
    length = settings.count("rope.scaling.original_context_length", 0)
    return length or settings.count("context_length")


def _scaling(settings: GgufSettings, rotated_size: int) -> dict[str, Any] | None:
    factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 0)) or 1.0
    kind = settings.get("rope.scaling.type", str, "linear")
    # Phi-3's files have the factors, and name no type.
    if kind == "longrope" or settings.header.tensors.keys() & {LONG_FACTORS, SHORT_FACTORS}:
        settings.require("rope.scaling.type", "longrope", "none")
        for key in ("rope.scaling.factor", "rope.scale_linear"):
            settings.require(key, 0, 1)
        return _long_rope(settings, rotated_size)
    if kind == "yarn":
        return _yarn(settings, factor)
    if kind not in ("none", "linear"):
        raise settings.unsupported(f"rope scaling of type {kind!r:.80}")
    return {"rope_type": "linear", "factor": factor} if kind == "linear" and factor != 1 else None


def _long_rope(settings: GgufSettings, rotated_size: int) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "long_factor": factors(settings.header, LONG_FACTORS, rotated_size),
        "short_factor": factors(settings.header, SHORT_FACTORS, rotated_size),
        "factor": settings.count("context_length") / max(original_length(settings), 1),
        "attention_factor": settings.number("rope.scaling.attn_factor", 1),
        "original_max_position_embeddings": original_length(settings),
    }


def _yarn(settings: GgufSettings, factor: float) -> dict[str, Any]:
    settings.require("rope.scaling.yarn_ext_factor", 1, -1)  # below 0 stands for the default
    settings.require("rope.scaling.yarn_log_multiplier", 0)
    usual = 1 + 0.1 * math.log(max(factor, 1))
    # The converter has one key for transformers' attention_factor, which replaces the usual one,
    # and for vLLM's attn_factor, which scales it. Only the second kind is below 1.
    written = settings.number("rope.scaling.yarn_attn_factor", usual)
    attention_factor = written * usual if written < 1 else written
    attention_factor *= settings.number("rope.scaling.attn_factor", 1)
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original_length(settings),
        "attention_factor": None if attention_factor == usual else attention_factor,
        "beta_fast": settings.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": settings.number("rope.scaling.yarn_beta_slow", 1),
        "truncate": settings.get("rope.scaling.yarn_truncate", bool, True),
    }


def factors(header: GgufHeader, name: str, rotated_size: int) -> list[float]:
    """What each frequency is divided by."""
    tensor = header.tensors.get(name)
    if tensor and (tensor.type, tensor.shape) == ("F32", (rotated_size // 2,)):
        values: list[float] = header.bytes_of(name).view(np.float32).tolist()
        if all(0 < each < np.inf for each in values):
            return values
    raise header.invalid(f"lacks a factor above 0 for each frequency in {name}")
