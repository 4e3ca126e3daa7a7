"""The flags of `rankwise bench serve`, as the fields of one class."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from rankwise.comm import SetupError
from rankwise.serve._cli.benchmark.arguments import json_flag, one_of
from rankwise.serve._cli.client.commands import ApiKeyFlag

_ENDPOINTS = {
    "openai": "/v1/completions",
    "vllm": "/v1/completions",
    "openai-chat": "/v1/chat/completions",
}
_SAMPLING = "temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty"


def _flag(panel: str, text: str, *names: str, **limits: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, **limits)


_Sampling = Annotated[float | None, _flag("Requests", "Sent in each request.")]


@dataclass(frozen=True, kw_only=True)
class BenchOptions:
    backend: Annotated[str, _flag("Server", "openai, vllm (the same) or openai-chat.")] = "openai"
    base_url: Annotated[str | None, _flag("Server", "In place of --host and --port.")] = None
    host: Annotated[str, _flag("Server", "Its name or address.")] = "127.0.0.1"
    port: Annotated[int, _flag("Server", "Its port.", min=1, max=65535)] = 8000
    endpoint: Annotated[str | None, _flag("Server", "The default is the backend's path.")] = None
    api_key: ApiKeyFlag = None
    header: Annotated[list[str] | None, _flag("Server", "KEY=VALUE ... for each request.")] = None
    insecure: Annotated[bool, _flag("Server", "Trust any certificate.", "--insecure")] = False
    model: Annotated[str | None, _flag("Server", "The default is the first listed.")] = None
    served_model_name: Annotated[str | None, _flag("Server", "Its name in requests.")] = None
    ready_check_timeout_sec: Annotated[int, _flag("Server", "Wait for its start.", min=0)] = 0
    timeout: Annotated[int, _flag("Server", "Seconds that a request may take.", min=1)] = 21600

    num_prompts: Annotated[int, _flag("Load", "Requests to measure.", min=1)] = 1000
    num_warmups: Annotated[int, _flag("Load", "Requests to send before those.", min=0)] = 0
    request_rate: Annotated[float, _flag("Load", "A second. inf sends all at once.")] = math.inf
    burstiness: Annotated[float, _flag("Load", "1 is Poisson, less is burstier.")] = 1.0
    max_concurrency: Annotated[int | None, _flag("Load", "Open requests.", min=1)] = None
    seed: Annotated[int, _flag("Load", "Fixes the prompts and their times.", min=0)] = 0

    dataset_name: Annotated[str, _flag("Prompts", "random, sharegpt or custom.")] = "random"
    dataset_path: Annotated[str | None, _flag("Prompts", "The file, unless random.")] = None
    tokenizer: Annotated[str | None, _flag("Prompts", "The default is --model.")] = None
    trust_remote_code: Annotated[
        bool, _flag("Prompts", "Run the tokenizer's own code.", "--trust-remote-code")
    ] = False
    input_len: Annotated[int | None, _flag("Prompts", "As --random-input-len.", min=1)] = None
    output_len: Annotated[int | None, _flag("Prompts", "For any dataset.", min=1)] = None
    random_input_len: Annotated[int, _flag("Prompts", "Tokens in a prompt.", min=1)] = 1024
    random_output_len: Annotated[int, _flag("Prompts", "Tokens in an answer.", min=1)] = 128
    random_range_ratio: Annotated[str, _flag("Prompts", "Lengths vary by this share.")] = "0"
    random_prefix_len: Annotated[int, _flag("Prompts", "More tokens, shared by all.", min=0)] = 0
    sharegpt_output_len: Annotated[
        int | None, _flag("Prompts", "The default is the recorded answer's.", min=1)
    ] = None
    custom_output_len: Annotated[
        int, _flag("Prompts", "-1 takes each line's output_tokens.", min=-1)
    ] = 256
    skip_chat_template: Annotated[
        bool, _flag("Prompts", "Send custom prompts as they are.", "--skip-chat-template")
    ] = False
    chat_template_kwargs: Annotated[
        str | None, _flag("Prompts", "JSON, for the template around custom prompts.")
    ] = None
    disable_shuffle: Annotated[
        bool, _flag("Prompts", "Keep the file's order.", "--disable-shuffle")
    ] = False
    no_oversample: Annotated[
        bool, _flag("Prompts", "Never repeat a file's prompts.", "--no-oversample")
    ] = False

    ignore_eos: Annotated[
        bool | None, _flag("Requests", "Run to the full length. The default for random prompts.")
    ] = None
    temperature: _Sampling = None
    top_p: _Sampling = None
    top_k: Annotated[int | None, _flag("Requests", "Sent in each request.")] = None
    min_p: _Sampling = None
    frequency_penalty: _Sampling = None
    presence_penalty: _Sampling = None
    repetition_penalty: _Sampling = None
    logprobs: Annotated[int | None, _flag("Requests", "For each token.", min=0)] = None
    extra_body: Annotated[str | None, _flag("Requests", "More fields, as JSON.")] = None

    percentile_metrics: Annotated[
        str, _flag("Results", "Any of ttft, tpot, itl and e2el, with commas.")
    ] = "ttft,tpot,itl,e2el"
    metric_percentiles: Annotated[str, _flag("Results", "Such as 50,90,99.")] = "99"
    goodput: Annotated[
        list[str] | None, _flag("Results", "Limits in ms, such as ttft:500 tpot:50 e2el:9000.")
    ] = None
    save_result: Annotated[bool, _flag("Results", "Write them as JSON.", "--save-result")] = False
    save_detailed: Annotated[
        bool, _flag("Results", "With each request's figures.", "--save-detailed")
    ] = False
    append_result: Annotated[
        bool, _flag("Results", "Add a line to the file.", "--append-result")
    ] = False
    result_dir: Annotated[str, _flag("Results", "The file's folder.")] = "."
    result_filename: Annotated[str | None, _flag("Results", "The file's name.")] = None
    label: Annotated[str | None, _flag("Results", "Starts the file's default name.")] = None
    metadata: Annotated[list[str] | None, _flag("Results", "KEY=VALUE ... for the file.")] = None
    disable_tqdm: Annotated[bool, _flag("Results", "No progress bar.", "--disable-tqdm")] = False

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
        json_flag(self.extra_body, "--extra-body")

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
        return given | json_flag(self.extra_body, "--extra-body")
