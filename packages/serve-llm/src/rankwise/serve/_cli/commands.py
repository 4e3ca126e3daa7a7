"""`generate` and `serve`."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, Option

from rankwise.serve._cli.flags import with_engine_flags
from rankwise.serve._cli.server_flags import SERVER_FLAGS, api_options, listener_options
from rankwise.serve._config import EngineOptions
from rankwise.serve._frontend.input_processor import TokenizedRequest
from rankwise.serve._frontend.service import Service
from rankwise.serve._log import best_effort, make_stderr_never_block, make_streams_best_effort
from rankwise.serve._params import SamplingParams

ModelArgument = Annotated[
    str, Argument(help="A folder, a GGUF file, or a name on the Hugging Face hub.")
]


@contextlib.contextmanager
def running(service: Service, status_on_sigterm: int) -> Iterator[Service]:
    with contextlib.closing(service):
        # After the start, because Ray sets a handler of its own.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(status_on_sigterm))
        yield service


@with_engine_flags()
def generate(
    engine: EngineOptions,
    model: ModelArgument,
    prompt: Annotated[str, Argument(help="The text to continue.")],
    chat: Annotated[bool, Option("--chat", help="Send PROMPT as a user's chat message.")] = False,
    max_tokens: Annotated[int, Option(help="The most tokens to generate.")] = 64,
    temperature: Annotated[
        float | None, Option(help="0 picks the likeliest token. The default is the model's, or 1.")
    ] = None,
    top_p: Annotated[
        float | None, Option(help="Pick among the tokens that hold this much probability.")
    ] = None,
) -> None:
    """Continue PROMPT, and write the completion alone to standard output."""
    flags = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "seed": engine.seed,
    }
    given: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    sys.stderr = best_effort(sys.stderr)
    SamplingParams(**given)  # a bad value is reported before the model loads
    with running(Service(model, engine), 128 + signal.SIGTERM) as service:
        service.check_generates()
        messages = [{"role": "user", "content": prompt}]
        tokens = service.chat_tokens(messages, False, {}) if chat else service.tokens_of(prompt)
        params = SamplingParams(**service.sampling_defaults | given)
        request = TokenizedRequest(tokens, params, runs_to_limit=True)
        with contextlib.closing(service.stream(service.prepare([request]))) as deltas:
            for delta in deltas:
                print(delta.text, end="", flush=True)
        print(flush=True)


@with_engine_flags(SERVER_FLAGS, max_restarts=3)
def serve(engine: EngineOptions, model: ModelArgument, **flags: Any) -> None:
    """Serve MODEL through an OpenAI-compatible API.

    The flags of `vllm serve` that are not listed here are accepted with a warning if they have no
    meaning for Rankwise, and refused if they ask for something that it lacks.
    """
    from rankwise.serve._api import server  # FastAPI is slow to import, and only this needs it

    make_streams_best_effort()
    make_stderr_never_block()
    options, listening = api_options(model, flags), listener_options(flags)
    has_engine_process = not flags["disable_frontend_multiprocessing"]
    # The port comes first, so that a busy one is reported before the model loads.
    with (
        server.listen(flags["host"], flags["port"], listening) as listener,
        running(Service(model, engine, has_engine_process, options.lora_modules), 0) as service,
    ):
        server.serve(service, listener, options, listening, flags["shutdown_timeout"])
