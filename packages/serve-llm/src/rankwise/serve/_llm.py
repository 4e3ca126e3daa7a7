"""Generating from Python."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike, fspath
from typing import Any, Self

from rankwise.serve._config import EngineOptions
from rankwise.serve._engine.generation import Delta
from rankwise.serve._engine.service import Service
from rankwise.serve._errors import RequestError
from rankwise.serve._params import SamplingParams

Prompt = str | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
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


class LLM:
    """A model from a folder or the Hugging Face hub, loaded into worker processes.

    The keywords are the engine flags of `rankwise serve`, such as `tensor_parallel_size`,
    `pipeline_parallel_size` and `dtype`. The workers end with the `with` block, on `shutdown`, or
    with this process.
    """

    def __init__(self, model: str | PathLike[str], **options: Any) -> None:
        self._service = Service(fspath(model), EngineOptions(**options))

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """A prompt is a string or `{"prompt_token_ids": [...]}`. Results keep their order."""
        batch = [prompts] if isinstance(prompts, str | Mapping) else prompts
        given = [_content(prompt) for prompt in batch]
        texts = [content if isinstance(content, str) else None for content in given]
        return self._run(texts, [self._service.tokens_of(each) for each in given], sampling_params)

    def chat(
        self, messages: Conversation | Sequence[Conversation], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """Answers one list of `{"role": ..., "content": ...}`, or several."""
        batch: Sequence[Any] = (
            [messages] if not messages or isinstance(messages[0], Mapping) else messages
        )
        prompts = [self._service.tokenizer.encode_chat(conversation) for conversation in batch]
        return self._run([None] * len(prompts), prompts, sampling_params)

    def _run(
        self, texts: list[str | None], prompts: list[list[int]], params: Params
    ) -> list[RequestOutput]:
        if params is None or isinstance(params, SamplingParams):
            params = [params or SamplingParams()] * len(prompts)
        if len(params) != len(prompts):
            raise RequestError(f"got {len(params)} sampling_params for {len(prompts)} prompts")
        results = [
            RequestOutput(text, prompt, [CompletionOutput(index) for index in range(own.n)])
            for text, prompt, own in zip(texts, prompts, params, strict=True)
        ]
        choices = [output for result in results for output in result.outputs]
        for delta in self._service.stream(list(zip(prompts, params, strict=True))):
            self._extend(choices[delta.index], delta)
        return results

    def _extend(self, output: CompletionOutput, delta: Delta) -> None:
        output.text += delta.text
        output.token_ids.append(delta.token)
        output.finish_reason = delta.finish_reason
        if delta.logprobs is not None:
            text_of = self._service.tokenizer.token_text
            output.cumulative_logprob = (output.cumulative_logprob or 0.0) + delta.logprobs[0][1]
            output.logprobs = output.logprobs or []
            output.logprobs.append(
                {
                    token: Logprob(logprob, rank, text_of(token))
                    for token, logprob, rank in delta.logprobs
                }
            )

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
