"""Choosing the guesses that each step checks, and counting how they fare."""

import itertools
from collections.abc import Iterable, Iterator, Mapping

from rankwise.serve._engine.protocol import DraftStats
from rankwise.serve._engine.sequence import Sequence
from rankwise.serve._engine.sizing import EnginePlan
from rankwise.serve._engine.speculation.costs import CostModel, Costs, StepTiming
from rankwise.serve._engine.speculation.draft_model import DraftCache, ModelDrafter
from rankwise.serve._engine.speculation.ngram import NgramDrafter
from rankwise.serve._speculative_config import SpeculativeConfig
from rankwise.serve._step import Chunk, StepResult

_CPU_FREE_ROWS, _GPU_FREE_ROWS = 6, 64


def speculator_of(plan: EnginePlan, blocks: int) -> "Speculator | None":
    if plan.speculation is None:
        return None
    cache = None
    if plan.draft is not None:
        length = plan.draft.settings.max_length
        cache = DraftCache(blocks, length, plan.options.enable_prefix_caching)
    costs = CostModel(_GPU_FREE_ROWS if plan.settings.device == "cuda" else _CPU_FREE_ROWS)
    return Speculator(plan.speculation, plan.settings.model.spec.vocab_size, costs, cache)


def worth_checking(guesses: Iterable[tuple[int, float]], cost: float) -> Iterator[int]:
    """A guess counts only if all before it were right, so the chances multiply."""
    chance = 1.0
    for token, own_chance in guesses:
        if (chance := chance * own_chance) < cost:
            return
        yield token


class Speculator:
    def __init__(
        self,
        config: SpeculativeConfig,
        vocab_size: int,
        costs: CostModel,
        draft_cache: DraftCache | None = None,
    ) -> None:
        self._config, self._vocab_size, self._costs = config, vocab_size, costs
        self._draft_cache = draft_cache
        self._drafters: dict[Sequence, NgramDrafter | ModelDrafter] = {}
        self._stats = DraftStats(accepted=[0] * config.num_speculative_tokens)

    def stats(self) -> DraftStats:
        return DraftStats(self._stats.drafts, self._stats.tokens, list(self._stats.accepted))

    def costs(self, batch: Mapping[Sequence, Chunk]) -> Costs | None:
        """None if the step should have no guesses."""
        if len(batch) >= (self._config.disable_by_batch_size or len(batch) + 1):
            return None
        if not self._config.adaptive:
            return Costs(0, 0)
        # A prompt's rows keep the cores busy, so a guess would cost as much as a sure token.
        return self._costs.costs(len(batch)) if _only_decodes(batch) else None

    def draft(self, sequence: Sequence, costs: Costs, budget: int) -> list[int]:
        most = min(self._config.num_speculative_tokens, sequence.draft_room, budget)
        tokens = worth_checking(self._drafter(sequence).guesses(), costs.row)
        # A draft model's vocabulary may be padded further.
        known = itertools.takewhile(lambda token: token < self._vocab_size, tokens)
        return list(itertools.islice(known, most))

    def look_ahead(self, sequence: Sequence, chunk: Chunk, costs: Costs, budget: int) -> int:
        """Has a draft model guess for the next step. Returns the part of `budget` that it takes."""
        if isinstance(drafter := self._drafter(sequence), ModelDrafter):
            count = self._config.num_speculative_tokens
            chunk.lookahead = drafter.lookahead(chunk, count, costs.row + costs.draft, budget)
        return len(chunk.lookahead.tokens) if chunk.lookahead else 0

    def _drafter(self, sequence: Sequence) -> NgramDrafter | ModelDrafter:
        if sequence not in self._drafters:
            lengths = self._config.prompt_lookup_min, self._config.prompt_lookup_max
            self._drafters[sequence] = (
                ModelDrafter(sequence, self._draft_cache)
                if self._draft_cache
                else NgramDrafter(sequence.tokens, *lengths)
            )
        return self._drafters[sequence]

    def observe(self, sequence: Sequence) -> None:
        """After each new token."""
        if drafter := self._drafters.get(sequence):
            drafter.observe(sequence.tokens[-1])

    def count(self, drafted: int, accepted: int) -> None:
        self._stats.drafts += 1
        self._stats.tokens += drafted
        for position in range(accepted):
            self._stats.accepted[position] += 1

    def complete(self, batch: Mapping[Sequence, Chunk], result: StepResult, tokens: int) -> None:
        """After observing the step's `tokens`."""
        asked = {sequence: chunk.lookahead for sequence, chunk in batch.items() if chunk.lookahead}
        for sequence, proposal in zip(asked, result.proposals, strict=True):
            if isinstance(drafter := self._drafters.get(sequence), ModelDrafter):
                drafter.receive(proposal)
        if not _only_decodes(batch):
            return
        rows = sum(len(chunk.tokens) for chunk in batch.values())
        timing = StepTiming(len(batch), rows, tokens, result.seconds)
        # The time in which the draft model read old tokens is no measure of what a guess costs.
        if not any(lookahead.tokens for lookahead in asked.values()):
            drafted = sum(len(proposal.tokens) for proposal in result.proposals)
            timing = timing._replace(drafted=drafted, draft_seconds=result.draft_seconds)
        self._costs.record(timing)

    def forget(self, sequence: Sequence) -> None:
        if isinstance(drafter := self._drafters.pop(sequence, None), ModelDrafter):
            drafter.close()

    def reset(self) -> None:
        """The workers' caches are lost. Every sequence has been forgotten."""
        if self._draft_cache is not None:
            self._draft_cache.reset()


def _only_decodes(batch: Mapping[Sequence, Chunk]) -> bool:
    return all(chunk.decodes for chunk in batch.values())
