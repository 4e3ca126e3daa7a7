"""Generating from Python."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike, fspath
from typing import Any, Self

from tqdm.auto import tqdm

from rankwise.serve._config import EngineOptions
from rankwise.serve._errors import RequestError
from rankwise.serve._frontend.chat import Conversation
from rankwise.serve._frontend.generation import Delta
from rankwise.serve._frontend.jobs import Request
from rankwise.serve._frontend.service import Service
from rankwise.serve._params import SamplingParams
from rankwise.serve._step import Logprobs

Prompt = str | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None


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
        self._service = Service(fspath(model), EngineOptions(**options))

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
        results = [
            RequestOutput(
                given if isinstance(given, str) else None, self._service.tokens_of(given), []
            )
            for given in map(_content, batch)
        ]
        return self._fill(results, sampling_params, use_tqdm)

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
        prompts = [self._service.chat_tokens(each, False, options) for each in batch]
        results = [RequestOutput(None, prompt, []) for prompt in prompts]
        return self._fill(results, sampling_params, use_tqdm)

    def _fill(
        self, results: list[RequestOutput], params: Params, use_tqdm: bool
    ) -> list[RequestOutput]:
        if params is None or isinstance(params, SamplingParams):
            params = [params or self.get_default_sampling_params()] * len(results)
        if len(params) != len(results):
            raise RequestError(f"got {len(params)} sampling_params for {len(results)} prompts")
        requests = []
        for result, own in zip(results, params, strict=True):
            result.outputs = [CompletionOutput(index) for index in range(own.n)]
            requests.append(Request(result.prompt_token_ids, own))
        choices = [(result, output) for result in results for output in result.outputs]
        with (
            contextlib.closing(self._service.stream(requests)) as deltas,
            tqdm(total=len(choices), desc="Generating", unit="output", disable=not use_tqdm) as bar,
        ):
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
        self._service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


def _content(prompt: Prompt) -> Any:
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, Mapping) and set(prompt) in ({"prompt"}, {"prompt_token_ids"}):
        return next(iter(prompt.values()))
    raise RequestError(
        f'a prompt is a string or {{"prompt_token_ids": [...]}}, not {prompt!r:.80}', "prompt"
    )
