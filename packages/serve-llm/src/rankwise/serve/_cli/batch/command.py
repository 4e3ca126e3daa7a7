"""The flags of `rankwise run-batch`."""

import contextlib
import dataclasses
import signal
import sys
from typing import Annotated, Any

from typer import Exit, Option

from rankwise.comm import SetupError
from rankwise.serve._cli.batch.files import ResultFile, input_lines
from rankwise.serve._cli.commands import running
from rankwise.serve._cli.flags import with_engine_flags
from rankwise.serve._cli.server_flags import SERVER_FLAGS, api_options
from rankwise.serve._cli.terminal import tell
from rankwise.serve._config import EngineOptions
from rankwise.serve._frontend.service import Service
from rankwise.serve._log import make_streams_best_effort

_Ignored = Annotated[str | None, Option(hidden=True)]  # so that vLLM's lines work
_ABOUT_ANSWERS = (
    *("served_model_name", "enable_auto_tool_choice", "tool_call_parser", "strict_requests"),
    *("default_chat_template_kwargs", "exclude_tools_when_tool_choice_none"),
    *("return_tokens_as_token_ids", "lora_modules"),
)


@with_engine_flags({name: SERVER_FLAGS[name] for name in _ABOUT_ANSWERS}, max_restarts=3)
def run_batch(
    engine: EngineOptions,
    input_file: Annotated[str, Option("--input-file", "-i", help="A request on each line.")],
    output_file: Annotated[str, Option("--output-file", "-o", help="Gets a result for each.")],
    model: Annotated[str, Option(help="A folder, or a name on the Hugging Face hub.")],
    max_inflight: Annotated[
        int | None,
        Option(min=1, help="Requests under way at once. The default is twice --max-num-seqs."),
    ] = None,
    enable_metrics: Annotated[bool, Option("--enable-metrics", hidden=True)] = False,
    host: _Ignored = None,
    port: _Ignored = None,
    url: _Ignored = None,
    output_tmp_dir: _Ignored = None,
    **flags: Any,
) -> None:
    """Answer a file of requests in OpenAI's batch format, with no server."""
    from rankwise.serve._cli.batch.runner import answer_all  # FastAPI is slow to import
    from rankwise.serve._cli.signals import run_until_signal

    make_streams_best_effort()
    if enable_metrics:
        raise SetupError("Rankwise has no metrics port for batches; leave out --enable-metrics")
    ignored = {"--host": host, "--port": port, "--url": url, "--output-tmp-dir": output_tmp_dir}
    for flag in (flag for flag, value in ignored.items() if value is not None):
        tell(f"{flag} is ignored: a batch opens no port, and uploads nothing")
    defaults = {name: default for name, (_, default) in SERVER_FLAGS.items()}
    options = dataclasses.replace(
        api_options(model, defaults | flags),
        api_keys=[],  # the environment may have one
        max_queued_seqs=sys.maxsize,  # --max-inflight is the limit
        updates_adapters=False,
        logs_requests=False,
        logs_stats=False,
    )
    with (
        input_lines(input_file) as lines,
        contextlib.closing(ResultFile(output_file, input_file)) as out,
        running(
            Service(model, engine, True, options.lora_modules), 128 + signal.SIGTERM
        ) as service,
    ):
        most, status = max_inflight or 2 * engine.max_num_seqs, None
        try:
            status = run_until_signal(answer_all(service, options, lines, out, most))
        finally:
            early = "" if status == 0 else "Stopped early, so the unfinished lines have no result. "
            tell(f"{early}{output_file}: {out.succeeded} succeeded, {out.failed} failed.")
    raise Exit(status or int(not out.succeeded))
