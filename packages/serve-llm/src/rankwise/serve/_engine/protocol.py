"""What the frontend and the engine tell each other, whether or not they share a process."""

from typing import Literal

import msgspec
from msgspec.structs import replace

from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.messages import Message
from rankwise.serve._adapter import AdapterWeights
from rankwise.serve._reasoning import Thinking
from rankwise.serve._step import Logprobs, Pooling, SamplingMetadata
from rankwise.serve._weight_update.protocol import (
    AbortPush,
    PushEvent,
    ReplicaAnswer,
    ReplicaCommand,
    StartPush,
)

FinishReason = Literal["stop", "length", "error"]


class EngineRequest(msgspec.Struct, array_like=True):
    """One choice for one prompt."""

    id: int
    prompt: list[int]
    sampling: SamplingMetadata
    max_length: int
    min_length: int = 0
    stop_tokens: frozenset[int] = frozenset()
    prompt_logprobs: int | None = None
    grammar: int | None = None  # an index into `AddRequests.grammars`
    has_own_seed: bool = False  # otherwise the seed in `sampling` is random
    cache_salt: bytes = b""  # only requests with the same one share cached blocks
    allowed: bytes | None = None  # a bit for each token
    bad_words: list[list[int]] = []
    thinking: Thinking = "over"  # the grammar applies after it
    thinking_budget: int | None = None
    adapter: int | None = None  # the id of a `LoadAdapter`
    pooling: Pooling | None = None  # asks for the prompt's embedding, and for no token
    output: list[int] = []  # tokens that another engine gave; this one goes on after them

    def for_choice(self, id: int, choice: int) -> "EngineRequest":
        """A copy for another choice, which shares this request's prompt and lists."""
        return replace(self, id=id, sampling=replace(self.sampling, choice=choice))


class AddRequests(Message):
    """One client request. A prompt's choices follow each other. A replica may get only some."""

    requests: list[EngineRequest]
    grammars: list[str] = []  # noqa: RUF012 (msgspec copies it)

    @property
    def needs_vocabulary(self) -> bool:
        return bool(self.grammars) or any(each.thinking != "over" for each in self.requests)


class PackedRequests(Message):
    """An `AddRequests` for sending between processes: each prompt is held only once."""

    firsts: list[EngineRequest]
    others: list[list[tuple[int, int, list[int]]]]  # for each first: ids, choices and outputs
    grammars: list[str]

    @classmethod
    def of(cls, command: AddRequests) -> "PackedRequests":
        packed = cls([], [], command.grammars)
        for request in command.requests:
            choice, firsts = request.sampling.choice, packed.firsts
            if choice and firsts and request.prompt is firsts[-1].prompt:
                packed.others[-1].append((request.id, choice, request.output))
            else:
                firsts.append(request)
                packed.others.append([])
        return packed

    def unpack(self) -> AddRequests:
        requests = []
        for first, others in zip(self.firsts, self.others, strict=True):
            requests.append(first)
            requests += (replace(first.for_choice(id, n), output=x) for id, n, x in others)
        return AddRequests(requests, self.grammars)


class CancelRequests(Message):
    ids: list[int]
    are_innocent: bool = False  # another replica has computed them, so none need run alone


class LoadAdapter(Message):
    """Sent before the first request that names it. An id is never used twice."""

    id: int
    weights: AdapterWeights


class UnloadAdapter(Message):
    """Requests that were sent before this still get the adapter."""

    id: int


class Vocabulary(Message):
    """Sent before the first request that needs it."""

    tokenizer_json: str
    size: int
    end_tokens: list[int]


EngineCommand = (
    AddRequests
    | CancelRequests
    | LoadAdapter
    | UnloadAdapter
    | Vocabulary
    | StartPush
    | AbortPush
    | ReplicaCommand
)


class Prefill(msgspec.Struct, array_like=True):
    """How a request got to its first token."""

    cached_tokens: int
    queue_seconds: float
    seconds: float


class TokenUpdate(msgspec.Struct, array_like=True):
    """A request's next token."""

    id: int
    token: int
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None  # with the first token; from position 1 on
    finish_reason: FinishReason | None = None
    error: str | None = None
    version: int = 0  # of the weights
    prefill: Prefill | None = None  # with the first token
    error_field: str | None = None  # if the error is the request's own fault
    embedding: bytes | None = None  # float32, not normalised; it comes alone, with the token -1
    replica: int = 0  # set in the frontend


class DraftStats(msgspec.Struct, array_like=True):
    """Totals of speculation. A draft is the tokens that one step checked for one sequence."""

    drafts: int = 0
    tokens: int = 0
    accepted: list[int] = []  # by position in the draft; empty if speculation is off


class Stats(msgspec.Struct, array_like=True):
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0
    # Totals since the start.
    preemptions: int = 0
    prefix_queries: int = 0  # prompt tokens, as the hits are
    prefix_hits: int = 0
    restarts: int = 0
    step_tokens: int = 0
    steps: list[int] = []  # those at index i had up to 2**i tokens
    version: int = 0  # of the weights
    is_merged: bool = False  # the last whole push had an adapter merged in
    loss: str | None = None  # why every request fails, while the workers lack the version
    drafts: DraftStats = msgspec.field(default_factory=DraftStats)


class EngineReport(Message):
    updates: list[TokenUpdate]
    stats: Stats
    is_restarting: bool = False
    failure: Failure | None = None  # set in the engine's final report
    push: PushEvent | None = None
    suspects: list[int] = []  # noqa: RUF012 (requests of a failed step, which are to run alone)
    is_crash: bool = False  # that step raised, or a worker ended by itself
    answer: ReplicaAnswer | None = None
