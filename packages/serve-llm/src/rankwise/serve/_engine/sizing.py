"""From the options and the model to the sizes that the engine and the workers run with."""

import os
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from rankwise.comm import SetupError
from rankwise.comm.runtime.platform import MemoryInfo
from rankwise.serve._config import AUTO_LENGTH, DTYPES, QUANTIZATIONS, EngineOptions
from rankwise.serve._models.loaders.checkpoint import Checksums
from rankwise.serve._models.loaders.model_info import ModelInfo
from rankwise.serve._models.loaders.quantizer import BITS_PER_WEIGHT, TABLE_TYPE
from rankwise.serve._models.sharding import ModelShard, shards
from rankwise.serve._step import BLOCK_TOKENS, blocks_for
from rankwise.serve._worker.settings import Device, WorkerSettings

# Enough for the kernels to reach their full rate, and few enough that streams don't stall for long.
_CPU_CHUNK_TOKENS, _GPU_CHUNK_TOKENS = 512, 2048
_CPU_UTILIZATION, _GPU_UTILIZATION = 0.5, 0.9
# On a GPU, for each process: its CUDA context, kernels, graphs, and cuBLAS's and NCCL's buffers.
_GPU_OVERHEAD_BYTES = 3 * 2**29
# For each peer that it sends to or receives from, since each has an NCCL communicator.
_PEER_BYTES = 2**28
# What sampling holds at its peak, most of it while top-p sorts.
_BYTES_PER_LOGIT = 64


@dataclass(frozen=True)
class EnginePlan:
    """All that an engine needs to start."""

    options: EngineOptions
    settings: WorkerSettings
    stages: list[list[ModelShard]]
    # By rank, of the weights that the first workers loaded. Restarted workers must match.
    checksums: dict[int, Checksums] = field(default_factory=dict, compare=False)

    @property
    def shards(self) -> list[ModelShard]:
        """By rank."""
        return [shard for stage in self.stages for shard in stage]


def make_plan(options: EngineOptions, model: ModelInfo) -> EnginePlan:
    spec = model.spec
    sizes = options.tensor_parallel_size, options.pipeline_parallel_size
    stages = shards(spec, *sizes, options.enable_expert_parallel)
    max_length = options.max_model_len or spec.max_positions
    if max_length == AUTO_LENGTH:  # an upper bound, until `context_length` knows the cache's size
        one_step = None if options.enable_chunked_prefill else options.max_num_batched_tokens
        max_length = min(spec.max_positions, one_step or spec.max_positions)
    if max_length > spec.max_positions:
        raise SetupError(
            f"max_model_len is {max_length}, but the model has {spec.max_positions} positions"
        )
    chunked, device = options.enable_chunked_prefill, _device(options)
    chunk_tokens = _CPU_CHUNK_TOKENS if device == "cpu" else _GPU_CHUNK_TOKENS
    step_tokens = options.max_num_batched_tokens or (chunk_tokens if chunked else max_length)
    if not chunked and step_tokens < max_length:
        raise SetupError(
            f"without chunked prefill, max_num_batched_tokens ({step_tokens}) must be at least "
            f"max_model_len ({max_length})"
        )
    weight_dtype, cache_dtype = storage_dtypes(options.dtype, model.dtype, device)
    if (device, weight_dtype) == ("interpreter", "bfloat16"):
        raise SetupError(
            "Triton's interpreter can't multiply bfloat16; unset TRITON_INTERPRET, or use --dtype "
            "float16"
        )
    settings = WorkerSettings(
        model=model,
        device=device,
        weight_dtype=weight_dtype,
        cache_dtype=cache_dtype,
        max_length=max_length,
        max_step_tokens=step_tokens,
        max_sequences=options.max_num_seqs,
        eager=options.enforce_eager,
        dummy_weights=options.load_format == "dummy",
        threads=_threads_asked_for(),
        quantize_to=_quantize_to(options.quantization, model),
        # GGUF has its norms in float32, whatever its matrices are.
        keeps_floats=model.is_gguf and options.dtype == "auto",
    )
    return EnginePlan(options, settings, stages)


def _quantize_to(asked: str | None, model: ModelInfo) -> str | None:
    """vLLM's methods only name what a checkpoint already is."""
    own = (model.quantization or "").lower()
    if asked is None or QUANTIZATIONS[asked] == own or (asked == "gguf" and model.is_gguf):
        return None
    if asked in BITS_PER_WEIGHT and not own:
        return asked
    if own:
        problem = f"is already quantised, as {model.quantization}; leave the flag out"
    else:
        problem = f"is not quantised; to quantise it at load, give {' or '.join(BITS_PER_WEIGHT)}"
    raise SetupError(f"--quantization is {asked}, but {model.source.name} {problem}")


def _device(options: EngineOptions) -> Device:
    if options.device != "cuda":
        return "cpu"
    is_interpreted = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes")
    return "interpreter" if is_interpreted else "cuda"


def _threads_asked_for() -> int | None:
    """Read here, because in the workers Ray sets the variable itself."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked and not (asked.isdecimal() and int(asked) > 0):
        raise SetupError(f"OMP_NUM_THREADS must be a whole number of at least 1, not {asked!r}")
    return int(asked) if asked else None


def storage_dtypes(asked: str, checkpoint: str, device: Device) -> tuple[str, str]:
    """The dtypes of the weights and of the KV cache."""
    if asked != "auto":
        return asked, asked
    if checkpoint not in DTYPES or checkpoint == "float32":
        return "float32", "float32"
    # The checkpoint's dtype is lossless for weights. The CPU caches KV in float16, as precision
    # matters more than range. A GPU computes KV in the weights' dtype, so float16 gains nothing.
    return checkpoint, "float16" if device == "cpu" else checkpoint


def cache_blocks(plan: EnginePlan, places: Sequence[Hashable], memory: Sequence[MemoryInfo]) -> int:
    """The KV cache's size, given each rank's machine or GPU, and its memory before loading."""
    options, length = plan.options, plan.settings.max_length
    if options.kv_cache_memory_bytes is not None:
        widest = max(block_bytes(plan, shard) for shard in plan.shards)
        blocks, remedy = options.kv_cache_memory_bytes // widest, "raise kv_cache_memory_bytes"
    else:
        taken: Counter[Hashable] = Counter()
        block: Counter[Hashable] = Counter()
        for place, shard in zip(places, plan.shards, strict=True):
            taken[place] += _weight_bytes(plan, shard) + _working_bytes(plan, shard)
            block[place] += block_bytes(plan, shard)
        blocks = min(
            _cache_bytes(plan, info, taken[place]) // block[place]
            for place, info in zip(places, memory, strict=True)
        )
        more = "GPUs" if plan.settings.device == "cuda" else "machines"
        remedy = f"raise gpu_memory_utilization, free some memory or add {more}"
    if blocks < (1 if options.max_model_len == AUTO_LENGTH else blocks_for(length)):
        raise SetupError(
            f"after the weights, the KV cache has room for {max(blocks, 0) * BLOCK_TOKENS} tokens, "
            f"but one sequence may have {length}; lower max_model_len, or {remedy}"
        )
    return min(blocks, options.max_num_seqs * blocks_for(length))


def context_length(plan: EnginePlan, blocks: int) -> int:
    """The most tokens in a sequence. Only with `auto` can the cache be what limits it."""
    return min(plan.settings.max_length, blocks * BLOCK_TOKENS)


def _cache_bytes(plan: EnginePlan, info: MemoryInfo, taken: int) -> int:
    share = plan.options.gpu_memory_utilization
    if plan.settings.device == "cuda":  # as in vLLM, a share of the GPU, for everything
        return min(int(info.total * (share or _GPU_UTILIZATION)), info.free) - taken
    return int((info.free - taken) * (share or _CPU_UTILIZATION))


def _element_bytes(dtype: str) -> int:
    return 4 if dtype == "float32" else 2


def block_bytes(plan: EnginePlan, shard: ModelShard) -> int:
    size = plan.settings.model.spec.head_size
    # The CPU kernels pad each value vector to a multiple of BLOCK_TOKENS (PANEL in ops.h).
    key_and_value = 2 * size + (-size % BLOCK_TOKENS if plan.settings.device == "cpu" else 0)
    numbers = len(shard.layers) * len(shard.kv_heads) * key_and_value * BLOCK_TOKENS
    return numbers * _element_bytes(plan.settings.cache_dtype)


def _weight_bytes(plan: EnginePlan, shard: ModelShard) -> int:
    settings, spec = plan.settings, plan.settings.model.spec
    tables = shard.is_first + shard.is_last
    tables = min(tables, 1) if spec.tied_embeddings else tables
    in_layers = shard.layer_weights(spec)
    in_tables = tables * len(shard.vocab) * spec.hidden_size
    numbers = in_layers + in_tables
    if settings.widened_dtype or not settings.quantization:
        return numbers * _element_bytes(settings.widened_dtype or settings.weight_dtype)
    if settings.quantize_to:
        bits = in_layers * BITS_PER_WEIGHT[settings.quantize_to]
        return int(bits + in_tables * BITS_PER_WEIGHT[TABLE_TYPE]) // 8
    whole = sum(map(spec.weights_of, range(spec.layers)))
    whole += (2 - spec.tied_embeddings) * spec.vocab_size * spec.hidden_size
    return settings.model.file_bytes * numbers // whole


def _working_bytes(plan: EnginePlan, shard: ModelShard) -> int:
    """What a rank needs on a GPU beside its weights and its cache."""
    settings, spec = plan.settings, plan.settings.model.spec
    if settings.device != "cuda":
        return 0
    element = _element_bytes(settings.weight_dtype)
    attention = (3 * len(shard.heads) + 2 * len(shard.kv_heads)) * spec.head_size
    row = 6 * spec.hidden_size * 4 + (attention + 3 * len(shard.mlp)) * element
    # Twice, because torch's allocator keeps blocks of sizes that no longer fit.
    step = 2 * settings.max_step_tokens * row
    step += shard.is_last * settings.logit_rows * spec.vocab_size * _BYTES_PER_LOGIT
    # A weight update needs room for one matrix at a time, and never during a step.
    matrix = max(len(shard.vocab), 2 * len(shard.mlp)) * spec.hidden_size * element
    peers = (not shard.is_first) + (len(plan.stages[0]) - 1 if shard.is_last else 1)
    return _GPU_OVERHEAD_BYTES + peers * _PEER_BYTES + max(step, matrix)
