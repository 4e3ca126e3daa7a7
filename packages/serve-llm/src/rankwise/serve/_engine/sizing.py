"""From the options and the model to the sizes that the engine and the workers run with."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rankwise.serve._config import DTYPES, EngineOptions
from rankwise.serve._errors import SetupError
from rankwise.serve._models.model import Model
from rankwise.serve._models.sharding import Shard, shards
from rankwise.serve._step import BLOCK_TOKENS, blocks_for
from rankwise.serve._worker.stage import StageSettings

# Enough for the kernels to reach their full rate, and few enough that streams don't stall for long.
DEFAULT_CHUNK_TOKENS = 512


@dataclass(frozen=True)
class Plan:
    """All that an engine needs to start."""

    options: EngineOptions
    settings: StageSettings
    stages: list[list[Shard]]

    @property
    def shards(self) -> list[Shard]:
        """By rank."""
        return [shard for stage in self.stages for shard in stage]


def make_plan(options: EngineOptions, model: Model) -> Plan:
    spec = model.spec
    stages = shards(spec, options.tensor_parallel_size, options.pipeline_parallel_size)
    max_length = options.max_model_len or spec.max_positions
    if max_length > spec.max_positions:
        raise SetupError(
            f"max_model_len is {max_length}, but the model has {spec.max_positions} positions"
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
    weight_dtype, cache_dtype = storage_dtypes(options.dtype, model.dtype)
    settings = StageSettings(
        model=model,
        weight_dtype=weight_dtype,
        cache_dtype=cache_dtype,
        max_length=max_length,
        max_step_tokens=step_tokens,
        eager=options.enforce_eager,
        dummy_weights=options.load_format == "dummy",
        threads=_threads_asked_for(),
    )
    return Plan(options, settings, stages)


def _threads_asked_for() -> int | None:
    """Read here and not in the workers, where Ray sets it."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked and not (asked.isdecimal() and int(asked) > 0):
        raise SetupError(f"OMP_NUM_THREADS must be a whole number of at least 1, not {asked!r}")
    return int(asked) if asked else None


def storage_dtypes(asked: str, checkpoint: str) -> tuple[str, str]:
    """For the weights and for the KV cache."""
    if asked != "auto":
        return asked, asked
    if checkpoint not in DTYPES or checkpoint == "float32":
        return "float32", "float32"
    # The weights lose nothing. Keys and values need float16's precision more than bfloat16's range.
    return checkpoint, "float16"


def cache_blocks(plan: Plan, machines: Sequence[str], free_bytes: Sequence[int]) -> int:
    """The KV cache's size, given each rank's machine and what is free there before loading."""
    options, length = plan.options, plan.settings.max_length
    if options.kv_cache_memory_bytes is not None:
        widest = max(block_bytes(plan, shard) for shard in plan.shards)
        blocks, remedy = options.kv_cache_memory_bytes // widest, "raise kv_cache_memory_bytes"
    else:
        weights: Counter[str] = Counter()
        block: Counter[str] = Counter()
        for machine, shard in zip(machines, plan.shards, strict=True):
            weights[machine] += _weight_bytes(plan, shard)
            block[machine] += block_bytes(plan, shard)
        blocks = min(
            int((free - weights[machine]) * options.gpu_memory_utilization) // block[machine]
            for machine, free in zip(machines, free_bytes, strict=True)
        )
        remedy = "raise gpu_memory_utilization, free some memory or add machines"
    if blocks < blocks_for(length):
        raise SetupError(
            f"beside the weights there is room for a KV cache of {max(blocks, 0) * BLOCK_TOKENS} "
            f"tokens, and one sequence may have {length}; lower max_model_len, or {remedy}"
        )
    return min(blocks, options.max_num_seqs * blocks_for(length))


def _element_bytes(dtype: str) -> int:
    return 4 if dtype == "float32" else 2


def block_bytes(plan: Plan, shard: Shard) -> int:
    size = plan.settings.model.spec.head_size
    key_and_value = size + blocks_for(size) * BLOCK_TOKENS  # values are padded to whole panels
    numbers = len(shard.layers) * len(shard.kv_heads) * key_and_value * BLOCK_TOKENS
    return numbers * _element_bytes(plan.settings.cache_dtype)


def _weight_bytes(plan: Plan, shard: Shard) -> int:
    settings, spec = plan.settings, plan.settings.model.spec
    tables = shard.is_first + shard.is_last
    tables = min(tables, 1) if spec.tied_embeddings else tables
    numbers = len(shard.layers) * spec.layer_weights * len(shard.heads) // spec.heads
    numbers += tables * len(shard.vocab) * spec.hidden_size
    return numbers * _element_bytes("float32" if settings.eager else settings.weight_dtype)
