"""The flags of `rankwise run-batch`."""

import contextlib
import signal
import sys
from typing import Annotated

from typer import Exit, Option

from rankwise.comm import SetupError
from rankwise.serve._api.options import ApiOptions
from rankwise.serve._cli.batch.files import ResultFile, input_lines
from rankwise.serve._cli.commands import _running
from rankwise.serve._cli.flags import with_engine_flags
from rankwise.serve._cli.terminal import tell
from rankwise.serve._config import EngineOptions
from rankwise.serve._frontend.service import Service
from rankwise.serve._log import make_streams_best_effort


@with_engine_flags(max_restarts=3)
def run_batch(
    engine: EngineOptions,
    input_file: Annotated[str, Option("--input-file", "-i", help="A request on each line.")],
    output_file: Annotated[str, Option("--output-file", "-o", help="Gets a result for each.")],
    model: Annotated[str, Option(help="A folder, or a name on the Hugging Face hub.")],
    served_model_name: Annotated[
        list[str] | None, Option(help="What the requests call the model. Can be repeated.")
    ] = None,
    enable_auto_tool_choice: Annotated[
        bool, Option("--enable-auto-tool-choice", help="Let the model decide to call tools.")
    ] = False,
    tool_call_parser: Annotated[str | None, Option(help="How the model writes calls.")] = None,
    strict_requests: Annotated[
        bool, Option("--strict-requests", help="Fail a request that has an unknown field.")
    ] = False,
    max_inflight: Annotated[
        int | None,
        Option(min=1, help="Requests under way at once. The default is twice --max-num-seqs."),
    ] = None,
) -> None:
    """Answer a file of requests in OpenAI's batch format, with no server."""
    from rankwise.serve._cli.batch.runner import answer_all  # FastAPI is slow to import
    from rankwise.serve._cli.signals import run_until_signal

    make_streams_best_effort()
    if enable_auto_tool_choice != (tool_call_parser is not None):
        raise SetupError("--enable-auto-tool-choice and --tool-call-parser go together; give both")
    options = ApiOptions(
        root=model,
        names=served_model_name or [model],
        tool_call_parser=tool_call_parser,
        max_queued_seqs=sys.maxsize,  # --max-inflight is the limit
        strict_requests=strict_requests,
        logs_requests=False,
        logs_stats=False,
    )
    with (
        input_lines(input_file) as lines,
        contextlib.closing(ResultFile(output_file, input_file)) as out,
        _running(Service(model, engine, engine_process=True), 128 + signal.SIGTERM) as service,
    ):
        most, status = max_inflight or 2 * engine.max_num_seqs, None
        try:
            status = run_until_signal(answer_all(service, options, lines, out, most))
        finally:
            early = "" if status == 0 else "Stopped early, so the unfinished lines have no result. "
            tell(f"{early}{output_file}: {out.succeeded} succeeded, {out.failed} failed.")
    raise Exit(status or int(not out.succeeded))
