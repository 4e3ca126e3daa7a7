"""The responses of /v1/completions."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rankwise.serve._api.fields import Json
from rankwise.serve._api.openai.choices import LOWEST_LOGPROB, ChoicesFormatter
from rankwise.serve._api.openai.inputs import (
    newer_names,
    renaming,
    sampling_params,
    structured_output,
)
from rankwise.serve._api.openai.schema import CompletionRequest
from rankwise.serve._api.options import ApiOptions
from rankwise.serve._frontend.input_processor import TokenizedRequest
from rankwise.serve._frontend.output_processor import Delta
from rankwise.serve._frontend.service import Service
from rankwise.serve._step import Logprobs

_DEFAULTS = {"max_tokens": 16}  # OpenAI's; null means until the context is full


class _Scored(NamedTuple):
    token: int
    logprobs: Logprobs | None
    offset: int


@dataclass
class _Progress:
    """How much of one choice has been sent."""

    echoed: int = 0  # characters
    sent: int = 0
    unsent: deque[_Scored] = field(default_factory=deque)


class CompletionFormatter(ChoicesFormatter):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(
        self, service: Service, options: ApiOptions, model: str, request: CompletionRequest
    ) -> None:
        super().__init__(service.tokenizer, options, model, request)
        self._tokenizer, self._request, given = service.tokenizer, request, request.prompts()
        self._progress: dict[int, _Progress] = {}  # by choice, once it has begun
        structured, grammar_field = structured_output(request)
        settled: Json = {"logprobs": request.logprobs, "structured_outputs": structured}
        if "max_tokens" in request.model_fields_set:
            settled["max_tokens"] = request.max_tokens
        is_unlimited = settled.get("max_tokens", 0) is None and not request.max_completion_tokens
        if request.echo:
            self.repeats_prompt, self.scoring_field = True, "echo"
            counts = [x for x in (request.logprobs, request.prompt_logprobs) if x is not None]
            if counts or request.max_tokens == 0:  # which needs the prompt to be scored
                settled["prompt_logprobs"] = max(counts, default=0, key=abs)
        adds_special = request.add_special_tokens is not False
        keeps_start, salt = request.truncation_side == "right", request.cache_salt
        self.requests, self._echoes = [], []
        with renaming(newer_names(request)):
            params = sampling_params(service, request, _DEFAULTS, **settled)
            for prompt in given:
                tokens = service.truncated(prompt, params, adds_special, "prompt", keeps_start)
                each = TokenizedRequest(
                    tokens, params, "prompt", grammar_field, salt, None, is_unlimited
                )
                service.inputs.check_prompt(each)  # before its tokens are decoded
                self.requests.append(each)
                if request.echo:
                    whole = prompt if params.truncate_prompt_tokens is None else None
                    self._echoes.append(self._echo(whole, tokens, adds_special))

    def _echo(self, given: object, tokens: list[int], adds_special: bool) -> tuple[str, list[int]]:
        """A prompt's text and, if logprobs are wanted, its tokens' offsets in that."""
        text = given if isinstance(given, str) else self._tokenizer.decode(tokens)
        if self._request.logprobs is None:
            return text, []
        return text, self._tokenizer.offsets(tokens, text, adds_special if text is given else None)

    def pieces(self, delta: Delta) -> Iterator[Json]:
        text, fields = delta.text, self.about_token(delta)
        if delta.index not in self._progress:
            index = delta.index // self.requests[0].params.n
            text = self._begin(delta, index) + text
            fields |= self.about_prompt(delta, self.requests[index].prompt)
        logprobs = None
        if self._request.logprobs is not None:
            logprobs = self._logprobs(self._due(delta, text))
        if text or logprobs or fields:
            yield {
                "index": delta.index,
                "text": text,
                "logprobs": logprobs,
                "finish_reason": delta.finish_reason,
                **fields,
            }

    def _begin(self, delta: Delta, index: int) -> str:
        """Starts a choice of the prompt at `index`, and returns that if it is echoed."""
        progress = self._progress[delta.index] = _Progress()
        if not self._echoes:
            return ""
        (text, offsets), scores = self._echoes[index], [None, *(delta.prompt_logprobs or ())]
        progress.echoed = len(text)
        progress.unsent += map(_Scored, self.requests[index].prompt, scores, offsets)
        return text

    def _due(self, delta: Delta, text: str) -> list[_Scored]:
        """The tokens to report now. One that may be part of a stop string is held back."""
        progress, due = self._progress[delta.index], []
        progress.sent += len(text)
        unsent, may_stop = progress.unsent, self._request.stop and not delta.finish_reason
        if delta.token is not None:
            unsent.append(_Scored(delta.token, delta.logprobs, progress.echoed + delta.offset))
        while unsent and not (may_stop and unsent[0].offset > progress.sent):
            due.append(unsent.popleft())
        if delta.finish_reason:
            return [each._replace(offset=min(each.offset, progress.sent)) for each in due]
        return due

    def _logprobs(self, scored: list[_Scored]) -> Json:
        return {
            "tokens": [self.token_name(each.token) for each in scored],
            "token_logprobs": [max(x[0][1], LOWEST_LOGPROB) if x else None for _, x, _ in scored],
            "top_logprobs": [self._by_text(x) if x else None for _, x, _ in scored],
            "text_offset": [each.offset for each in scored],
        }

    def _by_text(self, logprobs: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob, _ in sorted(
            logprobs[: 1 + (self._request.logprobs or 0)], key=lambda entry: entry[2]
        ):
            # Several tokens may have one text.
            top.setdefault(self.token_name(token), max(logprob, LOWEST_LOGPROB))
        return top

    def join(self, pieces: list[Json]) -> Json:
        text = "".join(piece["text"] for piece in pieces)
        return {**pieces[0], **pieces[-1], "text": text}
