"""One benchmark, from finding the model to the report."""

import gc
import json
import time
import uuid
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from rankwise.comm import SetupError
from rankwise.comm.runtime.failures import Deadline
from rankwise.comm.runtime.platform import prepare_process
from rankwise.serve._cli.benchmark import report, results_file
from rankwise.serve._cli.benchmark.arguments import pairs
from rankwise.serve._cli.benchmark.datasets import BenchPrompt, count_tokens, make_prompts
from rankwise.serve._cli.benchmark.load import LoadGenerator, arrival_times
from rankwise.serve._cli.benchmark.options import BenchOptions
from rankwise.serve._cli.benchmark.report import Measurement
from rankwise.serve._cli.client.chunks import STREAM_FIELDS, CallError
from rankwise.serve._cli.client.remote import (
    ListedModel,
    RemoteServer,
    ServerFault,
    Unreachable,
    checked_url,
    request_headers,
)
from rankwise.serve._cli.signals import run_until_signal
from rankwise.serve._cli.terminal import printable, tell
from rankwise.serve._frontend.gguf_files import tokenizer_folder
from rankwise.serve._frontend.tokenizer_files import load_tokenizer
from rankwise.serve._models.loaders.gguf import source_of


def run_benchmark(options: BenchOptions) -> int:
    """Returns the exit status."""
    settings = report.ReportSettings.of(options)
    if options.chat_template_kwargs and (options.chats or options.dataset_name != "custom"):
        tell("--chat-template-kwargs is ignored; give the server's in --extra-body")
    metadata = pairs(options.metadata, "=", "--metadata")
    headers = request_headers(options.api_key, pairs(options.header, "=", "--header"))
    api, url = (checked_url(each, "the server's address") for each in options.urls())
    server = RemoteServer(api, headers, options.timeout, not options.insecure)
    model = _find_model(server, options)
    date, source = time.strftime("%Y%m%d-%H%M%S"), model.root or model.id
    path = results_file.result_path(options, source, date)
    # The server's own folder may be on another machine, while its model has the hub's name.
    sources = [options.tokenizer] if options.tokenizer else [source, options.model or model.id]
    tokenizer_id, tokenizer = _find_tokenizer(sources, options.trust_remote_code)
    prompts = make_prompts(options, tokenizer)

    measured: list[Measurement] = []
    generator = LoadGenerator(server, url, options.max_concurrency)
    prepare_process()  # each open request needs a descriptor
    gc.freeze()  # or a full collection would walk torch and transformers, and count as latency
    status = run_until_signal(_send_all(generator, options, model.id, prompts, measured))
    if status:
        tell(f"Stopped early: {len(measured)} of {len(prompts)} requests had ended.")
    if not measured:
        return status

    _count_missing_usage(measured, prompts, tokenizer)
    result = {
        "date": date,
        "endpoint_type": options.backend,
        "backend": options.backend,
        "label": options.label,
        "model_id": options.model or source,
        "tokenizer_id": tokenizer_id,
        "num_prompts": options.num_prompts,
        **metadata,
        "request_rate": options.request_rate,
        "burstiness": options.burstiness,
        "max_concurrency": options.max_concurrency,
        **report.summarize(measured, settings),
        **(report.details(measured) if options.save_detailed else {}),
    }
    try:
        print(report.table(result, settings), flush=True)
    finally:
        for line in report.failure_lines(measured):
            tell(line)
        if path is not None:
            results_file.save(path, result, options.append_result)
    return status or int(not result["completed"])


def _find_model(server: RemoteServer, options: BenchOptions) -> ListedModel:
    """Its name in requests, and where its tokenizer is."""
    name = options.served_model_name or options.model
    deadline = Deadline(options.ready_check_timeout_sec)
    while True:
        try:
            listed = server.models() if name else [server.first_model("--model")]
            break
        except CallError as error:
            is_down = isinstance(error, Unreachable | ServerFault)
            if is_down and not deadline.passed():
                time.sleep(0.5)
                continue
            if isinstance(error, Unreachable) or not name:
                raise
            listed = []  # a server needn't list its models
            break
    name = name or listed[0].id
    if options.served_model_name and options.model:
        return ListedModel(name, options.model)
    return next((each for each in listed if each.id == name), ListedModel(name))


def _find_tokenizer(names: Sequence[str], trust_remote_code: bool) -> tuple[str, Any]:
    """The first of the names that is on this machine or on the hub, and its tokenizer."""
    for name in dict.fromkeys(names):
        try:
            (source := source_of(name, has_weights=False)).folder()
        except SetupError as error:
            problem = f"there is no tokenizer at {name}, so name one with --tokenizer: {error}"
        else:
            with tokenizer_folder(source) as folder:
                return name, load_tokenizer(folder, None, trust_remote_code)
    raise SetupError(printable(problem))


async def _send_all(
    generator: LoadGenerator,
    options: BenchOptions,
    model: str,
    prompts: Sequence[BenchPrompt],
    measured: list[Measurement],
) -> None:
    def body(prompt: BenchPrompt, **more: str) -> str:
        fields = options.request_fields(prompt.text, prompt.max_tokens)
        return json.dumps({"model": model} | fields | STREAM_FIELDS | more)

    # The salt keeps the warm-ups from leaving the first prompt in the prefix cache.
    warmups = [body(prompts[0], cache_salt=uuid.uuid4().hex) for _ in range(options.num_warmups)]
    warmed: list[Measurement] = []
    await generator.run(warmups, [0] * len(warmups), warmed.append)
    for line in report.failure_lines(warmed):
        tell(f"warning: of the warm-ups, {line}")

    bodies = list(map(body, prompts))
    times = arrival_times(len(bodies), options.request_rate, options.burstiness, options.seed)
    with tqdm(total=len(bodies), disable=options.disable_tqdm or None, leave=False) as bar:

        def on_end(measurement: Measurement) -> None:
            measured.append(measurement)
            bar.update()

        await generator.run(bodies, times, on_end)


def _count_missing_usage(
    measured: Sequence[Measurement], prompts: Sequence[BenchPrompt], tokenizer: Any
) -> None:
    uncounted = [
        each
        for each in measured
        if not each.error and None in (each.input_tokens, each.output_tokens)
    ]
    for each in uncounted:
        each.input_tokens = count_tokens(tokenizer, prompts[each.index].text)
        each.output_tokens = count_tokens(tokenizer, each.text)
    if uncounted:
        tell(f"warning: {len(uncounted)} answers had no usage, so their text was tokenized here")
