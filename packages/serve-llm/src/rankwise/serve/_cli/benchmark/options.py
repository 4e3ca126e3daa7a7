"""The flags of `rankwise bench serve`, as the fields of one class."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from rankwise.comm import SetupError
from rankwise.serve._cli.benchmark.arguments import one_of
from rankwise.serve._cli.client.commands import ApiKeyFlag
from rankwise.serve._vllm_flags.values import object_of

_ENDPOINTS = {
    "openai": "/v1/completions",
    "vllm": "/v1/completions",
    "openai-chat": "/v1/chat/completions",
}
_SAMPLING = "temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty"


_Sampling = Annotated[float | None, Option(help="Sent in each request.")]


@dataclass(frozen=True, kw_only=True)
class BenchOptions:
    backend: Annotated[str, Option(help="openai, vllm (the same) or openai-chat.")] = "openai"
    base_url: Annotated[str | None, Option(help="In place of --host and --port.")] = None
    host: Annotated[str, Option(help="The server's name or address.")] = "127.0.0.1"
    port: Annotated[int, Option(help="The server's port.", min=1, max=65535)] = 8000
    endpoint: Annotated[str | None, Option(help="The default is the backend's path.")] = None
    api_key: ApiKeyFlag = None
    header: Annotated[list[str] | None, Option(help="KEY=VALUE ... for each request.")] = None
    insecure: Annotated[bool, Option("--insecure", help="Trust any certificate.")] = False
    model: Annotated[str | None, Option(help="The default is the first listed.")] = None
    served_model_name: Annotated[str | None, Option(help="The model's name in requests.")] = None
    ready_check_timeout_sec: Annotated[
        int, Option(help="Seconds to wait for the server.", min=0)
    ] = 0
    timeout: Annotated[int, Option(help="Seconds that a request may take.", min=1)] = 21600

    num_prompts: Annotated[int, Option(help="Requests to measure.", min=1)] = 1000
    num_warmups: Annotated[int, Option(help="Requests to send before those.", min=0)] = 0
    request_rate: Annotated[float, Option(help="Requests a second; inf sends all at once.")] = (
        math.inf
    )
    burstiness: Annotated[float, Option(help="1 is Poisson, less is burstier.")] = 1.0
    max_concurrency: Annotated[int | None, Option(help="The most open requests.", min=1)] = None
    seed: Annotated[int, Option(help="Fixes the prompts and their times.", min=0)] = 0

    dataset_name: Annotated[str, Option(help="random, sharegpt or custom.")] = "random"
    dataset_path: Annotated[str | None, Option(help="The file, for sharegpt or custom.")] = None
    tokenizer: Annotated[str | None, Option(help="The default is --model.")] = None
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the tokenizer's own code.")
    ] = False
    input_len: Annotated[int | None, Option(help="As --random-input-len.", min=1)] = None
    output_len: Annotated[
        int | None, Option(help="Tokens in an answer, for any dataset.", min=1)
    ] = None
    random_input_len: Annotated[int, Option(help="Tokens in a prompt.", min=1)] = 1024
    random_output_len: Annotated[int, Option(help="Tokens in an answer.", min=1)] = 128
    random_range_ratio: Annotated[str, Option(help="Lengths vary by this share.")] = "0"
    random_prefix_len: Annotated[int, Option(help="More tokens, shared by all.", min=0)] = 0
    sharegpt_output_len: Annotated[
        int | None, Option(help="The default is the recorded answer's.", min=1)
    ] = None
    custom_output_len: Annotated[
        int, Option(help="-1 takes each line's output_tokens.", min=-1)
    ] = 256
    skip_chat_template: Annotated[
        bool, Option("--skip-chat-template", help="Send custom prompts as they are.")
    ] = False
    chat_template_kwargs: Annotated[
        str | None, Option(help="JSON, for the template around custom prompts.")
    ] = None
    disable_shuffle: Annotated[
        bool, Option("--disable-shuffle", help="Keep the dataset's order.")
    ] = False
    no_oversample: Annotated[
        bool, Option("--no-oversample", help="Never repeat a file's prompts.")
    ] = False

    ignore_eos: Annotated[
        bool | None, Option(help="Run to the full length. The default for random prompts.")
    ] = None
    temperature: _Sampling = None
    top_p: _Sampling = None
    top_k: Annotated[int | None, Option(help="Sent in each request.")] = None
    min_p: _Sampling = None
    frequency_penalty: _Sampling = None
    presence_penalty: _Sampling = None
    repetition_penalty: _Sampling = None
    logprobs: Annotated[int | None, Option(help="Logprobs to ask for with each token.", min=0)] = (
        None
    )
    extra_body: Annotated[str | None, Option(help="More fields, as JSON.")] = None

    percentile_metrics: Annotated[
        str, Option(help="Any of ttft, tpot, itl and e2el, with commas.")
    ] = "ttft,tpot,itl,e2el"
    metric_percentiles: Annotated[str, Option(help="Such as 50,90,99.")] = "99"
    goodput: Annotated[
        list[str] | None, Option(help="Limits in ms, such as ttft:500 tpot:50 e2el:9000.")
    ] = None
    save_result: Annotated[bool, Option("--save-result", help="Write the result as JSON.")] = False
    save_detailed: Annotated[
        bool, Option("--save-detailed", help="Save each request's figures too.")
    ] = False
    append_result: Annotated[
        bool, Option("--append-result", help="Add the result to its file, as a line.")
    ] = False
    result_dir: Annotated[str, Option(help="The result's folder.")] = "."
    result_filename: Annotated[str | None, Option(help="The result's file.")] = None
    label: Annotated[str | None, Option(help="Starts that file's default name.")] = None
    metadata: Annotated[list[str] | None, Option(help="KEY=VALUE ... to save with the result.")] = (
        None
    )
    disable_tqdm: Annotated[bool, Option("--disable-tqdm", help="No progress bar.")] = False

    def __post_init__(self) -> None:
        one_of(self.backend, _ENDPOINTS, "--backend")
        one_of(self.dataset_name, ("random", "sharegpt", "custom"), "--dataset-name")
        if (self.dataset_name == "random") != (self.dataset_path is None):
            raise SetupError(
                "--dataset-path goes with --dataset-name sharegpt or custom; give both"
            )
        if self.endpoint and self.endpoint.rstrip("/").endswith("chat/completions") != self.chats:
            raise SetupError("--backend openai-chat goes with an --endpoint of chat/completions")
        if not (self.request_rate > 0 and self.burstiness > 0):
            raise SetupError("--request-rate and --burstiness must be above 0")
        if self.custom_output_len == 0:
            raise SetupError("--custom-output-len must be at least 1, or -1")
        object_of("extra-body", self.extra_body)

    @property
    def chats(self) -> bool:
        return self.backend == "openai-chat"

    def urls(self) -> tuple[str, str]:
        """The API's, which has `/models` under it, and the endpoint's."""
        host = f"[{self.host}]" if ":" in self.host and "[" not in self.host else self.host
        base = (self.base_url or f"http://{host}:{self.port}").rstrip("/")
        path = "/" + (self.endpoint or _ENDPOINTS[self.backend]).strip("/")
        url = (base.removesuffix("/v1") if path.startswith("/v1/") else base) + path
        api = url.removesuffix("/completions").removesuffix("/chat")
        return api if api != url else base.removesuffix("/v1") + "/v1", url

    def request_fields(self, prompt: str, max_tokens: int) -> dict[str, Any]:
        ignores = self.dataset_name == "random" if self.ignore_eos is None else self.ignore_eos
        fields = {name: getattr(self, name) for name in _SAMPLING.split()}
        fields["ignore_eos"] = ignores or None  # not every server knows the field
        if self.chats:
            fields["messages"] = [{"role": "user", "content": prompt}]
            fields["max_completion_tokens"] = max_tokens
            if self.logprobs is not None:
                fields |= {"logprobs": True, "top_logprobs": self.logprobs}
        else:
            fields |= {"prompt": prompt, "max_tokens": max_tokens, "logprobs": self.logprobs}
        given = {name: value for name, value in fields.items() if value is not None}
        return given | object_of("extra-body", self.extra_body)
