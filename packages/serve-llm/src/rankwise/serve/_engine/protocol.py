"""What the frontend and the engine tell each other, whether or not they share a process."""

from typing import Literal

import msgspec
from msgspec.structs import replace

from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.messages import Message
from rankwise.comm.runtime.platform import Place
from rankwise.comm.runtime.resharding import Done, Part, Routes
from rankwise.serve._step import Logprobs, SamplingMetadata

FinishReason = Literal["stop", "length", "error"]


class EngineRequest(msgspec.Struct, array_like=True):
    """One choice for one prompt."""

    id: int
    prompt: list[int]
    draw: SamplingMetadata
    max_length: int
    min_length: int = 0
    stop_tokens: frozenset[int] = frozenset()
    prompt_logprobs: int | None = None
    grammar: int | None = None  # an index into the order's
    has_own_seed: bool = False  # or else `draw` has one that was made up

    def for_choice(self, id: int, choice: int) -> "EngineRequest":
        """It shares the prompt and the lists with this one."""
        return replace(self, id=id, draw=replace(self.draw, choice=choice))


class Add(Message):
    """One request. A prompt's choices follow each other, from choice 0."""

    jobs: list[EngineRequest]
    grammars: list[str] = []  # noqa: RUF012 (msgspec copies it)


class PackedAdd(Message):
    """An `Add` between processes, which holds a prompt once for all its choices."""

    firsts: list[EngineRequest]
    ids: list[list[int]]  # for each of those, by choice
    grammars: list[str]

    @classmethod
    def of(cls, order: Add) -> "PackedAdd":
        packed = cls([], [], order.grammars)
        for job in order.jobs:
            if job.draw.choice == 0:
                packed.firsts.append(job)
                packed.ids.append([])
            packed.ids[-1].append(job.id)
        return packed

    def unpack(self) -> Add:
        jobs = [
            first.for_choice(id, choice)
            for first, ids in zip(self.firsts, self.ids, strict=True)
            for choice, id in enumerate(ids)
        ]
        return Add(jobs, self.grammars)


class Cancel(Message):
    ids: list[int]


class Vocabulary(Message):
    """Comes before the first job with a grammar."""

    tokenizer_json: str
    size: int
    end_tokens: list[int]


class Push(Message):
    """New weights that fit the model. The next may come once this one is done or has failed."""

    places: list[Place]  # by training rank
    held: list[list[Part]]


class CallOff(Message):
    """Ends the push, unless it is too late for that."""

    reason: Failure


Order = Add | Cancel | Vocabulary | Push | CallOff
PushNews = list[Routes] | Done | Failure  # routes are by training rank


def version_name(number: int) -> str:
    """0 is the checkpoint that the server started with. Pushes count up from there."""
    return f"weights-{number}"


class Update(msgspec.Struct, array_like=True):
    """A job's next token."""

    id: int
    token: int
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None  # with the first token; from position 1 on
    finish_reason: FinishReason | None = None
    error: str | None = None
    version: int = 0  # of the weights


class Stats(msgspec.Struct, array_like=True):
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0
    # Totals since the start. The last two count prompt tokens.
    preemptions: int = 0
    prefix_queries: int = 0
    prefix_hits: int = 0


class Report(Message):
    updates: list[Update]
    stats: Stats
    is_restarting: bool = False
    failure: Failure | None = None  # the engine's last word
    push: PushNews | None = None
