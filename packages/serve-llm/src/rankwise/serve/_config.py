"""The engine's options, as users give them."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from rankwise.comm import SetupError
from rankwise.serve._log import logger
from rankwise.serve._reasoning import REASONING_PARSERS
from rankwise.serve._speculative_config import (
    SpeculativeConfig,
    speculative_config,
    warn_of_ignored_keys,
)
from rankwise.serve._step import BLOCK_TOKENS
from rankwise.serve._vllm_flags.outcomes import sort_out
from rankwise.serve._vllm_flags.values import object_of, size_of

DTYPES = ("float16", "bfloat16", "float32")
AUTO_LENGTH = -1  # as `max_model_len`: the longest context that the KV cache holds
SIZES = ("max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes")
OBJECTS = ("hf_overrides", "override_generation_config", "pooler_config", "speculative_config")
DEFAULT_LORA_RANK, MAX_LORA_RANK = 64, 512  # the second is the kernels' limit
# Each value of --quantization, and what it stands for. vLLM also has names for its GPU kernels.
QUANTIZATIONS = {
    **{name: name for name in ("q8_0", "q4_0", "gguf", "awq", "gptq", "compressed-tensors", "fp8")},
    **dict.fromkeys(["awq_marlin", "auto_awq"], "awq"),
    **dict.fromkeys(["gptq_marlin", "auto_gptq"], "gptq"),
}
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}

_CHOICES: dict[str, tuple[object, ...]] = {
    "device": ("auto", "cpu", "cuda"),
    "dtype": ("auto", *DTYPES),
    "distributed_executor_backend": (None, "mp", "ray"),
    "quantization": (None, *QUANTIZATIONS),
    "load_format": ("auto", "safetensors", "gguf", "dummy"),
    "reasoning_parser": (None, *REASONING_PARSERS),
    "block_size": (BLOCK_TOKENS,),
    "runner": ("auto", "generate", "pooling"),
}
_COUNTS = {
    **dict.fromkeys(["tensor_parallel_size", "pipeline_parallel_size", "max_model_len"], 1),
    **dict.fromkeys(["max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes"], 1),
    "data_parallel_size": 1,
    **dict.fromkeys(["max_restarts", "seed"], 0),
}
_LORA_COUNTS = {"max_loras": 1, "max_lora_rank": 1}  # without LoRA, any value is harmless


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """`docs/serve-flags.md` explains each."""

    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    data_parallel_size: int = 1
    enable_expert_parallel: bool = False
    distributed_executor_backend: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    quantization: str | None = None
    speculative_config: Mapping[str, Any] | None = None
    enable_lora: bool = False
    max_loras: int = 8
    max_lora_rank: int | None = None
    runner: str = "auto"
    pooler_config: Mapping[str, Any] | None = None
    enforce_eager: bool = False
    enable_chunked_prefill: bool = True
    enable_prefix_caching: bool = True
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    block_size: int = BLOCK_TOKENS
    gpu_memory_utilization: float | None = None
    kv_cache_memory_bytes: int | None = None
    max_restarts: int = 0
    worker_timeout: float = 60.0
    seed: int | None = None
    revision: str | None = None
    download_dir: str | None = None
    hf_token: str | None = field(default=None, repr=False)
    hf_overrides: Mapping[str, Any] | None = None
    load_format: str = "auto"
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    chat_template: str | None = None
    generation_config: str = "auto"
    override_generation_config: Mapping[str, Any] | None = None
    trust_remote_code: bool = False
    reasoning_parser: str | None = None

    def __post_init__(self) -> None:
        dtype = str(self.dtype).removeprefix("torch.")
        object.__setattr__(self, "dtype", _DTYPE_ALIASES.get(dtype, dtype))
        object.__setattr__(self, "device", str(self.device))
        if isinstance(self.quantization, str):  # llama.cpp writes Q8_0
            object.__setattr__(self, "quantization", self.quantization.lower())
        for name, choices in _CHOICES.items():
            named = " or ".join(str(choice) for choice in choices if choice is not None)
            self._require(name, getattr(self, name) in choices, named)
        for name, least in (_COUNTS | _LORA_COUNTS if self.enable_lora else _COUNTS).items():
            value = getattr(self, name)
            is_left_out = value is None and getattr(EngineOptions, name) is None
            is_auto = (name, value) == ("max_model_len", AUTO_LENGTH)
            holds = is_left_out or is_auto or (isinstance(value, int) and value >= least)
            self._require(name, holds, f"a whole number of at least {least}")
        fits_kernels = not self.enable_lora or self.lora_rank <= MAX_LORA_RANK
        self._require("max_lora_rank", fits_kernels, f"at most {MAX_LORA_RANK}")
        share = self.gpu_memory_utilization
        self._require("gpu_memory_utilization", share is None or 0 < share <= 1, "in (0, 1]")
        self._require("worker_timeout", 0 < self.worker_timeout < math.inf, "above 0 seconds")
        # Checked here, as the HTTP client's error about a bad header would quote the token.
        if self.hf_token is not None and not re.fullmatch("[!-~]+", str(self.hf_token)):
            raise SetupError("hf_token (--hf-token) has a space, or a character that no token has")
        speculative_config(self.speculative_config or {})

    @property
    def speculation(self) -> SpeculativeConfig | None:
        """None leaves the choice to the engine."""
        return speculative_config(self.speculative_config) if self.speculative_config else None

    @property
    def lora_rank(self) -> int:
        """The highest rank that an adapter may have."""
        return self.max_lora_rank or DEFAULT_LORA_RANK

    def _require(self, name: str, holds: bool, rule: str) -> None:
        if not holds:
            flag = "--" + name.replace("_", "-")
            raise SetupError(f"{name} ({flag}) must be {rule}, not {getattr(self, name)!r}")


def engine_options(keywords: Mapping[str, Any]) -> EngineOptions:
    """From keywords as vLLM takes them. Warns of those that have no meaning here."""
    own = [each.name.replace("_", "-") for each in fields(EngineOptions)]
    given = {name.replace("_", "-"): value for name, value in keywords.items()}
    kept, warnings = sort_out(given, own, _keyword)
    for warning in warnings:
        logger.warning("%s", warning)
    values = {_keyword(flag): _value(flag, value) for flag, value in kept.items()}
    warn_of_ignored_keys(values.get("speculative_config") or {})
    return EngineOptions(**{name: value for name, value in values.items() if value is not None})


def _keyword(flag: str) -> str:
    return flag.replace("-", "_")


def _value(flag: str, value: Any) -> Any:
    """None stands for the default."""
    name = _keyword(flag)
    if value in ("", "None") and getattr(EngineOptions, name) is None:
        return None
    if name == "hf_token" and (value is True or value == "true"):  # the saved one
        return None
    if name == "max_model_len" and str(value).lower() == "auto":
        return AUTO_LENGTH
    if name in SIZES and isinstance(value, str):
        return size_of(flag, value)
    if name in OBJECTS:
        return object_of(flag, value) or None
    return os.fspath(value) if isinstance(value, os.PathLike) else value
