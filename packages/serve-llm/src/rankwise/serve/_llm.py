"""Generating from Python."""

import contextlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike, fspath
from typing import Any, NotRequired, Self, TypedDict

from tqdm.auto import tqdm

from rankwise.comm import ClosedError
from rankwise.comm.runtime.threads import start_call, wait_for_futures
from rankwise.serve._config import engine_options
from rankwise.serve._errors import RequestError
from rankwise.serve._frontend.chat_messages import Conversation
from rankwise.serve._frontend.input_processor import TokenizedRequest
from rankwise.serve._frontend.output_processor import Delta, RequestEvents
from rankwise.serve._frontend.service import Service
from rankwise.serve._keywords import Lack, vllm_keywords
from rankwise.serve._log import best_effort
from rankwise.serve._params import SamplingParams
from rankwise.serve._step import Logprobs

Prompt = str | Mapping[str, Any] | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None

# How long an interrupt is delayed, so that the call's requests are aborted before it is raised.
_ABORT_SECONDS = 1.0

_takes_vllm_keywords = vllm_keywords(
    {"priority", "chat_template_content_format", "mm_processor_kwargs"},
    {
        "lora_request": Lack("a LoRA adapter"),
        "tokenization_kwargs": Lack("options of the tokenizer"),
        "guided_options_request": Lack(instead="structured_outputs in SamplingParams"),
    },
)


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only copied to the result
    cache_salt: NotRequired[str]


@dataclass
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass
class CompletionOutput:
    """The logprobs are None unless `SamplingParams.logprobs` asked for them."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None  # the stop string or stop token id that ended it

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    # If asked for, one for each of the prompt's tokens. Nothing predicts the first: it has None.
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    request_id: str = ""
    finished: bool = True  # `generate` and `chat` return no others
    num_cached_tokens: int = 0


# Given a prompt and its parameters, returns the prompt's text, if it has one, and its request.
_Tokenize = Callable[[Any, SamplingParams], tuple[str | None, TokenizedRequest]]


class LLM:
    """A model from a folder or the Hugging Face hub, loaded into worker processes.

    The keywords are the engine flags of `rankwise serve`, such as `tensor_parallel_size`,
    `pipeline_parallel_size` and `dtype`. The workers end with the `with` block, on `shutdown`, or
    with this process.
    """

    def __init__(self, model: str | PathLike[str], **options: Any) -> None:
        name, settings = fspath(model), engine_options(options)
        # An import that is interrupted can leave its package broken for good.
        start_call("rankwise-llm-imports", _import_transformers).result()
        self._service = Service(name, settings)
        self._request_ids = itertools.count()

    def get_tokenizer(self) -> Any:
        """The tokenizer from transformers that this model uses."""
        return self._service.tokenizer.pretrained

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's own, which apply when none are given."""
        return SamplingParams(**self._service.sampling_defaults)

    @_takes_vllm_keywords
    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """A prompt is a string, token ids or a `TokensPrompt`. Results keep their order."""
        batch: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        batch = [batch] if batch and isinstance(batch[0], int) else batch

        def tokenize(given: Any, params: SamplingParams) -> tuple[str | None, TokenizedRequest]:
            tokens = self._service.truncated(
                given.get("prompt_token_ids", given.get("prompt")), params
            )
            salt = given.get("cache_salt")
            return given.get("prompt"), TokenizedRequest(tokens, params, cache_salt=salt)

        return self._run(list(map(_as_mapping, batch)), tokenize, sampling_params, use_tqdm)

    @_takes_vllm_keywords
    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
        chat_template: str | None = None,
    ) -> list[RequestOutput]:
        """Answers one list of `{"role": ..., "content": ...}`, or several."""
        batch: Sequence[Any] = (
            [messages] if not messages or isinstance(messages[0], Mapping) else messages
        )
        given = {
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template": chat_template,
        }
        options: dict[str, Any] = {name: x for name, x in given.items() if x is not None}
        options = {"tools": None, **options, **(chat_template_kwargs or {})}

        def tokenize(given: Conversation, params: SamplingParams) -> tuple[str, TokenizedRequest]:
            text, thinking = self._service.chat_text(given, options)
            tokens = self._service.truncated(text, params, False, "messages")
            return text, TokenizedRequest(tokens, params, thinking=thinking)

        return self._run(list(batch), tokenize, sampling_params, use_tqdm)

    def _run(
        self, batch: list[Any], tokenize: _Tokenize, params: Params, use_tqdm: bool
    ) -> list[RequestOutput]:
        """Generates on another thread, where no interrupt can be swallowed or leave a lock held."""
        if params is None or isinstance(params, SamplingParams):
            params = [params or self.get_default_sampling_params()] * len(batch)
        if len(params) != len(batch):
            raise RequestError(f"got {len(params)} sampling_params for {len(batch)} prompts")
        lazy, events = map(tokenize, batch, params), RequestEvents()
        abort, future = ClosedError("the call was interrupted"), None
        try:
            future = start_call("rankwise-llm", self._generate, lazy, use_tqdm, events)
            return future.result()
        except BaseException:
            events.put(abort)
            if future is not None:
                wait_for_futures([future], _ABORT_SECONDS)
            raise

    def _generate(
        self,
        lazy: Iterator[tuple[str | None, TokenizedRequest]],
        use_tqdm: bool,
        events: RequestEvents,
    ) -> list[RequestOutput]:
        results, requests = [], []
        for text, request in lazy:  # which tokenizes each prompt
            if not events.empty():  # aborted already
                return []
            outputs = [CompletionOutput(index) for index in range(request.params.n)]
            name = str(next(self._request_ids))
            results.append(RequestOutput(text, request.prompt, outputs, request_id=name))
            requests.append(replace(request, runs_to_limit=True))
        choices = [(result, output) for result in results for output in result.outputs]
        generation = self._service.prepare(requests)
        bar = tqdm(
            total=len(choices),
            desc="Generating",
            unit="output",
            disable=not use_tqdm,
            file=best_effort(sys.stderr),
            dynamic_ncols=True,  # or tqdm takes the terminal's width only from sys.stderr itself
        )
        with bar, contextlib.closing(self._service.stream(generation, events)) as deltas:
            for delta in deltas:
                self._extend(*choices[delta.index], delta)
                if delta.finish_reason:
                    bar.update()
        return results

    def _extend(self, result: RequestOutput, output: CompletionOutput, delta: Delta) -> None:
        output.text += delta.text
        output.finish_reason, output.stop_reason = delta.finish_reason, delta.stop_reason
        if delta.prefill and output.index == 0:  # later choices find the first one's blocks
            result.num_cached_tokens = delta.prefill.cached_tokens
        if delta.token is not None:
            output.token_ids.append(delta.token)
        if delta.logprobs is not None:
            output.cumulative_logprob = (output.cumulative_logprob or 0.0) + delta.logprobs[0][1]
            output.logprobs = output.logprobs or []
            output.logprobs.append(self._by_token(delta.logprobs))
        if delta.prompt_logprobs is not None:
            result.prompt_logprobs = [None, *map(self._by_token, delta.prompt_logprobs)]

    def _by_token(self, logprobs: Logprobs) -> dict[int, Logprob]:
        text_of = self._service.tokenizer.token_text
        return {token: Logprob(logprob, rank, text_of(token)) for token, logprob, rank in logprobs}

    def shutdown(self) -> None:
        """Ends the workers. Can be repeated."""
        if threading.main_thread().is_alive():
            start_call("rankwise-llm-shutdown", self._service.close).result()
        elif not sys.is_finalizing():  # by then the workers have ended
            self._service.close()  # at exit, Python 3.12 starts no thread

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


def _import_transformers() -> None:
    from transformers import AutoConfig, AutoTokenizer  # noqa: F401


def _as_mapping(prompt: Prompt) -> Mapping[str, Any]:
    if isinstance(prompt, str | list):
        return {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    if isinstance(prompt, Mapping):
        given = {name: value for name, value in prompt.items() if value is not None}
        if others := sorted(map(str, given.keys() - TokensPrompt.__annotations__.keys())):
            raise RequestError(f"a prompt can't have {others[0]!r:.80}; leave it out", "prompt")
        if given.keys() - {"cache_salt"}:
            return given
    raise RequestError(
        f'a prompt is a string or {{"prompt_token_ids": [...]}}, not {prompt!r:.80}', "prompt"
    )
