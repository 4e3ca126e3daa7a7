"""The engine's options as command-line flags, which `generate` and `serve` share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from typer import Option

from rankwise.serve._cli.vllm_command import VllmCommand
from rankwise.serve._config import OBJECTS, SIZES, EngineOptions, engine_options

Command = Callable[..., None]

_ENGINE_HELP = {
    "tensor_parallel_size": "Ranks that share each layer.",
    "pipeline_parallel_size": "Stages that the layers are split into.",
    "data_parallel_size": "Replicas: whole engines, each with that layout, behind one address.",
    "enable_expert_parallel": "Deal whole experts out to a stage's ranks, and don't split each.",
    "distributed_executor_backend": "mp or ray. The default is ray if RAY_ADDRESS is set.",
    "device": "auto, cpu or cuda. auto takes GPUs if there are any.",
    "dtype": "How weights and KV cache are stored: auto, float16, bfloat16 or float32.",
    "quantization": "q8_0 or q4_0 quantises the weights as they load, which makes a CPU two or "
    "three times as fast. A GGUF, AWQ, GPTQ, compressed-tensors or FP8 model needs no flag.",
    "speculative_config": 'Guesses tokens, to check several in a step: {"method": "ngram"}, '
    '{"model": A_SMALLER_MODEL} or {"method": "none"}.',
    "enable_lora": "Let requests choose a LoRA adapter.",
    "max_loras": "Adapters that run at once. Requests on others wait their turn.",
    "max_lora_rank": "The highest rank of an adapter. The default is 64, or the highest of those "
    "given at the start.",
    "runner": "auto, generate or pooling. pooling serves embeddings, from any model.",
    "pooler_config": "pooling_type (LAST or MEAN), normalize and dimensions, in place of what the "
    "model's sentence-transformers files say.",
    "enforce_eager": "On a GPU, no CUDA graphs. On the CPU, plain PyTorch ops.",
    "enable_chunked_prefill": "Spread long prompts over several steps.",
    "enable_prefix_caching": "Reuse the keys and values of a prompt's start.",
    "max_model_len": "The context, in tokens, such as 4000, 4k or 4K (4096). The default is the "
    "model's; auto is as much of that as the KV cache holds.",
    "max_num_seqs": "Sequences that run at once.",
    "max_num_batched_tokens": "Tokens in one step: 512, 2048 on a GPU, or unchunked the context.",
    "block_size": "Tokens in a block of the KV cache. It is always 32.",
    "gpu_memory_utilization": "The share of each GPU to use (0.9) or, on the CPU, the KV cache's "
    "share of the memory that the weights leave free (0.5).",
    "kv_cache_memory_bytes": "The size of a worker's KV cache, such as 1G, in place of that share.",
    "max_restarts": "How often in ten minutes lost workers are replaced.",
    "worker_timeout": "Seconds after which a silent worker counts as dead.",
    "seed": "Makes sampling repeatable.",
    "revision": "A branch, tag or commit on the hub.",
    "download_dir": "Where files from the hub are kept, in place of its own cache.",
    "hf_token": "For gated models. The default is HF_TOKEN, or the saved login.",
    "hf_overrides": "Settings in place of those in the model's config.json.",
    "load_format": "auto, safetensors or gguf; dummy makes up weights, for benchmarks.",
    "tokenizer": "A folder or hub name, in place of the model's own tokenizer.",
    "tokenizer_revision": "A branch, tag or commit for the tokenizer.",
    "chat_template": "A Jinja file or text, in place of the model's own template.",
    "generation_config": "Sampling defaults: auto (the model's), vllm (none), or a folder's.",
    "override_generation_config": "Sampling defaults that win over those.",
    "trust_remote_code": "Let the model's folder run its own config and tokenizer code.",
    "reasoning_parser": "For models that think between <think> tags, such as qwen3.",
}
_FLAG_NAMES = {
    "tensor_parallel_size": ("--tensor-parallel-size", "-tp"),
    "pipeline_parallel_size": ("--pipeline-parallel-size", "-pp"),
    "data_parallel_size": ("--data-parallel-size", "-dp"),
    "speculative_config": ("--speculative-config", "-sc"),
    "enable_expert_parallel": ("--enable-expert-parallel/--no-enable-expert-parallel", "-ep"),
    "quantization": ("--quantization", "-q"),
}
_METAVARS = {**dict.fromkeys(SIZES, "SIZE"), **dict.fromkeys(OBJECTS, "JSON")}
# Only for the help: `VllmCommand` has read the file before typer sees the line.
_CONFIG = Annotated[
    str | None, Option(metavar="FILE", help="Flags in YAML. Those on the command line win.")
]


def with_engine_flags(
    more: Mapping[str, tuple[Any, Any]] | None = None, /, **defaults: Any
) -> Callable[[Command], Command]:
    """Shows typer one flag for each field of EngineOptions, in place of the parameter `engine`.

    `more` has the annotation and default of each flag that the command takes as `**flags`.
    """
    engine_flags = {
        field.name: (_annotation(field), defaults.get(field.name, field.default))
        for field in dataclasses.fields(EngineOptions)
    }
    every = {"config": (_CONFIG, None), **(more or {}), **engine_flags}
    flags = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)
        for name, (kind, default) in every.items()
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(config: str | None = None, **values: Any) -> None:
            engine = engine_options({name: values.pop(name) for name in engine_flags})
            command(engine=engine, **values)

        _, *own = inspect.signature(command).parameters.values()
        shown = [*(each for each in own if each.kind != each.VAR_KEYWORD), *flags]
        run.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in shown}
        run.command_class = VllmCommand  # type: ignore[attr-defined]
        return run

    return decorate


def _annotation(field: dataclasses.Field[Any]) -> Any:
    metavar, names = _METAVARS.get(field.name), _FLAG_NAMES.get(field.name, ())
    option = Option(*names, help=_ENGINE_HELP[field.name], metavar=metavar)
    return Annotated[str | None if metavar else field.type, option]
