"""The line that says how an engine runs, once it has started."""

from collections.abc import Iterable

from rankwise.serve._engine.sizing import EnginePlan, block_bytes
from rankwise.serve._step import BLOCK_TOKENS


def summary(plan: EnginePlan, blocks: int, kernels: Iterable[str]) -> str:
    settings, options = plan.settings, plan.options
    size = blocks * sum(block_bytes(plan, shard) for shard in plan.shards)
    return (
        f"Engine ready: device {settings.device}, dtype {settings.weight_dtype}, "
        f"kernels {' and '.join(sorted(set(kernels)))}, "
        f"layout tp {options.tensor_parallel_size} x pp {options.pipeline_parallel_size}, "
        f"context {settings.max_length} tokens, "
        f"KV cache {blocks * BLOCK_TOKENS} tokens "
        f"({size / 2**20:.0f} MiB of {settings.cache_dtype})"
    )
