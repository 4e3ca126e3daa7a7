"""From the options and the model to the sizes that the engine and the workers run with."""

from rankwise.serve._config import DTYPES, EngineOptions
from rankwise.serve._errors import SetupError
from rankwise.serve._models.sharding import Shard
from rankwise.serve._models.source import ModelSource
from rankwise.serve._models.spec import ModelSpec
from rankwise.serve._step import BLOCK_TOKENS, blocks_for
from rankwise.serve._worker.stage import StageSettings

# Enough for the kernels to reach their full rate, and few enough that streams don't stall for long.
DEFAULT_CHUNK_TOKENS = 512


def settle(
    options: EngineOptions, source: ModelSource, spec: ModelSpec, stages: list[list[Shard]]
) -> StageSettings:
    max_length = options.max_model_len or spec.max_positions
    if max_length > spec.max_positions:
        raise SetupError(
            f"max_model_len is {max_length}, but the model has {spec.max_positions} positions"
        )
    weight_dtype, cache_dtype = storage_dtypes(options.dtype, spec.dtype)
    widest = max(len(shard.layers) * len(shard.kv_heads) for stage in stages for shard in stage)
    block_bytes = (
        2 * widest * spec.head_size * BLOCK_TOKENS * (4 if cache_dtype == "float32" else 2)
    )
    blocks = min(
        options.kv_cache_memory_bytes // block_bytes, options.max_num_seqs * blocks_for(max_length)
    )
    if blocks < blocks_for(max_length):
        raise SetupError(
            f"one sequence of {max_length} tokens needs a KV cache of "
            f"{blocks_for(max_length) * block_bytes} bytes; raise kv_cache_memory_bytes from "
            f"{options.kv_cache_memory_bytes}, or lower max_model_len"
        )
    chunked = options.enable_chunked_prefill
    step_tokens = options.max_num_batched_tokens or (
        DEFAULT_CHUNK_TOKENS if chunked else max_length
    )
    if not chunked and step_tokens < max_length:
        raise SetupError(
            f"without chunked prefill, max_num_batched_tokens ({step_tokens}) must be at least "
            f"max_model_len ({max_length})"
        )
    return StageSettings(
        source=source,
        spec=spec,
        weight_dtype=weight_dtype,
        cache_dtype=cache_dtype,
        blocks=blocks,
        max_length=max_length,
        max_step_tokens=step_tokens,
        max_step_samples=min(step_tokens, options.max_num_seqs),
        eager=options.enforce_eager,
    )


def storage_dtypes(asked: str, checkpoint: str) -> tuple[str, str]:
    """For the weights and for the KV cache."""
    if asked != "auto":
        return asked, asked
    if checkpoint not in DTYPES or checkpoint == "float32":
        return "float32", "float32"
    # The weights lose nothing. Keys and values need float16's precision more than bfloat16's range.
    return checkpoint, "float16"
