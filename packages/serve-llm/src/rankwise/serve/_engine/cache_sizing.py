"""How many blocks the KV cache gets, from the memory that the weights leave."""

from collections.abc import Hashable, Iterable, Sequence, Sized
from typing import NamedTuple

from rankwise.comm import SetupError
from rankwise.comm.runtime.platform import MemoryInfo
from rankwise.serve._config import AUTO_LENGTH
from rankwise.serve._engine.kv_cache import PoolShape, most_window_blocks
from rankwise.serve._engine.sizing import EnginePlan
from rankwise.serve._models.loaders.quantizer import BITS_PER_WEIGHT, TABLE_TYPE
from rankwise.serve._models.sharding import ModelShard
from rankwise.serve._step import BLOCK_TOKENS, blocks_for

_CPU_UTILIZATION, _GPU_UTILIZATION = 0.5, 0.9
# On a GPU, for each process: its CUDA context, kernels, graphs, and cuBLAS's and NCCL's buffers.
_GPU_OVERHEAD_BYTES = 3 * 2**29
# For each peer that it sends to or receives from, since each has an NCCL communicator.
_PEER_BYTES = 2**28
# What sampling holds at its peak, most of it while top-p sorts.
_BYTES_PER_LOGIT = 64


class CacheSize(NamedTuple):
    blocks: int
    window_blocks: int = 0  # for the layers that slide, if there are others too


class _Budget(NamedTuple):
    """The bytes that one machine, GPU or rank has for the cache, and what a block costs there."""

    size: int
    full: int  # in the layers that don't slide
    sliding: int


def cache_size(
    plan: EnginePlan, places: Sequence[Hashable], memory: Sequence[MemoryInfo]
) -> CacheSize:
    """Given each rank's machine or GPU, and its memory before loading.

    With the ranks of several replicas, one after another, it is the size for each of them.
    """
    options, length = plan.options, plan.settings.max_length
    if options.kv_cache_memory_bytes is not None:
        budgets = [_budget(plan, options.kv_cache_memory_bytes, [shard]) for shard in plan.shards]
        remedy = "raise kv_cache_memory_bytes"
    else:
        budgets, ranks = [], plan.shards * (len(places) // len(plan.shards))
        for place, info in zip(places, memory, strict=True):
            shards = [x for x, at in zip(ranks, places, strict=True) if at == place]
            uses = _weight_bytes, _adapter_bytes, _working_bytes, _draft_bytes
            taken = sum(use(plan, shard) for use in uses for shard in shards)
            budgets.append(_budget(plan, _cache_bytes(plan, info, taken), shards))
        more = "GPUs" if plan.settings.device == "cuda" else "machines"
        fewer = "lower data_parallel_size, " if len(places) > len(plan.shards) else ""
        remedy = f"{fewer}raise gpu_memory_utilization, free some memory or add {more}"
    size = _share_out(plan, budgets)
    if (room := context_length(plan, size)) < (
        1 if options.max_model_len == AUTO_LENGTH else length
    ):
        raise SetupError(
            f"after the weights, the KV cache has room for {max(room, 0)} tokens, "
            f"but one sequence may have {length}; lower max_model_len, or {remedy}"
        )
    return size


def _budget(plan: EnginePlan, size: int, shards: Sequence[ModelShard]) -> _Budget:
    sliding = sum(block_bytes(plan, shard, _windows(plan, shard.layers)) for shard in shards)
    full = sum(block_bytes(plan, shard) for shard in shards) - sliding
    if plan.draft is None or plan.draft_shard not in shards:
        return _Budget(size, full, sliding)
    # The draft model gets as many blocks as the first pool.
    draft, layers = block_bytes(plan.draft, plan.draft.shards[0]), plan.settings.model.spec.layers
    draft *= shards.count(plan.draft_shard)
    if len(_windows(plan, range(layers))) == layers:
        return _Budget(size, full, sliding + draft)
    return _Budget(size, full + draft, sliding)


def _share_out(plan: EnginePlan, budgets: Sequence[_Budget]) -> CacheSize:
    """Both kinds of layer get the same count, as short sequences need. Those that slide get fewer
    if they can't use so many, or if the longest sequence would not fit otherwise."""
    sequences, longest = plan.options.max_num_seqs, blocks_for(plan.settings.max_length)
    equal = min(each.size // (each.full + each.sliding) for each in budgets)
    if not any(each.sliding for each in budgets):
        return CacheSize(min(equal, sequences * longest))
    least = _least_window_blocks(plan)
    if not any(each.full for each in budgets):
        return CacheSize(min(equal, sequences * least))
    beside_longest = min((x.size - longest * x.full) // x.sliding for x in budgets if x.sliding)
    sliding = min(equal, sequences * least, max(least, beside_longest))
    full = min((x.size - sliding * x.sliding) // x.full for x in budgets if x.full)
    return CacheSize(min(full, sequences * longest), sliding) if sliding > 0 else CacheSize(0)


def _windows(plan: EnginePlan, layers: Iterable[int]) -> dict[int, int]:
    """Of those among `layers` that slide."""
    spec, length = plan.settings.model.spec, plan.settings.max_length
    return {layer: window for layer in layers if (window := spec.window_of(layer, length)) < length}


def _widest_window(plan: EnginePlan) -> int | None:
    return max(_windows(plan, range(plan.settings.model.spec.layers)).values(), default=None)


def _least_window_blocks(plan: EnginePlan) -> int:
    length = plan.settings.max_length
    return most_window_blocks(_widest_window(plan) or length, plan.settings.max_step_tokens, length)


def pool_shapes(plan: EnginePlan, size: CacheSize) -> list[PoolShape]:
    """In the order of a chunk's `blocks` and `window_blocks`."""
    window = _widest_window(plan)
    if size.window_blocks:
        return [PoolShape(size.blocks), PoolShape(size.window_blocks, window)]
    return [PoolShape(size.blocks, window)]


def context_length(plan: EnginePlan, size: CacheSize) -> int:
    """The most tokens in a sequence. Only with `auto` can the cache be what limits it."""
    enough = _least_window_blocks(plan)
    limiting = (x for x in pool_shapes(plan, size) if x.window is None or x.blocks < enough)
    return min([plan.settings.max_length, *(pool.blocks * BLOCK_TOKENS for pool in limiting)])


def total_bytes(plan: EnginePlan, size: CacheSize, shards: Sequence[ModelShard] = ()) -> int:
    """In all ranks, or in those with `shards`."""
    costs = _budget(plan, 0, shards or plan.shards)
    return size.blocks * costs.full + (size.window_blocks or size.blocks) * costs.sliding


def _cache_bytes(plan: EnginePlan, info: MemoryInfo, taken: int) -> int:
    share = plan.options.gpu_memory_utilization
    if plan.settings.device == "cuda":  # as in vLLM, a share of the GPU, for everything
        return min(int(info.total * (share or _GPU_UTILIZATION)), info.free) - taken
    return int((info.free - taken) * (share or _CPU_UTILIZATION))


def _element_bytes(dtype: str) -> int:
    return 4 if dtype == "float32" else 2


def block_bytes(plan: EnginePlan, shard: ModelShard, layers: Sized | None = None) -> int:
    """In all of the shard's layers, or in some."""
    size = plan.settings.model.spec.head_size
    # The CPU kernels pad each value vector to a multiple of BLOCK_TOKENS (PANEL in ops.h).
    key_and_value = 2 * size + (-size % BLOCK_TOKENS if plan.settings.device == "cpu" else 0)
    count = len(shard.layers if layers is None else layers)
    numbers = count * len(shard.kv_heads) * key_and_value * BLOCK_TOKENS
    return numbers * _element_bytes(plan.settings.cache_dtype)


def _weight_bytes(plan: EnginePlan, shard: ModelShard) -> int:
    settings, spec = plan.settings, plan.settings.model.spec
    tables = shard.is_first + shard.is_last
    tables = min(tables, 1) if spec.tied_embeddings else tables
    in_layers = shard.layer_weights(spec)
    in_tables = tables * len(shard.vocab) * spec.hidden_size
    numbers = in_layers + in_tables
    if not (settings.is_native and settings.quantization):
        return numbers * _element_bytes(settings.widened_dtype or settings.weight_dtype)
    if settings.quantize_to:
        bits = in_layers * BITS_PER_WEIGHT[settings.quantize_to]
        return int(bits + in_tables * BITS_PER_WEIGHT[TABLE_TYPE]) // 8
    whole = sum(map(spec.weights_of, range(spec.layers)))
    whole += (2 - spec.tied_embeddings) * spec.vocab_size * spec.hidden_size
    return settings.model.file_bytes * numbers // whole


def _draft_bytes(plan: EnginePlan, shard: ModelShard) -> int:
    if plan.draft is None or shard != plan.draft_shard:
        return 0
    return sum(use(plan.draft, *plan.draft.shards) for use in (_weight_bytes, _working_bytes))


def _adapter_bytes(plan: EnginePlan, shard: ModelShard) -> int:
    """With every slot full, at the highest rank. A GPU takes that much at the start."""
    settings, spec = plan.settings, plan.settings.model.spec
    attention = 2 * (len(shard.heads) + len(shard.kv_heads)) * spec.head_size + 4 * spec.hidden_size
    mlp = (2 + spec.gated_mlp) * (len(shard.mlp) + spec.hidden_size)
    sides = sum(attention + (0 if spec.experts_of(layer) else mlp) for layer in shard.layers)
    numbers = settings.adapter_slots * settings.adapter_rank * sides
    return numbers * _element_bytes(settings.widened_dtype or settings.weight_dtype)


def _working_bytes(plan: EnginePlan, shard: ModelShard) -> int:
    """What a rank needs on a GPU beside its weights and its cache."""
    settings, spec = plan.settings, plan.settings.model.spec
    if settings.device != "cuda":
        return 0
    element = _element_bytes(settings.weight_dtype)
    attention = (3 * len(shard.heads) + 2 * len(shard.kv_heads)) * spec.head_size
    row = 6 * spec.hidden_size * 4 + (attention + 3 * len(shard.mlp)) * element
    if experts := spec.experts:
        row += experts.per_token * (len(shard.expert_mlp) * element + 4 * spec.hidden_size)
        row += len(shard.shared_mlp) * element
    # Twice, because torch's allocator keeps blocks of sizes that no longer fit.
    step = 2 * settings.max_step_tokens * row
    step += shard.is_last * settings.logit_rows * spec.vocab_size * _BYTES_PER_LOGIT
    # A weight update needs room for one matrix at a time, and never during a step.
    matrix = max(len(shard.vocab), 2 * len(shard.mlp)) * spec.hidden_size * element
    peers = (not shard.is_first) + (len(plan.stages[0]) - 1 if shard.is_last else 1)
    rotations = 2 * settings.max_length * spec.head_size * 4  # no model has more tables
    return _GPU_OVERHEAD_BYTES + peers * _PEER_BYTES + rotations + max(step, matrix)
