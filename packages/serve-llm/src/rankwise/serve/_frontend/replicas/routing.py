"""Choosing a replica for a sequence: where its prefix is cached, unless that one is overloaded."""

import bisect
import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from rankwise.serve._engine.protocol import EngineRequest
from rankwise.serve._step import BLOCK_TOKENS

# A shorter prefix, such as a chat template's, is no reason to share a replica's steps.
_LEAST_SAVING = 64
_PROMPT_TOKENS_PER_SEQUENCE = 512  # this many, not yet computed, weigh as much as a sequence
_MEAN_OVER = 32  # routings


class Candidate(NamedTuple):
    load: float  # in sequences
    mean_load: float
    cached_tokens: int  # of this prompt
    computed_tokens: int  # of all prompts so far


def choose(candidates: Sequence[Candidate], prompt_tokens: int) -> int:
    """The index of the best. Of idle ones that is the least used, so that prefixes spread."""
    idlest = min(candidates, key=lambda x: (x.load, x.computed_tokens))
    fit = (each for each in candidates if not _is_overloaded(each, idlest))
    warmest = min(fit, key=lambda x: (-x.cached_tokens, x.load, x.computed_tokens))
    saving = warmest.cached_tokens - idlest.cached_tokens
    is_free = warmest.load == idlest.load and 2 * saving >= prompt_tokens
    return candidates.index(warmest if saving >= _LEAST_SAVING or is_free else idlest)


def _is_overloaded(replica: Candidate, idlest: Candidate) -> bool:
    """Then its prefix is worth computing on another. By chance, loads differ by about their square
    root, and a prefix copied for that is wasted. So the gap must be wider, or must have lasted."""
    gap, mean_gap = replica.load - idlest.load, replica.mean_load - idlest.mean_load
    has_lasted = gap > 0 and mean_gap > 1 + 1.5 * math.sqrt(idlest.mean_load)
    return has_lasted or gap >= 6 + 2.5 * math.sqrt(idlest.load)


def block_hashes(request: EngineRequest) -> list[int]:
    """One for each full block of the prompt, and all before it. A collision only misroutes."""
    hashes, latest = [], hash((request.cache_salt, request.adapter))
    for block in zip(*[iter(request.prompt)] * BLOCK_TOKENS, strict=False):
        hashes.append(latest := hash((latest, block)))
    return hashes


class ReplicaLoad:
    """What was sent to a replica. Its reports would come too late for a burst of requests."""

    def __init__(self, cache_blocks: int) -> None:
        self.sequences = self.pending_tokens = self._computed_tokens = 0
        self.mean = 0.0
        self._capacity = cache_blocks
        self._blocks: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._latest: list[int] = []

    @property
    def now(self) -> float:
        return self.sequences + self.pending_tokens / _PROMPT_TOKENS_PER_SEQUENCE

    def candidate(self, hashes: list[int]) -> Candidate:
        blocks = bisect.bisect_left(hashes, True, key=lambda each: each not in self._blocks)
        return Candidate(self.now, self.mean, blocks * BLOCK_TOKENS, self._computed_tokens)

    def add(self, hashes: list[int], uncached_tokens: int) -> None:
        self.sequences += 1
        self.pending_tokens += uncached_tokens
        self._computed_tokens += uncached_tokens
        if hashes is not self._latest:  # as it is for a prompt's other choices
            self._latest = hashes
            for each in reversed(hashes):  # so that a block never outlasts those before it
                self._blocks[each] = None
                self._blocks.move_to_end(each)
            while len(self._blocks) > self._capacity:
                self._blocks.popitem(last=False)

    def forget_prefixes(self) -> None:
        self._blocks, self._latest, self._computed_tokens = OrderedDict(), [], 0


def route(loads: Sequence[ReplicaLoad], hashes: list[int], tokens: int) -> tuple[int, int]:
    """Adds a sequence to the best of `loads`. Returns its index, and the tokens left to compute."""
    candidates = [load.candidate(hashes) for load in loads]
    index = choose(candidates, tokens)
    for load in loads:
        load.mean += (load.now - load.mean) / _MEAN_OVER
    uncached = tokens - candidates[index].cached_tokens
    loads[index].add(hashes, uncached)
    return index, uncached
