"""Picking a token from one row of logits.

It is Gumbel-max with noise keyed on (seed, choice, position, token id), so a sample depends on
nothing else: not on the batch, and not on how often the sequence was computed before.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankwise.comm.runtime.failures import describe
from rankwise.serve._kernels import _native
from rankwise.serve._kernels.cpu.ops import instruction_sets
from rankwise.serve._step import LogitsConstraints, Logprobs, Sample, SamplingMetadata

Floats = NDArray[np.float32]

_TINY, _HUGE = 1e-30, 1e30  # factors that float32 can still multiply by


class SampleTask(NamedTuple):
    """Asks for the token at `position`."""

    sampling: SamplingMetadata
    constraints: LogitsConstraints | None
    position: int
    guess: int | None = None  # the result is of use only if the row before it picked this


class ScoreTask(NamedTuple):
    """Asks for the logprobs of a known token, and of the `top_logprobs` likeliest."""

    token: int
    top_logprobs: int


LogitsTask = SampleTask | ScoreTask


def run_tasks(logits: Floats, tasks: Sequence[LogitsTask]) -> list[Sample]:
    """A task for each row. Those that follow a wrong guess are left out, and get no token."""
    samples: list[Sample] = []
    for row, task in zip(logits, tasks, strict=True):
        guess = task.guess if isinstance(task, SampleTask) and samples else None
        is_wasted = guess is not None and samples[-1].token != guess
        samples.append(Sample(None) if is_wasted else run_task(row, task))
    return samples


def run_task(logits: Floats, task: LogitsTask) -> Sample:
    try:
        if isinstance(task, ScoreTask):
            return score(logits, *task)
        return sample(logits, task.sampling, task.constraints, task.position)
    except Exception as error:  # one bad row must not fail the step's other rows
        return failed(error)


def failed(error: Exception) -> Sample:
    return Sample(None, error=f"{type(error).__name__}: {describe(error):.1000}")


def sample(
    logits: Floats, params: SamplingMetadata, constraints: LogitsConstraints | None, position: int
) -> Sample:
    with np.errstate(over="ignore"):  # only tokens with no chance overflow
        scores = (
            _adjust(logits, params, constraints) if constraints or params.logit_bias else logits
        )
        token = int(scores.argmax())  # a NaN wins, and so is caught here
        if not np.isfinite(scores[token]):
            return Sample(None)
        if params.temperature > 0:
            temperature = np.float32(usable_temperature(params))
            weights = _exponentiate((scores - scores[token]) / temperature)
            token = _gumbel_max(weights, token, params, position)
    return Sample(token) if params.logprobs is None else score(logits, token, params.logprobs)


def _exponentiate(values: Floats) -> Floats:
    """In place. NumPy's `exp` has other last bits on other CPUs."""
    assert values.dtype == np.float32
    _native.exponentiate(instruction_sets()[0], values)
    return values


def usable_temperature(params: SamplingMetadata) -> float:
    return min(max(params.temperature, _TINY), _HUGE)


def _adjust(
    logits: Floats, params: SamplingMetadata, constraints: LogitsConstraints | None
) -> Floats:
    scores, constraints = logits.copy(), constraints or LogitsConstraints()
    scores[list(params.logit_bias)] += np.array(list(params.logit_bias.values()), np.float32)
    seen, penalty = scores[constraints.repeated], np.float32(params.repetition_penalty)
    scores[constraints.repeated] = np.where(seen > 0, seen / penalty, seen * penalty)
    tokens, costs = repeat_penalties(params, constraints)
    scores[tokens] -= costs
    scores[constraints.banned] = -np.inf
    if constraints.allowed is not None:
        mask = np.frombuffer(constraints.allowed, np.uint8)
        scores[np.unpackbits(mask, count=len(scores), bitorder="little") == 0] = -np.inf
    return scores


def repeat_penalties(
    params: SamplingMetadata, constraints: LogitsConstraints
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The tokens that the presence and frequency penalties apply to, and what each loses."""
    tokens, counts = np.unique(np.array(constraints.generated, np.int64), return_counts=True)
    return tokens, params.frequency_penalty * counts + params.presence_penalty


def noise_source(params: SamplingMetadata, position: int) -> np.random.PCG64:
    key = np.random.SeedSequence([params.seed >> 32, params.seed % 2**32, params.choice, position])
    return np.random.PCG64(key)


def uniform_noise(params: SamplingMetadata, position: int, tokens: int) -> NDArray[np.float64]:
    """By token id, strictly between 0 and 1."""
    bits = noise_source(params, position).random_raw(tokens) >> np.uint64(12)
    return (bits.view(np.int64) + 0.5) * 2.0**-52


def _gumbel_max(weights: Floats, best: int, params: SamplingMetadata, position: int) -> int:
    """Gumbel-max without logarithms of the weights: the least of (exponential noise / weight)."""
    uniform = uniform_noise(params, position, len(weights))
    # The noise is at least `uniform`, so few tokens can beat the likeliest, whose weight is 1.
    candidates = np.flatnonzero(uniform <= weights * -np.log1p(-uniform[best]))
    candidates = candidates[weights[candidates] >= _cutoff(weights, params)]
    return int(candidates[(-np.log1p(-uniform[candidates]) / weights[candidates]).argmin()])


def _cutoff(weights: Floats, params: SamplingMetadata) -> float:
    """The lowest weight that min-p, then top-k, then top-p let through. Ties all pass."""
    cutoff = params.min_p
    if 0 < params.top_k < len(weights):
        cutoff = max(cutoff, float(np.partition(weights, -params.top_k)[-params.top_k]))
    if params.top_p == 1:
        return cutoff
    kept = weights[weights >= cutoff] if cutoff else weights
    total = kept.sum(dtype=np.float64)
    # Weights below this can't add up to 1 - top_p of the total, so they need no sorting.
    descending = np.sort(kept[kept >= (1 - params.top_p) * total / len(kept)])[::-1]
    last = descending.cumsum(dtype=np.float64).searchsorted(params.top_p * total)
    return float(descending[min(last, len(descending) - 1)])


def score(logits: Floats, token: int, count: int) -> Sample:
    """Logprobs of the model's own distribution, before penalties, temperature and truncation."""
    if not np.isfinite(peak := logits.max()):
        return Sample(None)
    shifted = logits - peak
    log_total = np.float32(np.log(_exponentiate(shifted.copy()).sum(dtype=np.float64)))
    top: list[int] = []
    if count := min(count, len(shifted)):
        likely = np.flatnonzero(shifted >= np.partition(shifted, -count)[-count])
        top = likely[np.argsort(-shifted[likely], kind="stable")][:count].tolist()
    rank = top.index(token) + 1 if token in top else int((shifted > shifted[token]).sum()) + 1
    ranked = [(token, rank), *((each, index + 1) for index, each in enumerate(top))]
    logprobs: Logprobs = [(each, float(shifted[each] - log_total), rank) for each, rank in ranked]
    return Sample(token, logprobs)
