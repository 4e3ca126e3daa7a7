"""The engine's options as command-line flags, which `generate` and `serve` share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from rankwise.serve._config import EngineOptions

Command = Callable[..., None]

_ENGINE_HELP = {
    "tensor_parallel_size": "Ranks that share each layer.",
    "pipeline_parallel_size": "Stages that the layers are split into.",
    "distributed_executor_backend": "mp or ray. The default is ray if RAY_ADDRESS is set.",
    "device": "auto, cpu or cuda. auto takes GPUs if there are any.",
    "dtype": "How weights and KV cache are stored: auto, float16, bfloat16 or float32.",
    "enforce_eager": "On a GPU, no CUDA graphs. On the CPU, plain PyTorch ops.",
    "enable_chunked_prefill": "Spread long prompts over several steps.",
    "enable_prefix_caching": "Reuse the keys and values of a prompt's start.",
    "max_model_len": "The context, in tokens. The default is the model's.",
    "max_num_seqs": "Sequences that run at once.",
    "max_num_batched_tokens": "Tokens in one step: 512, 2048 on a GPU, or unchunked the context.",
    "block_size": "Tokens in a block of the KV cache. Only 32 is supported.",
    "gpu_memory_utilization": "The share of each GPU to use (0.9) or, on the CPU, the KV cache's "
    "share of the memory that the weights leave free (0.5).",
    "kv_cache_memory_bytes": "The size of a worker's KV cache, in place of that share.",
    "max_restarts": "How often in ten minutes lost workers are replaced.",
    "worker_timeout": "Seconds after which a silent worker counts as dead.",
    "seed": "Makes sampling repeatable.",
    "revision": "A branch, tag or commit on the hub.",
    "load_format": "auto or safetensors; dummy makes up weights, for benchmarks.",
    "tokenizer": "A folder or hub name, in place of the model's own tokenizer.",
    "chat_template": "A Jinja file or text, in place of the model's own template.",
    "generation_config": "Sampling defaults: auto (the model's), vllm (none), or a folder's.",
    "trust_remote_code": "Let the model's folder run its own config and tokenizer code.",
    "reasoning_parser": "For models that think between <think> tags, such as qwen3.",
}
_FLAG_NAMES = {
    "tensor_parallel_size": ("--tensor-parallel-size", "-tp"),
    "pipeline_parallel_size": ("--pipeline-parallel-size", "-pp"),
}


def with_engine_flags(**defaults: Any) -> Callable[[Command], Command]:
    """Shows typer one flag for each field of EngineOptions, in place of the parameter `engine`."""
    flags = [
        inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=defaults.get(field.name, field.default),
            annotation=Annotated[field.type, _engine_option(field.name)],
        )
        for field in dataclasses.fields(EngineOptions)
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            engine = EngineOptions(**{flag.name: values.pop(flag.name) for flag in flags})
            command(engine=engine, **values)

        _, *own = inspect.signature(command).parameters.values()
        run.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in (*own, *flags)}
        return run

    return decorate


def _engine_option(name: str) -> Any:
    return Option(*_FLAG_NAMES.get(name, ()), help=_ENGINE_HELP[name], rich_help_panel="Engine")
