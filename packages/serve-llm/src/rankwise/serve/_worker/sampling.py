"""Picking a token from one row of logits.

It is Gumbel-max with noise keyed on (seed, choice, position, token id), so a draw depends on
nothing else: not on the batch, and not on how often the sequence was computed before.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankwise.comm.runtime.failures import describe
from rankwise.serve._step import LogitsConstraints, Logprobs, Sample, SamplingMetadata

Floats = NDArray[np.float32]

_TINY, _HUGE = 1e-30, 1e30  # factors that float32 can still multiply by


class Pick(NamedTuple):
    """Asks for the token at `position`."""

    draw: SamplingMetadata
    restraints: LogitsConstraints | None
    position: int


class Score(NamedTuple):
    """Asks for the logprobs of a known token, and of so many of the likeliest."""

    token: int
    likeliest: int


Question = Pick | Score


def answer(logits: Floats, question: Question) -> Sample:
    try:
        return sample(logits, *question) if isinstance(question, Pick) else score(logits, *question)
    except Exception as error:  # it must not take the step's other rows with it
        return failed(error)


def failed(error: Exception) -> Sample:
    return Sample(None, error=f"{type(error).__name__}: {describe(error):.1000}")


def sample(
    logits: Floats, draw: SamplingMetadata, restraints: LogitsConstraints | None, position: int
) -> Sample:
    with np.errstate(over="ignore"):  # what overflows is a token that has no chance
        scores = _adjust(logits, draw, restraints) if restraints or draw.logit_bias else logits
        token = int(scores.argmax())  # a NaN wins, and so is caught here
        if not np.isfinite(scores[token]):
            return Sample(None)
        if draw.temperature > 0:
            temperature = np.float32(usable_temperature(draw))
            token = _race(np.exp((scores - scores[token]) / temperature), token, draw, position)
    return Sample(token) if draw.logprobs is None else score(logits, token, draw.logprobs)


def usable_temperature(draw: SamplingMetadata) -> float:
    return min(max(draw.temperature, _TINY), _HUGE)


def _adjust(logits: Floats, draw: SamplingMetadata, restraints: LogitsConstraints | None) -> Floats:
    scores, restraints = logits.copy(), restraints or LogitsConstraints()
    scores[list(draw.logit_bias)] += np.array(list(draw.logit_bias.values()), np.float32)
    seen, penalty = scores[restraints.repeated], np.float32(draw.repetition_penalty)
    scores[restraints.repeated] = np.where(seen > 0, seen / penalty, seen * penalty)
    tokens, costs = costs_of_repeats(draw, restraints)
    scores[tokens] -= costs
    scores[restraints.banned] = -np.inf
    if restraints.allowed is not None:
        mask = np.frombuffer(restraints.allowed, np.uint8)
        scores[np.unpackbits(mask, count=len(scores), bitorder="little") == 0] = -np.inf
    return scores


def costs_of_repeats(
    draw: SamplingMetadata, restraints: LogitsConstraints
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The tokens that the presence and frequency penalties apply to, and what each loses."""
    tokens, counts = np.unique(np.array(restraints.generated, np.int64), return_counts=True)
    return tokens, draw.frequency_penalty * counts + draw.presence_penalty


def noise_source(draw: SamplingMetadata, position: int) -> np.random.PCG64:
    key = np.random.SeedSequence([draw.seed >> 32, draw.seed % 2**32, draw.choice, position])
    return np.random.PCG64(key)


def uniform_noise(draw: SamplingMetadata, position: int, tokens: int) -> NDArray[np.float64]:
    """By token id, strictly between 0 and 1."""
    bits = noise_source(draw, position).random_raw(tokens) >> np.uint64(12)
    return (bits.view(np.int64) + 0.5) * 2.0**-52


def _race(weights: Floats, best: int, draw: SamplingMetadata, position: int) -> int:
    """Gumbel-max without logarithms of the weights: the least of (exponential noise / weight)."""
    uniform = uniform_noise(draw, position, len(weights))
    # The noise is at least `uniform`, so few tokens can beat the likeliest, whose weight is 1.
    rivals = np.flatnonzero(uniform <= weights * -np.log1p(-uniform[best]))
    rivals = rivals[weights[rivals] >= _cutoff(weights, draw)]
    return int(rivals[(-np.log1p(-uniform[rivals]) / weights[rivals]).argmin()])


def _cutoff(weights: Floats, draw: SamplingMetadata) -> float:
    """The lowest weight that min-p, then top-k, then top-p let through. Ties all pass."""
    cutoff = draw.min_p
    if 0 < draw.top_k < len(weights):
        cutoff = max(cutoff, float(np.partition(weights, -draw.top_k)[-draw.top_k]))
    if draw.top_p == 1:
        return cutoff
    kept = weights[weights >= cutoff] if cutoff else weights
    total = kept.sum(dtype=np.float64)
    # Weights below this can't add up to 1 - top_p of the total, so they need no sorting.
    descending = np.sort(kept[kept >= (1 - draw.top_p) * total / len(kept)])[::-1]
    last = descending.cumsum(dtype=np.float64).searchsorted(draw.top_p * total)
    return float(descending[min(last, len(descending) - 1)])


def score(logits: Floats, token: int, count: int) -> Sample:
    """Logprobs of the model's own distribution, before penalties, temperature and truncation."""
    if not np.isfinite(peak := logits.max()):
        return Sample(None)
    shifted = logits - peak
    log_total = np.float32(np.log(np.exp(shifted).sum(dtype=np.float64)))
    top: list[int] = []
    if count := min(count, len(shifted)):
        likely = np.flatnonzero(shifted >= np.partition(shifted, -count)[-count])
        top = likely[np.argsort(-shifted[likely], kind="stable")][:count].tolist()
    rank = top.index(token) + 1 if token in top else int((shifted > shifted[token]).sum()) + 1
    ranked = [(token, rank), *((each, index + 1) for index, each in enumerate(top))]
    logprobs: Logprobs = [(each, float(shifted[each] - log_total), rank) for each, rank in ranked]
    return Sample(token, logprobs)
