"""`rankwise generate` and `rankwise serve`."""

import contextlib
import dataclasses
import functools
import inspect
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Annotated, Any

from typer import Argument, Option

from rankwise.serve._config import EngineOptions
from rankwise.serve._engine.service import Service
from rankwise.serve._errors import SetupError
from rankwise.serve._params import SamplingParams

Model = Annotated[str, Argument(help="A folder, or a name on the Hugging Face hub.")]

# Each field of EngineOptions: its help, then its flags if they aren't the obvious ones.
_ENGINE_FLAGS = {
    "tensor_parallel_size": ("Ranks that share each layer.", "--tensor-parallel-size", "-tp"),
    "pipeline_parallel_size": (
        "Stages that the layers are dealt to.",
        "--pipeline-parallel-size",
        "-pp",
    ),
    "distributed_executor_backend": ("mp or ray. The default is ray if RAY_ADDRESS is set.",),
    "dtype": ("How weights and KV cache are stored: auto, float16, bfloat16 or float32.",),
    "enforce_eager": ("Use plain PyTorch ops, not the native kernels.",),
    "enable_chunked_prefill": ("Spread long prompts over several steps.",),
    "max_model_len": ("The context, in tokens. The default is the model's.",),
    "max_num_seqs": ("Sequences that run at once.",),
    "max_num_batched_tokens": (
        "Tokens in one step. The default is 512, or unchunked the context.",
    ),
    "kv_cache_memory_bytes": ("The most memory that a worker's KV cache may grow to.",),
    "revision": ("A branch, tag or commit on the hub.",),
    "trust_remote_code": ("Let the model's folder run its own tokenizer code.",),
}


def _with_engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer one flag for each field, in place of the parameter `engine`."""
    flags = [
        inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=field.default,
            annotation=Annotated[field.type, Option(*names, help=text, rich_help_panel="Engine")],
        )
        for field in dataclasses.fields(EngineOptions)
        for text, *names in [_ENGINE_FLAGS[field.name]]
    ]
    own = [each for each in inspect.signature(command).parameters.values() if each.name != "engine"]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        engine = EngineOptions(**{flag.name: values.pop(flag.name) for flag in flags})
        command(engine=engine, **values)

    run.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in (*own, *flags)}
    return run


@contextlib.contextmanager
def _loaded(model: str, engine: EngineOptions, status_on_sigterm: int) -> Iterator[Service]:
    with contextlib.closing(Service(model, engine)) as service:
        # After the start, because Ray sets a handler of its own.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(status_on_sigterm))
        yield service


@_with_engine_flags
def generate(
    engine: EngineOptions,
    model: Model,
    prompt: Annotated[str, Argument(help="The text to continue.")],
    chat: Annotated[bool, Option("--chat", help="Send PROMPT as a user's chat message.")] = False,
    max_tokens: Annotated[int, Option(help="The most tokens to generate.")] = 64,
    temperature: Annotated[float, Option(help="0 always picks the likeliest token.")] = 1.0,
    top_p: Annotated[
        float, Option(help="Pick among the tokens that hold this much probability.")
    ] = 1.0,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
) -> None:
    """Continue PROMPT, and write the completion alone to standard output."""
    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed)
    with _loaded(model, engine, 128 + signal.SIGTERM) as service:
        message = {"role": "user", "content": prompt}
        tokens = service.tokenizer.encode_chat([message]) if chat else service.tokens_of(prompt)
        with contextlib.closing(service.stream([(tokens, params)])) as deltas:
            for delta in deltas:
                print(delta.text, end="", flush=True)
        print(flush=True)


@_with_engine_flags
def serve(
    engine: EngineOptions,
    model: Model,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="RANKWISE_API_KEY", help="Needed for every route but /health.")
    ] = None,
    served_model_name: Annotated[str | None, Option(help="What clients call the model.")] = None,
) -> None:
    """Serve MODEL through an OpenAI-compatible API."""
    from rankwise.serve._api import server  # FastAPI is slow to import, and only this needs it

    if api_key == "":
        raise SetupError("--api-key is empty; give a key, or leave the flag out")
    # The port comes first, so that a busy one is reported before the model loads.
    with server.listen(host, port) as listener, _loaded(model, engine, 0) as service:
        server.serve(service, listener, model, served_model_name or model, api_key)
