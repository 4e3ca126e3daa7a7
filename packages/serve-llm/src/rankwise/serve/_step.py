"""What the engine and the workers tell each other about one step."""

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

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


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


class StepResult(Message):
    samples: list[Sample]  # by chunk: one for each scored token, then the sampled one
    pooled: list[bytes] = []  # noqa: RUF012 (float64 sums, for the chunks with pooled rows)
