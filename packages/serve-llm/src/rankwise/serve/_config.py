"""The engine's options, as users give them."""

from dataclasses import dataclass

from rankwise.serve._errors import SetupError

DTYPES = ("float16", "bfloat16", "float32")
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_LAUNCHERS = ("mp", "ray")


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """`docs/serve.md` explains each."""

    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    distributed_executor_backend: str | None = None
    dtype: str = "auto"
    enforce_eager: bool = False
    enable_chunked_prefill: bool = True
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    kv_cache_memory_bytes: int = 4 << 30
    revision: str | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        dtype = str(self.dtype).removeprefix("torch.")
        object.__setattr__(self, "dtype", _DTYPE_ALIASES.get(dtype, dtype))
        if self.dtype not in ("auto", *DTYPES):
            raise SetupError(f"dtype must be auto, {', '.join(DTYPES)}; not {dtype}")
        if self.distributed_executor_backend not in (None, *_LAUNCHERS):
            raise SetupError(
                f"distributed_executor_backend must be mp or ray, "
                f"not {self.distributed_executor_backend}"
            )
        for name in (
            *("tensor_parallel_size", "pipeline_parallel_size", "max_model_len", "max_num_seqs"),
            *("max_num_batched_tokens", "kv_cache_memory_bytes"),
        ):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and value >= 1):
                raise SetupError(f"{name} must be a whole number of at least 1, not {value!r}")
