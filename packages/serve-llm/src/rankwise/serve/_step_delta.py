"""A step as it travels: only what differs from the steps before it.

The engine's `StepEncoder` knows what each worker's `StepDecoder` holds of a sequence, because
every worker takes every step, in order. A step that fails skips the later stages, so the engine
then begins again with a new encoder.
"""

from array import array
from collections import defaultdict
from collections.abc import MutableSequence, Sequence

import msgspec

from rankwise.comm import RankwiseError
from rankwise.comm.runtime.messages import Message
from rankwise.serve._adapter import AdapterWeights
from rankwise.serve._step import (
    Chunk,
    LogitsConstraints,
    Lookahead,
    SamplingMetadata,
    Scoring,
    Step,
    TokenLimits,
)

# How many of a list's items stay, and the items that follow them.
Splice = tuple[int, list[int]]

_UNCONSTRAINED = LogitsConstraints()


class ChunkDelta(msgspec.Struct, array_like=True, omit_defaults=True):
    """A `Chunk`. Trailing defaults take no bytes, so those that seldom change come last."""

    sequence: int
    tokens: list[int]
    start: int
    is_sampled: bool = True
    drafted: int = 0
    adapter: int | None = None
    is_long: bool = False
    pooled_rows: int = 0
    scoring: Scoring | None = None
    draft_limits: list[TokenLimits] = []
    lookahead: Lookahead | None = None
    # From here on, None means unchanged.
    blocks: Splice | None = None
    window_blocks: Splice | None = None
    repeated: Splice | None = None
    generated: Splice | None = None
    banned: Splice | None = None
    allowed: bytes | None = None  # empty if all tokens now are
    sampling: SamplingMetadata | None = None


class StepDelta(Message):
    number: int  # at 0, workers first forget every sequence
    chunks: list[ChunkDelta]
    finished: list[int]  # sequences to forget first
    adapters: dict[int, AdapterWeights]


class _SentList:
    def __init__(self) -> None:
        self._items: Sequence[int] = []
        self._count = 0

    def splice_to(self, items: Sequence[int]) -> Splice | None:
        """The very same list can only have grown, so its old items are not even read."""
        kept = min(self._count, len(items))
        if items is not self._items and items[:kept] != self._items[:kept]:
            kept = 0
        is_unchanged = kept == self._count == len(items)
        self._items, self._count = items, len(items)
        return None if is_unchanged else (kept, list(items[kept:]))


class _SentSequence:
    def __init__(self) -> None:
        self._blocks, self._window_blocks = _SentList(), _SentList()
        self._repeated, self._generated, self._banned = _SentList(), _SentList(), _SentList()
        self._allowed: bytes | None = None
        self._sampling: SamplingMetadata | None = None

    def delta_of(self, chunk: Chunk) -> ChunkDelta:
        delta = ChunkDelta(
            chunk.sequence,
            chunk.tokens,
            chunk.start,
            chunk.sampling is not None,
            chunk.drafted,
            chunk.adapter,
            chunk.is_long,
            chunk.pooled_rows,
            chunk.scoring,
            chunk.draft_limits,
            chunk.lookahead,
            self._blocks.splice_to(chunk.blocks),
            self._window_blocks.splice_to(chunk.window_blocks or []),
        )
        if delta.is_sampled:
            constraints = chunk.constraints or _UNCONSTRAINED
            delta.repeated = self._repeated.splice_to(constraints.repeated)
            delta.generated = self._generated.splice_to(constraints.generated)
            delta.banned = self._banned.splice_to(constraints.banned)
            if constraints.allowed != self._allowed:
                self._allowed, delta.allowed = constraints.allowed, constraints.allowed or b""
            if chunk.sampling != self._sampling:
                self._sampling = delta.sampling = chunk.sampling
        return delta


class StepEncoder:
    def __init__(self) -> None:
        self._number = 0
        self._sent: defaultdict[int, _SentSequence] = defaultdict(_SentSequence)
        self._finished: list[int] = []

    def forget(self, sequence: int) -> None:
        """Workers do so with the next step."""
        if self._sent.pop(sequence, None):
            self._finished.append(sequence)

    def encode(self, step: Step) -> StepDelta:
        chunks = [self._sent[chunk.sequence].delta_of(chunk) for chunk in step.chunks]
        delta = StepDelta(self._number, chunks, self._finished, step.adapters)
        self._number, self._finished = self._number + 1, []
        return delta


class _HeldSequence:
    def __init__(self) -> None:
        # As the kernels read them, so that packing a batch only copies bytes.
        self._blocks, self._window_blocks = array("i"), array("i")
        self._constraints = LogitsConstraints()
        self._sampling: SamplingMetadata | None = None

    def chunk_of(self, delta: ChunkDelta) -> Chunk:
        constraints = self._constraints
        _apply(delta.blocks, self._blocks)
        _apply(delta.window_blocks, self._window_blocks)
        _apply(delta.repeated, constraints.repeated)
        _apply(delta.generated, constraints.generated)
        _apply(delta.banned, constraints.banned)
        if delta.allowed is not None:
            constraints.allowed = delta.allowed or None
        self._sampling = delta.sampling or self._sampling
        return Chunk(
            delta.tokens,
            delta.start,
            self._blocks,
            self._sampling if delta.is_sampled else None,
            constraints if delta.is_sampled and constraints != _UNCONSTRAINED else None,
            delta.scoring,
            self._window_blocks or None,
            delta.adapter,
            delta.is_long,
            delta.pooled_rows,
            delta.sequence,
            delta.drafted,
            delta.draft_limits,
            delta.lookahead,
        )


def _apply(splice: Splice | None, items: MutableSequence[int]) -> None:
    if splice is not None:
        kept, added = splice
        del items[kept:]
        items.extend(added)


class StepDecoder:
    def __init__(self) -> None:
        self._expected = 0
        self.held: defaultdict[int, _HeldSequence] = defaultdict(_HeldSequence)

    def decode(self, delta: StepDelta) -> Step:
        """The result is valid until the next call."""
        if delta.number == 0:
            self.held.clear()
        elif delta.number != self._expected:
            raise RankwiseError(f"step {delta.number} builds on one that failed before this worker")
        for sequence in delta.finished:
            del self.held[sequence]
        chunks = [self.held[each.sequence].chunk_of(each) for each in delta.chunks]
        self._expected = delta.number + 1
        return Step(chunks, delta.adapters)
