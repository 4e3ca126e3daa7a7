"""What the engine and the workers tell each other about one step."""

import bisect
from collections.abc import Sequence
from typing import Literal

import msgspec

from rankwise.comm.runtime.messages import Message
from rankwise.serve._adapter import AdapterWeights

# Tokens in a block of the KV cache. The native kernels' panels are this wide.
BLOCK_TOKENS = 32

Pooling = Literal["last", "mean"]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class SamplingMetadata(msgspec.Struct, array_like=True, frozen=True):
    """How to pick a sequence's next token."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int = 0
    choice: int = 0
    logprobs: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}


class LogitsConstraints(msgspec.Struct):
    """Limits on the next token."""

    repeated: list[int] = []  # for the repetition penalty
    generated: list[int] = []  # for the presence and frequency penalties
    banned: list[int] = []
    allowed: bytes | None = None  # a bit for each token


class Scoring(msgspec.Struct, array_like=True):
    """Asks for the logprobs of the known tokens that follow a chunk's first rows."""

    tokens: list[int]
    top_logprobs: int


class Lookahead(msgspec.Struct, array_like=True):
    """Has the draft model read `tokens` and those that the step gives, and guess the next."""

    tokens: list[int]  # known ones that its cache lacks
    start: int  # how many its cache has, if the chunk's guesses are right
    blocks: list[int]  # of its cache
    count: int = 0  # the most guesses. With 0 it only reads `tokens`
    end: int = 0  # the position at which it stops
    chances: list[float] = []  # that a guess is right, by `confidence_level`
    least_chance: float = 0.0  # it goes on while all of its guesses are this likely to be right


class Proposal(msgspec.Struct, array_like=True):
    """The answer to a `Lookahead`."""

    tokens: list[int]
    levels: list[int]  # each one's `confidence_level`
    cached: int  # tokens that the draft model's cache now has


def confidence_level(probability: float) -> int:
    """From 0 to 5, for the probability that the draft model gave its own guess."""
    return bisect.bisect((0.2, 0.4, 0.6, 0.8, 0.95), probability)


# A `LogitsConstraints`' `banned` and `allowed`.
TokenLimits = tuple[list[int], bytes | None]


class Chunk(msgspec.Struct):
    """Consecutive tokens of one sequence, from position `start`.

    A sequence's chunks may share their block tables and their constraints' lists. A shared list
    may grow, but its items never change: `_step_delta` relies on that.
    """

    tokens: list[int]
    start: int
    blocks: Sequence[int]
    sampling: SamplingMetadata | None = None  # only if these are the sequence's last known tokens
    constraints: LogitsConstraints | None = None
    scoring: Scoring | None = None
    # For the layers that slide, if those have blocks of their own. In either list, a block that no
    # token of the chunk sees is never read, and may be any.
    window_blocks: Sequence[int] | None = None
    adapter: int | None = None  # a LoRA adapter's slot
    is_long: bool = False  # whether LongRoPE takes its long factors
    pooled_rows: int = 0  # the last so many rows' hidden states are added up, for an embedding
    sequence: int = -1  # its request's id
    drafted: int = 0  # the last so many tokens are guesses, and each of their rows is sampled too
    draft_limits: list[TokenLimits] = []  # after each guess, if they can differ from `constraints`
    lookahead: Lookahead | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def draft(self) -> list[int]:
        return self.tokens[len(self.tokens) - self.drafted :]

    @property
    def decodes(self) -> bool:
        return self.sampling is not None and len(self.tokens) == 1 + self.drafted


def trial_chunk(tokens: int, sampling: SamplingMetadata | None) -> Chunk:
    """Belongs to no sequence, and overwrites the first block. Without sampling it is pooled."""
    return Chunk([0] * tokens, 0, [0], sampling, window_blocks=[0], pooled_rows=int(not sampling))


class Step(msgspec.Struct):
    chunks: list[Chunk]
    adapters: dict[int, AdapterWeights] = {}  # to write first, by slot


# (token, logprob, rank): the chosen token's first, then the likeliest in order.
Logprobs = list[tuple[int, float, int]]


class Sample(msgspec.Struct, array_like=True):
    token: int | None  # None if the logits were not finite, or with an error
    logprobs: Logprobs | None = None
    error: str | None = None  # that picking the token raised


def accepted_samples(chunk: Chunk, samples: list[Sample]) -> list[Sample]:
    """Of a chunk's sampled rows, those that follow only right guesses."""
    for index, guess in enumerate(chunk.draft):
        if samples[index].token != guess:
            return samples[: index + 1]
    return samples


class StepResult(Message):
    samples: list[Sample]  # by chunk: one for each scored token, then the sampled ones
    pooled: list[bytes] = []  # noqa: RUF012 (float64 sums, for the chunks with pooled rows)
    seconds: float = 0.0  # that the last stage took, without the draft model
    proposals: list[Proposal] = []  # noqa: RUF012 (for the chunks with a lookahead)
    draft_seconds: float = 0.0
