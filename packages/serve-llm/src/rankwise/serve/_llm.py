"""Generating and embedding from Python."""

import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike, fspath
from typing import Any, NotRequired, Self, TypedDict, TypeVar

from rankwise.comm.runtime.resharding import ModelOrState
from rankwise.comm.runtime.threads import start_call
from rankwise.serve._config import engine_options
from rankwise.serve._errors import RequestError
from rankwise.serve._frontend.batch_runner import BatchRunner
from rankwise.serve._frontend.chat_messages import Conversation
from rankwise.serve._frontend.input_processor import TokenizedRequest
from rankwise.serve._frontend.output_processor import Delta
from rankwise.serve._frontend.service import Service
from rankwise.serve._frontend.weight_updater import WeightUpdater
from rankwise.serve._keywords import Lack, vllm_keywords
from rankwise.serve._lora_request import LoRARequest
from rankwise.serve._params import SamplingParams
from rankwise.serve._pooling import EmbeddingOutput, EmbeddingRequestOutput, PoolingParams
from rankwise.serve._step import Logprobs

Prompt = str | Mapping[str, Any] | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
T = TypeVar("T")

_takes_vllm_keywords = vllm_keywords(
    {"priority", "chat_template_content_format", "mm_processor_kwargs"},
    {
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
    lora_request: LoRARequest | None = None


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
        self._runner = BatchRunner(self._service)
        self._updater = WeightUpdater(self._service, name)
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
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """A prompt is a string, token ids or a `TokensPrompt`. Results keep their order."""

        def tokenize(given: Any, params: SamplingParams) -> tuple[str | None, TokenizedRequest]:
            tokens = self._service.truncated(_content(given), params)
            salt = given.get("cache_salt")
            return given.get("prompt"), TokenizedRequest(tokens, params, cache_salt=salt)

        return self._generate(_as_batch(prompts), tokenize, sampling_params, lora_request, use_tqdm)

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
        lora_request: Adapters = None,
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

        return self._generate(list(batch), tokenize, sampling_params, lora_request, use_tqdm)

    @_takes_vllm_keywords
    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        lora_request: Adapters = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Takes prompts as `generate` does. A result's vector is `outputs.embedding`."""
        embedder, batch = self._service.embedder(), _as_batch(prompts)
        given = pooling_params or PoolingParams()
        params = _for_each(given, PoolingParams, len(batch), "pooling_params")
        if truncate_prompt_tokens is not None:
            params = [replace(x, truncate_prompt_tokens=truncate_prompt_tokens) for x in params]
        results: list[EmbeddingRequestOutput] = []

        def requests() -> Iterator[TokenizedRequest]:
            for prompt, its in zip(batch, params, strict=True):
                request = embedder.request(
                    _content(prompt), its, cache_salt=prompt.get("cache_salt")
                )
                name = str(next(self._request_ids))
                results.append(EmbeddingRequestOutput(name, EmbeddingOutput([]), request.prompt))
                yield request

        def keep(index: int, _: int, delta: Delta) -> None:
            assert delta.embedding is not None
            assert delta.prefill is not None
            result = results[index]
            result.outputs.embedding = embedder.vector(delta.embedding, params[index]).tolist()
            result.num_cached_tokens = delta.prefill.cached_tokens

        self._runner.run(requests(), _adapters(lora_request, len(batch)), keep, use_tqdm)
        return results

    def update_weights(
        self,
        model_or_state_dict: ModelOrState,
        *,
        partial: bool = False,
        adapter: str | None = None,
    ) -> str:
        """Takes new weights as `comm.push_weights` does, and returns the new version's name.

        Other training ranks need not call this, unless the weights are DTensors: those are
        gathered. `LoRARequest` takes `adapter` as its path. If it fails, the old weights stay.
        """
        return self._updater.run(model_or_state_dict, partial, adapter)

    def _generate(
        self,
        batch: list[Any],
        tokenize: _Tokenize,
        sampling_params: Params,
        lora_request: Adapters,
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        self._service.check_generates()
        given = self.get_default_sampling_params() if sampling_params is None else sampling_params
        params = _for_each(given, SamplingParams, len(batch), "sampling_params")
        adapters = _adapters(lora_request, len(batch))
        results: list[RequestOutput] = []

        def requests() -> Iterator[TokenizedRequest]:
            for (text, request), adapter in zip(
                map(tokenize, batch, params), adapters, strict=True
            ):
                outputs = [CompletionOutput(index) for index in range(request.params.n)]
                name = str(next(self._request_ids))
                results.append(
                    RequestOutput(
                        text, request.prompt, outputs, request_id=name, lora_request=adapter
                    )
                )
                yield replace(request, runs_to_limit=True)

        def keep(index: int, choice: int, delta: Delta) -> None:
            self._extend(results[index], results[index].outputs[choice], delta)

        self._runner.run(requests(), adapters, keep, use_tqdm)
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


def _for_each(given: T | Sequence[T], kind: type[T], count: int, field: str) -> list[T]:
    """From one for all prompts, or one for each."""
    each: list[Any] = list(given) if isinstance(given, Iterable) else [given] * count
    if len(each) != count:
        raise RequestError(f"got {len(each)} {field} for {count} prompts", field)
    for item in each:
        if not (isinstance(item, kind) or (item is None and kind is LoRARequest)):
            raise RequestError(
                f"{field} must be rankwise.serve's {kind.__name__}, not {item!r:.80}", field
            )
    return each


def _adapters(given: Any, count: int) -> list[LoRARequest | None]:
    return list(_for_each(given, LoRARequest, count, "lora_request"))


def _as_batch(prompts: Prompt | Sequence[Prompt]) -> list[Mapping[str, Any]]:
    batch: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    return list(map(_as_mapping, [batch] if batch and isinstance(batch[0], int) else batch))


def _content(prompt: Mapping[str, Any]) -> Any:
    return prompt.get("prompt_token_ids", prompt.get("prompt"))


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
