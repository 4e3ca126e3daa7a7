"""Turning the engine's tokens into text deltas, for each of a request's choices."""

import queue

import msgspec

from rankwise.comm import RankwiseError
from rankwise.serve._engine.protocol import AddRequests, EngineRequest, Prefill, TokenUpdate
from rankwise.serve._errors import RequestError
from rankwise.serve._frontend.adapters import Adapter
from rankwise.serve._frontend.detokenizer import StopFilter
from rankwise.serve._frontend.tokenizer import Tokenizer
from rankwise.serve._params import SamplingParams
from rankwise.serve._step import Logprobs

RequestEvent = TokenUpdate | Exception
RequestEvents = queue.SimpleQueue[RequestEvent]


class Delta(msgspec.Struct, frozen=True, gc=False):
    """What one token adds to choice `index`. Choices count through all of a request's prompts."""

    index: int
    token: int | None  # None if no token was wanted
    text: str
    logprobs: Logprobs | None
    prompt_logprobs: list[Logprobs] | None  # with the first token; from position 1 on
    finish_reason: str | None
    offset: int = 0  # of the token, in the choice's text before any stop string is cut from it
    prefill: Prefill | None = None  # with the first token
    stop_reason: str | int | None = None  # the stop string or stop token id that ended the choice
    embedding: bytes | None = None  # as in `TokenUpdate`


class _PooledChoice:
    def __init__(self, index: int) -> None:
        self._index = index

    def process(self, update: TokenUpdate) -> Delta:
        nothing = Delta(self._index, None, "", None, None, update.finish_reason)
        return msgspec.structs.replace(nothing, prefill=update.prefill, embedding=update.embedding)


class _Choice:
    def __init__(
        self, index: int, request: EngineRequest, params: SamplingParams, tokenizer: Tokenizer
    ) -> None:
        self._index, self._params, self._count = index, params, 0
        self._detokenizer = tokenizer.detokenizer(request.prompt, params.skip_special_tokens)
        self._exempt = 0  # held characters from before min_tokens, which no stop string may match
        self._stops = StopFilter(params._stop_strings(), params.include_stop_str_in_output)
        self._has_stops = bool(params._stop_strings())

    def process(self, update: TokenUpdate) -> Delta:
        if self._params.max_tokens == 0:
            return Delta(
                self._index, None, "", None, update.prompt_logprobs, "length", 0, update.prefill
            )
        self._count += 1
        reason: str | None = update.finish_reason
        is_hidden = reason == "stop" and not self._params.include_stop_str_in_output
        text = self._detokenizer.push(None if is_hidden else update.token)
        if reason or self._has_stops:
            text = self._until_stop(text, is_last=bool(reason))
        cause: str | int | None = self._stops.found
        if cause is not None:
            reason = "stop"
        elif reason == "stop" and update.token in (self._params.stop_token_ids or ()):
            cause = update.token
        logprobs, offset = (update.logprobs, update.prompt_logprobs), self._detokenizer.offset
        return Delta(
            self._index, update.token, text, *logprobs, reason, offset, update.prefill, cause
        )

    def _until_stop(self, text: str, is_last: bool) -> str:
        held, exempt = self._detokenizer.held, self._exempt
        if self._count <= self._params.min_tokens:
            self._exempt = len(held)
            return text + self._detokenizer.finish() if is_last else text
        if is_last or (held and self._stops.would_stop((text + held)[exempt:])):
            text += self._detokenizer.finish()
        self._exempt = max(exempt - len(text), 0)
        return text[:exempt] + self._stops.push(text[exempt:], is_last)


class Generation:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.command = AddRequests([])
        self.open: dict[int, _Choice | _PooledChoice] = {}  # unfinished, by request id
        self.adapters: list[Adapter | None] = []  # by choice; None stands for the model itself
        self.version = 0  # of the weights, from the first token on
        self.replica = 0  # that gave the latest token

    def add_choice(self, request: EngineRequest, params: SamplingParams) -> None:
        index = len(self.open)
        self.open[request.id] = (
            _PooledChoice(index)
            if request.pooling
            else _Choice(index, request, params, self._tokenizer)
        )
        self.adapters.append(None)
        self.command.requests.append(request)

    def process(self, event: RequestEvent) -> Delta | None:
        """Returns None for a token that arrives after its choice met a stop string."""
        if isinstance(event, Exception):
            raise event
        if event.id not in self.open:
            return None
        if event.error is not None:
            if event.error_field is not None:
                raise RequestError(event.error, event.error_field)
            raise RankwiseError(event.error)
        self.version, self.replica = event.version, event.replica
        delta = self.open[event.id].process(event)
        if delta.finish_reason:
            del self.open[event.id]
        return delta
