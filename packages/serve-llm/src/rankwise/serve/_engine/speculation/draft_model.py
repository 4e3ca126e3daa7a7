"""The engine's side of a draft model: its KV cache, and what to ask of it in each step.

The model drafts at the end of a step, for the next one. Its cache catches up with a sequence only
once drafting pays, so that a busy server spends nothing on it.
"""

from collections import deque
from collections.abc import Iterator

from rankwise.serve._engine.kv_cache import BlockTable, KvCacheManager, PoolShape
from rankwise.serve._engine.sequence import Sequence
from rankwise.serve._engine.speculation.acceptance import AcceptanceRates
from rankwise.serve._step import BLOCK_TOKENS, Chunk, Lookahead, Proposal

# By `confidence_level`, and last for a guess that is not yet made.
_PRIORS = (0.25, 0.42, 0.58, 0.74, 0.87, 0.97, 0.65)
_ANY = -1
_CATCH_UP_COST = 0.1  # of reading one token of the past, as a share of a guess's cost


class DraftCache:
    def __init__(self, blocks: int, max_length: int, caches_prefixes: bool) -> None:
        self.max_length, self.caches_prefixes = max_length, caches_prefixes
        self._blocks = blocks
        self.reset()

    def reset(self) -> None:
        self.manager = KvCacheManager([PoolShape(self._blocks)], self.max_length)


class ModelDrafter:
    """Of one sequence."""

    def __init__(self, sequence: Sequence, cache: DraftCache) -> None:
        self._sequence, self._cache = sequence, cache
        self._acceptance = AcceptanceRates(_PRIORS)
        self._tables: list[BlockTable] = []
        self._proposed: deque[tuple[int, int]] = deque()  # with their confidence levels
        self._cached = 0  # tokens in the draft's cache, if the proposed ones are right
        self._published = 0  # blocks

    def observe(self, token: int) -> None:
        """Call it once the token is the sequence's last."""
        if not self._proposed:
            self._acceptance.fade(_ANY)
            return
        guess, level = self._proposed.popleft()
        for kind in (level, _ANY):
            self._acceptance.record(kind, guess == token)
        if guess != token:
            self._proposed.clear()
            self._cached = min(self._cached, len(self._sequence.tokens) - 1)

    def guesses(self) -> Iterator[tuple[int, float]]:
        return ((token, self._acceptance.rates[level]) for token, level in self._proposed)

    def lookahead(self, chunk: Chunk, count: int, cost: float, budget: int) -> Lookahead | None:
        """Asks for up to `count` guesses that each cost `cost`, after at most `budget` old rows."""
        tokens, rates = self._sequence.tokens, self._acceptance.rates
        # The sequence's last token is sampled in any case, so a guess at it saves nothing.
        end = min(self._sequence.request.max_length - 1, self._cache.max_length)
        if cost >= rates[_ANY] or len(tokens) + 1 >= end:
            return None
        if not self._reserve(min(chunk.end + count, end)):
            return None
        start = self._cached
        most_gain = (rates[_ANY] - cost) * (end - len(tokens))
        if (len(tokens) - start) * _CATCH_UP_COST * cost > most_gain:
            return None
        missing = tokens[start : start + budget]
        self._cached += len(missing)
        self._publish(min(self._cached, len(tokens)))
        if self._cached < len(tokens):
            return Lookahead(missing, start, self._tables[0].blocks) if missing else None
        least = cost / rates[_ANY]
        return Lookahead(missing, start, self._tables[0].blocks, count, end, rates[:_ANY], least)

    def _reserve(self, length: int) -> bool:
        cache = self._cache
        if self._tables:
            return cache.manager.advance(self._tables, 0, length)
        known = len(self._sequence.tokens) if cache.caches_prefixes else 0
        if (admitted := cache.manager.admit(self._sequence.digests(known), length, 0)) is None:
            return False
        self._tables, self._cached = admitted
        self._published = self._cached // BLOCK_TOKENS
        return True

    def _publish(self, length: int) -> None:
        if self._cache.caches_prefixes and length // BLOCK_TOKENS > self._published:
            digests = self._sequence.digests(length)
            for index in range(self._published, len(digests)):
                self._cache.manager.publish(self._tables, index, digests[index])
            self._published = len(digests)

    def receive(self, proposal: Proposal) -> None:
        """Call it after observing the step's tokens."""
        self._proposed = deque(zip(proposal.tokens, proposal.levels, strict=True))
        self._cached = proposal.cached

    def close(self) -> None:
        self._cache.manager.clear(self._tables)
