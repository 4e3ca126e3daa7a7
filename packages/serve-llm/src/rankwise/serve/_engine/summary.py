"""The line that says how an engine runs, once it has started."""

from collections.abc import Iterable

from rankwise.serve._engine.cache_sizing import CacheSize, context_length, total_bytes
from rankwise.serve._engine.sizing import EnginePlan
from rankwise.serve._step import BLOCK_TOKENS
from rankwise.serve._worker.settings import WorkerSettings


def summary(plan: EnginePlan, size: CacheSize, kernels: Iterable[str]) -> str:
    settings, options = plan.settings, plan.options
    return (
        f"Engine ready: device {settings.device}, dtype {settings.weight_dtype}, "
        f"{_quantization(settings)}"
        f"kernels {' and '.join(sorted(set(kernels)))}, "
        f"layout tp {options.tensor_parallel_size} x pp {options.pipeline_parallel_size}, "
        f"{_replica(plan)}{_speculation(plan)}"
        f"context {context_length(plan, size)} tokens, "
        f"KV cache {size.blocks * BLOCK_TOKENS} tokens "
        f"({total_bytes(plan, size) / 2**20:.0f} MiB of {settings.cache_dtype})"
    )


def _replica(plan: EnginePlan) -> str:
    return "" if plan.replica is None else f"one of {plan.options.data_parallel_size} replicas, "


def _speculation(plan: EnginePlan) -> str:
    if (config := plan.speculation) is None:
        return ""
    source = config.model if config.method == "draft_model" else config.method
    return f"speculation {source} (up to {config.num_speculative_tokens} tokens), "


def _quantization(settings: WorkerSettings) -> str:
    if settings.quantization is None:
        return ""
    widened = f" dequantised to {settings.widened_dtype}" if settings.widened_dtype else ""
    return f"weights {settings.quantization}{widened}, "
