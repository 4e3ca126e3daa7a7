"""Generating from Python."""

import contextlib
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike, fspath
from typing import Any, Self

from tqdm.auto import tqdm

from rankwise.comm import ClosedError
from rankwise.comm.runtime.threads import start_call, wait_for_futures
from rankwise.serve._config import EngineOptions
from rankwise.serve._errors import RequestError
from rankwise.serve._frontend.chat_messages import Conversation
from rankwise.serve._frontend.input_processor import TokenizedRequest
from rankwise.serve._frontend.output_processor import Delta, RequestEvents
from rankwise.serve._frontend.service import Service
from rankwise.serve._log import best_effort
from rankwise.serve._params import SamplingParams
from rankwise.serve._step import Logprobs

Prompt = str | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None

# How long an interrupt is delayed, so that the call's requests are aborted before it is raised.
_ABORT_SECONDS = 1.0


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


@dataclass
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    # If asked for, one for each of the prompt's tokens. Nothing predicts the first: it has None.
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None


class LLM:
    """A model from a folder or the Hugging Face hub, loaded into worker processes.

    The keywords are the engine flags of `rankwise serve`, such as `tensor_parallel_size`,
    `pipeline_parallel_size` and `dtype`. The workers end with the `with` block, on `shutdown`, or
    with this process.
    """

    def __init__(self, model: str | PathLike[str], **options: Any) -> None:
        name, engine_options = fspath(model), EngineOptions(**options)
        # An import that is interrupted can leave its package broken for good.
        start_call("rankwise-llm-imports", _import_transformers).result()
        self._service = Service(name, engine_options)

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's own, which apply when none are given."""
        return SamplingParams(**self._service.sampling_defaults)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """A prompt is a string or `{"prompt_token_ids": [...]}`. Results keep their order."""
        batch = [prompts] if isinstance(prompts, str | Mapping) else prompts

        def tokenize(given: Any) -> RequestOutput:
            text = given if isinstance(given, str) else None
            return RequestOutput(text, self._service.tokens_of(given), [])

        return self._run(
            map(tokenize, [_content(each) for each in batch]), sampling_params, use_tqdm
        )

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one list of `{"role": ..., "content": ...}`, or several."""
        batch: Sequence[Any] = (
            [messages] if not messages or isinstance(messages[0], Mapping) else messages
        )
        options = {"tools": tools, **(chat_template_kwargs or {})}

        def tokenize(conversation: Conversation) -> RequestOutput:
            return RequestOutput(None, self._service.chat_tokens(conversation, False, options), [])

        return self._run(map(tokenize, list(batch)), sampling_params, use_tqdm)

    def _run(
        self, lazy: Iterator[RequestOutput], params: Params, use_tqdm: bool
    ) -> list[RequestOutput]:
        """Generates on another thread, where no interrupt can be swallowed or leave a lock held."""
        events = RequestEvents()
        abort, future = ClosedError("the call was interrupted"), None
        try:
            future = start_call("rankwise-llm", self._generate, lazy, params, use_tqdm, events)
            return future.result()
        except BaseException:
            events.put(abort)
            if future is not None:
                wait_for_futures([future], _ABORT_SECONDS)
            raise

    def _generate(
        self, lazy: Iterator[RequestOutput], params: Params, use_tqdm: bool, events: RequestEvents
    ) -> list[RequestOutput]:
        results = []
        for result in lazy:  # which tokenizes each prompt
            if not events.empty():  # aborted already
                return []
            results.append(result)
        if params is None or isinstance(params, SamplingParams):
            params = [params or self.get_default_sampling_params()] * len(results)
        if len(params) != len(results):
            raise RequestError(f"got {len(params)} sampling_params for {len(results)} prompts")
        requests = []
        for result, own in zip(results, params, strict=True):
            result.outputs = [CompletionOutput(index) for index in range(own.n)]
            requests.append(TokenizedRequest(result.prompt_token_ids, own))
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
        output.finish_reason = delta.finish_reason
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


def _content(prompt: Prompt) -> Any:
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, Mapping) and set(prompt) in ({"prompt"}, {"prompt_token_ids"}):
        return next(iter(prompt.values()))
    raise RequestError(
        f'a prompt is a string or {{"prompt_token_ids": [...]}}, not {prompt!r:.80}', "prompt"
    )
