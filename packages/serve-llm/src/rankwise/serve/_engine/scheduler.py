"""Deciding which tokens each step computes.

Several steps may be under way, one for each pipeline stage. All stages take them in order, so a
block that is freed now can go into the very next step, and so can a prompt's next chunk.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from rankwise.serve._engine.blocks import BlockPool
from rankwise.serve._step import Chunk, Draw, Sample, blocks_for

# Below this, cutting prompts finer to fill the pipeline costs more than it gains.
_SMALLEST_SHARE = 64

FinishReason = Literal["stop", "length", "error"]


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    draw: Draw
    max_length: int
    stop_tokens: frozenset[int]
    blocks: list[int] = field(default_factory=list)
    scheduled: int = 0  # tokens whose keys and values are cached, or on their way
    awaits_sample: bool = False
    is_over: bool = False

    @property
    def unscheduled(self) -> int:
        return 0 if self.awaits_sample else len(self.tokens) - self.scheduled


@dataclass
class Batch:
    chunks: list[Chunk] = field(default_factory=list)
    sampled: list[Sequence] = field(default_factory=list)


@dataclass(frozen=True)
class Update:
    sequence: Sequence
    sample: Sample
    finish_reason: FinishReason | None


@dataclass(frozen=True)
class Limits:
    blocks: int
    step_tokens: int
    sequences: int
    stages: int
    chunked: bool


class Scheduler:
    """First come, first served. When blocks run out the youngest sequence is computed again later,
    so the oldest always gets on."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.pool = BlockPool(limits.blocks)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first, and all older than those waiting

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if not sequence.is_over:
            sequence.is_over = True
            (self.running if sequence.blocks else self.waiting).remove(sequence)
            self._free(sequence)

    def schedule(self) -> Batch | None:
        """The next step, or None if all that could run waits for a step under way."""
        batch, stages = Batch(), self._limits.stages
        budget = self._limits.step_tokens - self._decode(batch)
        self._admit()
        prompts = [
            s for s in self.running if s.unscheduled > 1 or (s.unscheduled and not s.scheduled)
        ]
        # A share of the work for each stage, so that none stands idle.
        share = max(_SMALLEST_SHARE, -(-sum(s.unscheduled for s in prompts) // stages))
        for sequence in prompts:
            count = sequence.unscheduled
            if self._limits.chunked:
                count = min(count, budget, share)
            if not 0 < count <= budget or share <= 0:
                break
            self._put(batch, sequence, count)
            budget, share = budget - count, share - count
        return batch if batch.chunks else None

    def _decode(self, batch: Batch) -> int:
        """Adds sequences that need one more token computed, and returns how many."""
        most = min(self._limits.step_tokens, -(-len(self.running) // self._limits.stages))
        index = 0
        while index < len(self.running) and len(batch.chunks) < most:
            sequence = self.running[index]
            if sequence.unscheduled == 1 and sequence.scheduled and self._grow(sequence):
                self._put(batch, sequence, 1)
            index += 1
        return len(batch.chunks)

    def _grow(self, sequence: Sequence) -> bool:
        """Finds room for the sequence's newest token. False if it had to give way itself."""
        if blocks_for(len(sequence.tokens)) > len(sequence.blocks):
            if not self.pool:
                youngest = self.running.pop()
                self._free(youngest)
                self.waiting.appendleft(youngest)
                if youngest is sequence:
                    return False
            sequence.blocks += self.pool.take(1)
        return True

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._limits.sequences:
            sequence = self.waiting[0]
            needed = blocks_for(len(sequence.tokens))
            # A spare block for each that runs, or the newcomer would soon be put out again.
            if sequence.awaits_sample or needed + len(self.running) > len(self.pool):
                return
            sequence.blocks = self.pool.take(needed)
            self.running.append(self.waiting.popleft())

    def _put(self, batch: Batch, sequence: Sequence, count: int) -> None:
        start, end = sequence.scheduled, sequence.scheduled + count
        sequence.scheduled, sequence.awaits_sample = end, end == len(sequence.tokens)
        draw = sequence.draw if sequence.awaits_sample else None
        blocks = sequence.blocks[: blocks_for(end)]
        batch.chunks.append(Chunk(sequence.tokens[start:end], start, blocks, draw))
        if draw:
            batch.sampled.append(sequence)

    def _free(self, sequence: Sequence) -> None:
        self.pool.give_back(sequence.blocks)
        sequence.blocks, sequence.scheduled = [], 0

    def complete(self, batch: Batch, samples: list[Sample]) -> list[Update]:
        updates = []
        for sequence, sample in zip(batch.sampled, samples, strict=True):
            sequence.awaits_sample = False
            if sequence.is_over:
                continue
            if sample.token is not None:
                sequence.tokens.append(sample.token)
            reason = _finish_reason(sequence, sample)
            if reason:
                self.remove(sequence)
            updates.append(Update(sequence, sample, reason))
        return updates


def _finish_reason(sequence: Sequence, sample: Sample) -> FinishReason | None:
    if sample.token is None:
        return "error"
    if sample.token in sequence.stop_tokens:
        return "stop"
    return "length" if len(sequence.tokens) >= sequence.max_length else None
