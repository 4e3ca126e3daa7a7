"""Running the draft model at the end of a step, to guess the tokens of the next.

It samples with the request's own settings and noise, so it picks what the served model will as
often as their odds allow.
"""

import math
from collections.abc import Callable, Sequence

import msgspec

from rankwise.serve._step import (
    Chunk,
    LogitsConstraints,
    Lookahead,
    Proposal,
    Sample,
    accepted_samples,
    confidence_level,
)
from rankwise.serve._worker.logits_tasks import constraints_after, samples_by_chunk

DraftPass = Callable[[list[Chunk]], list[Sample]]


def propose(
    compute: DraftPass, vocab_size: int, chunks: Sequence[Chunk], samples: list[Sample]
) -> list[Proposal]:
    """One for each chunk with a lookahead. `samples` are the served model's.

    `vocab_size` is the draft model's. The served model may have more tokens.
    """
    drafts = [
        _Draft(chunk, chunk.lookahead, own, vocab_size)
        for chunk, own in zip(chunks, samples_by_chunk(chunks, samples), strict=True)
        if chunk.lookahead
    ]
    while passes := {draft: chunk for draft in drafts if (chunk := draft.take_chunk())}:
        guessing = [draft for draft, chunk in passes.items() if chunk.sampling]
        for draft, sample in zip(guessing, compute(list(passes.values())), strict=True):
            draft.add(sample)
    return [draft.proposal for draft in drafts]


class _Draft:
    def __init__(
        self, chunk: Chunk, lookahead: Lookahead, samples: list[Sample], vocab_size: int
    ) -> None:
        assert chunk.sampling is not None
        self._lookahead, self._vocab_size, self._chance = lookahead, vocab_size, 1.0
        biases = {x: bias for x, bias in chunk.sampling.logit_bias.items() if x < vocab_size}
        self._sampling = msgspec.structs.replace(chunk.sampling, logprobs=0, logit_bias=biases)
        self._constraints = chunk.constraints
        accepted = accepted_samples(chunk, samples)
        self._new = [sample.token for sample in accepted if sample.token is not None]
        known = chunk.end - chunk.drafted
        self._count = min(lookahead.count, lookahead.end - known - len(self._new))
        start, self._unread = lookahead.start, list(lookahead.tokens)
        if self._count > 0 and len(self._new) == len(accepted):
            # The cache may have the accepted guesses, but never the token after them.
            start = min(start, known + len(self._new) - 1)
            self._unread += self._new[max(0, start - known) :]
        else:
            start, self._count = min(start, known), 0
        self.proposal = Proposal([], [], start)

    def take_chunk(self) -> Chunk | None:
        if not self._unread:
            return None
        chunk = Chunk(self._unread, self.proposal.cached, self._lookahead.blocks)
        self._unread, self.proposal.cached = [], chunk.end
        if self._count:
            chunk.sampling, chunk.constraints = self._sampling, self._penalties()
        return chunk

    def _penalties(self) -> LogitsConstraints | None:
        """Only the engine knows which tokens a later position rules out, and drops such guesses."""
        if (after := constraints_after(self._constraints, self._new)) is None:
            return None
        return LogitsConstraints(
            [token for token in after.repeated if token < self._vocab_size],
            [token for token in after.generated if token < self._vocab_size],
        )

    def add(self, sample: Sample) -> None:
        if sample.token is None or sample.logprobs is None:
            return
        level = confidence_level(math.exp(sample.logprobs[0][1]))
        self.proposal.tokens.append(sample.token)
        self.proposal.levels.append(level)
        self._new.append(sample.token)
        self._chance *= self._lookahead.chances[level]
        if len(self.proposal.tokens) < self._count and self._chance >= self._lookahead.least_chance:
            self._unread = [sample.token]
