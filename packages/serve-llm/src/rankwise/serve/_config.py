"""The engine's options, as users give them."""

import math
from dataclasses import dataclass

from rankwise.comm import SetupError
from rankwise.serve._reasoning import REASONING_PARSERS
from rankwise.serve._step import BLOCK_TOKENS

DTYPES = ("float16", "bfloat16", "float32")
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}

_CHOICES: dict[str, tuple[object, ...]] = {
    "device": ("auto", "cpu", "cuda"),
    "dtype": ("auto", *DTYPES),
    "distributed_executor_backend": (None, "mp", "ray"),
    "load_format": ("auto", "safetensors", "dummy"),
    "reasoning_parser": (None, *REASONING_PARSERS),
    "block_size": (BLOCK_TOKENS,),
}
_COUNTS = {
    **dict.fromkeys(["tensor_parallel_size", "pipeline_parallel_size", "max_model_len"], 1),
    **dict.fromkeys(["max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes"], 1),
    **dict.fromkeys(["max_restarts", "seed"], 0),
}


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """`docs/serve.md` explains each."""

    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    distributed_executor_backend: str | None = None
    device: str = "auto"
    dtype: str = "auto"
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
    load_format: str = "auto"
    tokenizer: str | None = None
    chat_template: str | None = None
    generation_config: str = "auto"
    trust_remote_code: bool = False
    reasoning_parser: str | None = None

    def __post_init__(self) -> None:
        dtype = str(self.dtype).removeprefix("torch.")
        object.__setattr__(self, "dtype", _DTYPE_ALIASES.get(dtype, dtype))
        object.__setattr__(self, "device", str(self.device))
        for name, choices in _CHOICES.items():
            named = " or ".join(str(choice) for choice in choices if choice is not None)
            self._require(name, getattr(self, name) in choices, named)
        for name, least in _COUNTS.items():
            value = getattr(self, name)
            is_left_out = value is None and getattr(EngineOptions, name) is None
            holds = is_left_out or (isinstance(value, int) and value >= least)
            self._require(name, holds, f"a whole number of at least {least}")
        share = self.gpu_memory_utilization
        self._require("gpu_memory_utilization", share is None or 0 < share <= 1, "in (0, 1]")
        self._require("worker_timeout", 0 < self.worker_timeout < math.inf, "above 0 seconds")

    def _require(self, name: str, holds: bool, rule: str) -> None:
        if not holds:
            flag = "--" + name.replace("_", "-")
            raise SetupError(f"{name} ({flag}) must be {rule}, not {getattr(self, name)!r}")
