"""The commands, and the flags that only one of them has."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument, Option

from rankwise.comm import SetupError
from rankwise.serve._api.options import ApiOptions, ListenerOptions
from rankwise.serve._cli.flags import with_engine_flags
from rankwise.serve._config import EngineOptions
from rankwise.serve._frontend.input_processor import TokenizedRequest
from rankwise.serve._frontend.service import Service
from rankwise.serve._log import best_effort, make_streams_best_effort
from rankwise.serve._params import SamplingParams

ModelArgument = Annotated[str, Argument(help="A folder, or a name on the Hugging Face hub.")]


@contextlib.contextmanager
def _running(service: Service, status_on_sigterm: int) -> Iterator[Service]:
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
    with _running(Service(model, engine), 128 + signal.SIGTERM) as service:
        messages = [{"role": "user", "content": prompt}]
        tokens = service.chat_tokens(messages, False, {}) if chat else service.tokens_of(prompt)
        request = TokenizedRequest(tokens, SamplingParams(**service.sampling_defaults | given))
        with contextlib.closing(service.stream(service.prepare([request]))) as deltas:
            for delta in deltas:
                print(delta.text, end="", flush=True)
        print(flush=True)


@with_engine_flags(max_restarts=3)
def serve(
    engine: EngineOptions,
    model: ModelArgument,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        str | None,
        Option(
            envvar=["RANKWISE_API_KEY", "VLLM_API_KEY"], help="Needed for every route but /health."
        ),
    ] = None,
    weights_key: Annotated[
        str | None,
        Option(envvar="RANKWISE_WEIGHTS_KEY", help="Turns on comm.push_weights, with this key."),
    ] = None,
    served_model_name: Annotated[
        list[str] | None, Option(help="What clients call the model. Can be repeated.")
    ] = None,
    enable_auto_tool_choice: Annotated[
        bool, Option("--enable-auto-tool-choice", help="Let the model decide to call tools.")
    ] = False,
    tool_call_parser: Annotated[
        str | None, Option(help="How the model writes calls: hermes or llama3_json.")
    ] = None,
    max_queued_seqs: Annotated[
        int, Option(min=1, help="Sequences, running or waiting, past which requests get 429.")
    ] = 4096,
    shutdown_timeout: Annotated[
        int, Option(min=0, help="Seconds that open requests get after SIGTERM or Ctrl-C.")
    ] = 7,
    disable_frontend_multiprocessing: Annotated[
        bool,
        Option("--disable-frontend-multiprocessing", help="Run the engine in the HTTP process."),
    ] = False,
) -> None:
    """Serve MODEL through an OpenAI-compatible API."""
    from rankwise.serve._api import server  # FastAPI is slow to import, and only this needs it

    make_streams_best_effort()
    if enable_auto_tool_choice != (tool_call_parser is not None):
        raise SetupError("--enable-auto-tool-choice and --tool-call-parser go together; give both")
    options = ApiOptions(
        root=model,
        names=served_model_name or [model],
        api_keys=[] if api_key is None else [api_key],
        weights_key=weights_key,
        tool_call_parser=tool_call_parser,
        max_queued_seqs=max_queued_seqs,
    )
    # The port comes first, so that a busy one is reported before the model loads.
    with (
        server.listen(host, port, ListenerOptions()) as listener,
        _running(Service(model, engine, not disable_frontend_multiprocessing), 0) as service,
    ):
        server.serve(service, listener, options, ListenerOptions(), shutdown_timeout)
