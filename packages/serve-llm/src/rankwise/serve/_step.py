"""What the engine and the workers tell each other about one step."""

import msgspec

from rankwise.comm._channels.codec import Message

# Tokens in a block of the KV cache. The native kernels' panels are this wide.
BLOCK_TOKENS = 32


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class Draw(msgspec.Struct, array_like=True, frozen=True):
    """How to pick a sequence's next token."""

    temperature: float
    top_p: float
    top_k: int
    seed: int
    choice: int
    logprobs: int | None


class Chunk(msgspec.Struct, array_like=True):
    """Consecutive tokens of one sequence, from position `start`."""

    tokens: list[int]
    start: int
    blocks: list[int]
    draw: Draw | None = None  # only if these are the sequence's last known tokens

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Step(Message):
    chunks: list[Chunk]


class Sample(msgspec.Struct, array_like=True):
    token: int | None  # None if the logits were not finite
    # If asked for, (token, logprob, rank): the chosen token's first, then the likeliest in order.
    logprobs: list[tuple[int, float, int]] | None = None


class StepResult(Message):
    samples: list[Sample]  # one for each chunk with a draw
