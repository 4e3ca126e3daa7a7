"""The flags of `rankwise run-batch`."""

import contextlib
import signal
import sys
from typing import Annotated

from typer import Exit, Option

from rankwise.comm import SetupError
from rankwise.serve._api.options import ApiOptions
from rankwise.serve._cli.batch.files import ResultFile, input_lines
from rankwise.serve._cli.benchmark.arguments import json_flag
from rankwise.serve._cli.commands import _running
from rankwise.serve._cli.flags import with_engine_flags
from rankwise.serve._cli.terminal import tell
from rankwise.serve._config import EngineOptions
from rankwise.serve._frontend.service import Service
from rankwise.serve._log import make_streams_best_effort

_Ignored = Annotated[str | None, Option(hidden=True)]  # so that vLLM's lines work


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
    default_chat_template_kwargs: Annotated[
        str | None, Option(metavar="JSON", help="For the chat template. A request's own win.")
    ] = None,
    exclude_tools_when_tool_choice_none: Annotated[
        bool, Option(help="With tool_choice none, keep tools out of the prompt.")
    ] = False,
    return_tokens_as_token_ids: Annotated[
        bool, Option(help="In logprobs, write each token as token_id:N.")
    ] = False,
    max_inflight: Annotated[
        int | None,
        Option(min=1, help="Requests under way at once. The default is twice --max-num-seqs."),
    ] = None,
    enable_metrics: Annotated[bool, Option("--enable-metrics", hidden=True)] = False,
    host: _Ignored = None,
    port: _Ignored = None,
    url: _Ignored = None,
    output_tmp_dir: _Ignored = None,
) -> None:
    """Answer a file of requests in OpenAI's batch format, with no server."""
    from rankwise.serve._cli.batch.runner import answer_all  # FastAPI is slow to import
    from rankwise.serve._cli.signals import run_until_signal

    make_streams_best_effort()
    if enable_metrics:
        raise SetupError("Rankwise has no metrics port for batches; leave out --enable-metrics")
    if enable_auto_tool_choice and tool_call_parser is None:
        raise SetupError("--enable-auto-tool-choice and --tool-call-parser go together; give both")
    if tool_call_parser is not None and not enable_auto_tool_choice:
        tell("warning: --tool-call-parser has no effect without --enable-auto-tool-choice")
    ignored = {"--host": host, "--port": port, "--url": url, "--output-tmp-dir": output_tmp_dir}
    for flag in (flag for flag, value in ignored.items() if value is not None):
        tell(f"warning: {flag} has no effect: a batch opens no port, and uploads nothing")
    options = ApiOptions(
        root=model,
        names=served_model_name or [model],
        tool_call_parser=tool_call_parser if enable_auto_tool_choice else None,
        max_queued_seqs=sys.maxsize,  # --max-inflight is the limit
        strict_requests=strict_requests,
        default_chat_template_kwargs=json_flag(
            default_chat_template_kwargs, "--default-chat-template-kwargs"
        ),
        exclude_tools_when_tool_choice_none=exclude_tools_when_tool_choice_none,
        return_tokens_as_token_ids=return_tokens_as_token_ids,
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
