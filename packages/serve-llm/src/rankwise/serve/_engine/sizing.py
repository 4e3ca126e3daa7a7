"""From the options and the model to the sizes that the engine and the workers run with."""

import os
from dataclasses import dataclass, field, replace

from rankwise.comm import SetupError
from rankwise.serve._config import AUTO_LENGTH, DTYPES, QUANTIZATIONS, EngineOptions
from rankwise.serve._engine.placement import ReplicaPlace
from rankwise.serve._models.loaders.checkpoint import Checksums
from rankwise.serve._models.loaders.model_info import ModelInfo
from rankwise.serve._models.loaders.quantizer import BITS_PER_WEIGHT
from rankwise.serve._models.sharding import ModelShard, shards
from rankwise.serve._speculative_config import SpeculativeConfig, speculative_config
from rankwise.serve._worker.settings import Device, WorkerSettings

# Enough for the kernels to reach their full rate, and few enough that streams don't stall for long.
_CPU_CHUNK_TOKENS, _GPU_CHUNK_TOKENS = 512, 2048


@dataclass(frozen=True)
class EnginePlan:
    """All that an engine needs to start."""

    options: EngineOptions
    settings: WorkerSettings
    stages: list[list[ModelShard]]
    speculation: SpeculativeConfig | None = None
    draft: "EnginePlan | None" = None  # of the draft model, which `draft_shard`'s rank holds whole
    # By rank, of the weights that the first workers loaded. Restarted workers must match.
    checksums: dict[int, Checksums] = field(default_factory=dict, compare=False)
    replica: ReplicaPlace | None = None  # if there are several, once their workers have started

    @property
    def shards(self) -> list[ModelShard]:
        """By rank."""
        return [shard for stage in self.stages for shard in stage]

    @property
    def draft_shard(self) -> ModelShard:
        """That of the rank that samples, so that drafting can follow at once."""
        return self.stages[-1][0]


def make_plan(
    options: EngineOptions, model: ModelInfo, draft_model: ModelInfo | None = None
) -> EnginePlan:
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
        adapter_slots=options.max_loras if options.enable_lora else 0,
        adapter_rank=options.lora_rank if options.enable_lora else 0,
    )
    speculation, draft = _speculation(options, settings), None
    if speculation is not None and draft_model is not None:
        draft = _draft_plan(options, settings, speculation, draft_model)
    return EnginePlan(options, settings, stages, speculation, draft)


def _speculation(options: EngineOptions, settings: WorkerSettings) -> SpeculativeConfig | None:
    """It is on unasked only with the native kernels, where it can't change a bit."""
    default = speculative_config({"method": "ngram"}) if settings.is_native else None
    config = options.speculation or default
    return config if config and config.method != "none" and settings.model.spec.has_head else None


def _draft_plan(
    options: EngineOptions, served: WorkerSettings, config: SpeculativeConfig, model: ModelInfo
) -> EnginePlan:
    spec = model.spec
    lengths = served.max_length, spec.max_positions, spec.long_rope_after, config.max_model_len
    # Its precision changes no answer, and half the bytes make it nearly twice as fast.
    fastest = "q8_0" if served.is_native and not model.quantization else None
    try:
        own = EngineOptions(
            device=options.device,
            dtype=options.dtype,
            quantization=config.quantization or fastest,
            enforce_eager=options.enforce_eager,
            max_model_len=min(filter(None, lengths)),
            max_num_seqs=options.max_num_seqs,
            max_num_batched_tokens=served.max_step_tokens,
            load_format=options.load_format,
        )
        return replace(make_plan(own, model), speculation=None)
    except SetupError as error:
        raise SetupError(f"the draft model in --speculative-config: {error}") from None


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
