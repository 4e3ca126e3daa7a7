"""Deciding which tokens each step computes.

Several steps may be under way, one for each pipeline stage. All stages take them in order, so a
block that is freed now can go into the very next step, and so can a prompt's next chunk. For the
same reason a block can be shared as soon as the chunk that fills it is scheduled, unless a guess
fills it: then that must first be accepted.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from rankwise.serve._engine.kv_cache import KvCacheManager, PoolShape
from rankwise.serve._engine.protocol import Stats, TokenUpdate
from rankwise.serve._engine.sequence import Sequence, caused_by_request
from rankwise.serve._engine.speculation.speculator import Speculator
from rankwise.serve._step import BLOCK_TOKENS, Chunk, Sample, StepResult, accepted_samples

# Below this, cutting prompts finer to fill the pipeline costs more than it gains.
_MIN_PREFILL = 64
_CHUNKS_PER_STAGE = 12

ScheduledBatch = dict[Sequence, Chunk]


@dataclass(frozen=True)
class SchedulerLimits:
    pools: list[PoolShape]
    step_tokens: int
    sequences: int
    stages: int
    chunked: bool
    caches_prefixes: bool
    adapters: int = 0  # among the running sequences
    long_rope_after: int | None = None


class Scheduler:
    """First come, first served. When blocks run out, the youngest sequence is preempted.

    It is recomputed later, so the oldest always makes progress.
    """

    def __init__(self, limits: SchedulerLimits, speculator: Speculator | None = None) -> None:
        self._limits, self._speculator = limits, speculator
        self.cache = KvCacheManager(limits.pools, limits.step_tokens)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first, and all older than those waiting
        self.errors: dict[Sequence, BaseException] = {}  # from scheduling; the engine removes these
        self._preemptions = self._prefix_queries = self._prefix_hits = self._step_tokens = 0
        self._steps = [0] * ((limits.step_tokens - 1).bit_length() + 1)

    def add(self, sequence: Sequence) -> None:
        """One that comes from another replica in mid-answer goes ahead of all that have none."""
        sequence.long_rope_after = self._limits.long_rope_after
        if sequence.has_output:
            begun = itertools.takewhile(lambda each: each.has_output, self.waiting)
            self.waiting.insert(len(list(begun)), sequence)
        else:
            self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if not sequence.is_over:
            sequence.is_over = True
            self.errors.pop(sequence, None)
            (self.running if sequence.tables else self.waiting).remove(sequence)
            self._free(sequence)

    def reset(self) -> None:
        """Forgets the cache and the steps under way. Every sequence keeps its tokens."""
        while self.running:
            self._preempt_youngest()
        for sequence in self.waiting:
            sequence.awaits_sample = False
        self.cache = KvCacheManager(self._limits.pools, self._limits.step_tokens)
        if self._speculator:
            self._speculator.reset()

    def stats(self) -> Stats:
        totals = (self._preemptions, self._prefix_queries, self._prefix_hits)
        stats = Stats(len(self.running), len(self.waiting), self.cache.usage, *totals)
        stats.step_tokens, stats.steps = self._step_tokens, list(self._steps)
        if self._speculator:
            stats.drafts = self._speculator.stats()
        return stats

    def running_adapters(self) -> set[int]:
        return {s.request.adapter for s in self.running if s.request.adapter is not None}

    def schedule(self) -> ScheduledBatch:
        """The next step. It is empty if every runnable sequence waits for a step under way."""
        # First, because a sequence that is already in the step can't be preempted.
        for each in [sequence for sequence in self.running if sequence.unscheduled > 1]:
            if each.tables:
                self._grow(each)
        batch = self._decode()
        budget = self._limits.step_tokens - len(batch)
        begun = [sequence for sequence in self.running if sequence.unscheduled > 1]
        share = self._prefill_budget(begun)
        prompts = itertools.chain(begun, self._admit_waiting())
        while budget > 0 and share > 0 and (sequence := next(prompts, None)):
            count = sequence.unscheduled
            if self._limits.chunked:
                count = min(count, budget, share)
            if count > budget:
                break
            self._add_chunk(batch, sequence, count)
            budget, share = budget - count, share - count
        if self._speculator and batch:
            self._add_drafts(self._speculator, batch, budget)
        if self._limits.adapters:  # neighbouring rows share a pass over their adapter
            return {sequence: batch[sequence] for sequence in sorted(batch, key=_adapter_order)}
        return batch

    def schedule_alone(self, sequence: Sequence) -> ScheduledBatch:
        """A step with nothing else in it. No other sequence may have one under way."""
        batch: ScheduledBatch = {}
        sequence.may_draft = False  # its guesses may be why the step failed
        if not sequence.tables:
            while self.running:
                self._preempt_youngest()
            self._admit(sequence)
            self.waiting.remove(sequence)
            self.running.append(sequence)
        if sequence.unscheduled and self._grow(sequence):
            self._add_chunk(batch, sequence, min(sequence.unscheduled, self._limits.step_tokens))
        return batch

    def _prefill_budget(self, begun: list[Sequence]) -> int:
        """Prompt tokens for one step. With several stages it is a small part of those that wait,
        since small microbatches shrink the pipeline bubble."""
        free_slots = self._limits.sequences - len(self.running)
        work = sum(s.unscheduled for s in (*begun, *itertools.islice(self.waiting, free_slots)))
        return max(_MIN_PREFILL, -(-work // (1 + _CHUNKS_PER_STAGE * (self._limits.stages - 1))))

    def _decode(self) -> ScheduledBatch:
        """Sequences that need one more token computed."""
        most = min(self._limits.step_tokens, -(-len(self.running) // self._limits.stages))
        batch: ScheduledBatch = {}
        index = 0
        while index < len(self.running) and len(batch) < most:
            sequence = self.running[index]
            if sequence.unscheduled == 1 and self._grow(sequence):
                self._add_chunk(batch, sequence, 1)
            index += 1
        return batch

    def _grow(self, sequence: Sequence) -> bool:
        """Gets the blocks for its next chunk. False if that preempted the sequence."""
        while not self.cache.advance(sequence.tables, sequence.scheduled, len(sequence.tokens)):
            self._preemptions += 1
            if self._preempt_youngest() is sequence:
                return False
        return True

    def _preempt_youngest(self) -> Sequence:
        youngest = self.running.pop()
        self._free(youngest)
        self.waiting.appendleft(youngest)
        return youngest

    def _admit_waiting(self) -> Iterator[Sequence]:
        """Admits lazily, so that a sequence can reuse blocks scheduled just before it."""
        while self.waiting and len(self.running) < self._limits.sequences:
            if self.waiting[0].awaits_sample or not self._admit(self.waiting[0]):
                return
            self.running.append(self.waiting.popleft())
            yield self.running[-1]

    def _admit(self, sequence: Sequence) -> bool:
        length, adapter = len(sequence.tokens), sequence.request.adapter
        if adapter is not None and len(self.running_adapters() | {adapter}) > self._limits.adapters:
            return False
        # The last token is always computed, for its logits.
        may_share = self._limits.caches_prefixes and not sequence.needs_every_row
        digests = sequence.digests(length - 1) if may_share else []
        # Keep a spare block for each running sequence, or this one would soon be preempted.
        if (admitted := self.cache.admit(digests, length, spare=len(self.running))) is None:
            return False
        sequence.tables, sequence.scheduled = admitted
        if may_share and length == len(sequence.request.prompt):
            self._prefix_queries += length
            self._prefix_hits += sequence.scheduled
        return True

    def _add_chunk(self, batch: ScheduledBatch, sequence: Sequence, count: int) -> None:
        try:
            batch[sequence] = chunk = sequence.next_chunk(count)
        except BaseException as error:  # a panic in llguidance is no Exception
            self.errors[sequence] = error
            return
        self._publish(sequence, chunk.start, chunk.end)

    def _add_drafts(self, speculator: Speculator, batch: ScheduledBatch, budget: int) -> None:
        """Guesses take only the rows and blocks that are left over."""
        if (costs := speculator.costs(batch)) is None:
            return
        for sequence, chunk in batch.items():
            if not (chunk.decodes and sequence.may_draft and sequence.has_output):
                continue
            spare = max(0, self.cache.free_blocks - len(self.running))  # as in `_admit`
            room = -chunk.end % BLOCK_TOKENS + spare * BLOCK_TOKENS
            draft = speculator.draft(sequence, costs, min(budget, room))
            if draft and self.cache.advance(sequence.tables, chunk.start, chunk.end + len(draft)):
                try:
                    sequence.add_draft(chunk, draft)
                except BaseException:  # a panic in llguidance, on a token that may never come
                    sequence.may_draft = False
            budget -= chunk.drafted
            budget -= speculator.look_ahead(sequence, chunk, costs, budget)

    def _publish(self, sequence: Sequence, start: int, end: int) -> None:
        if self._limits.caches_prefixes:
            filled = range(start // BLOCK_TOKENS, end // BLOCK_TOKENS)
            digests = sequence.digests(end) if filled else []
            for index in filled:
                self.cache.publish(sequence.tables, index, digests[index])

    def _free(self, sequence: Sequence) -> None:
        self.cache.clear(sequence.tables)
        sequence.tables, sequence.scheduled = [], 0
        if self._speculator:
            self._speculator.forget(sequence)

    def complete(self, batch: ScheduledBatch, result: StepResult) -> list[TokenUpdate]:
        updates: list[TokenUpdate] = []
        unread, sums = iter(result.samples), iter(result.pooled)
        tokens = sum(len(chunk.tokens) for chunk in batch.values())
        self._step_tokens += tokens
        self._steps[(tokens - 1).bit_length()] += 1
        for sequence, chunk in batch.items():
            if chunk.scoring:
                sequence.record_scores(chunk.start, [next(unread) for _ in chunk.scoring.tokens])
            own: list[TokenUpdate] = []
            if chunk.pooled_rows:
                update = sequence.record_pooled(chunk, next(sums))
                own = [update] if update and not sequence.is_over else []
            elif chunk.sampling:
                own = self._accept(sequence, chunk, [*itertools.islice(unread, 1 + chunk.drafted)])
            updates += own
            if own and own[-1].finish_reason:
                self.remove(sequence)
        if self._speculator:
            self._speculator.complete(batch, result, len(updates))
        return updates

    def _accept(self, sequence: Sequence, chunk: Chunk, samples: list[Sample]) -> list[TokenUpdate]:
        """Takes the tokens one by one, as if each had come from a step of its own."""
        sequence.awaits_sample = False
        if sequence.is_over:
            return []
        first, *later = accepted_samples(chunk, samples)
        updates = [self._advance(sequence, first)]
        for sample in later:
            if updates[-1].finish_reason:
                break
            if sequence.tables:  # it may have been preempted meanwhile
                sequence.scheduled += 1
                self._publish(sequence, sequence.scheduled - 1, sequence.scheduled)
            updates.append(self._advance(sequence, sample))
        if self._speculator and chunk.drafted:
            self._speculator.count(chunk.drafted, len(updates) - 1)
        return updates

    def _advance(self, sequence: Sequence, sample: Sample) -> TokenUpdate:
        try:
            update = sequence.advance(sample)
        except BaseException as error:
            return sequence.failure(caused_by_request(error))
        if self._speculator and not update.finish_reason:
            self._speculator.observe(sequence)
        if sequence.has_just_become_long:  # it keeps its place, and is computed again
            self.cache.clear(sequence.tables)
            sequence.scheduled = 0
        return update


def _adapter_order(sequence: Sequence) -> int:
    return -1 if sequence.request.adapter is None else sequence.request.adapter
