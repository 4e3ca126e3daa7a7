"""Picking a token from one row of logits.

It is Gumbel-max with noise keyed on (seed, choice, position, token id), so a draw depends on
nothing else: not on the batch, and not on how often the sequence was computed before.
"""

import numpy as np
from numpy.typing import NDArray

from rankwise.serve._step import Draw, Sample

Floats = NDArray[np.float32]


def sample(logits: Floats, draw: Draw, position: int) -> Sample:
    best = int(logits.argmax())  # a NaN wins, and so is caught here
    if not np.isfinite(logits[best]):
        return Sample(None)
    token = best if draw.temperature == 0 else _draw(logits - logits[best], draw, position)
    if draw.logprobs is None:
        return Sample(token)
    return Sample(token, _logprobs(logits - logits[best], token, draw.logprobs))


def _draw(shifted: Floats, draw: Draw, position: int) -> int:
    with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to -inf
        scaled = shifted.astype(np.float64) / draw.temperature
    candidates = np.flatnonzero(scaled >= _threshold(scaled, draw))
    generator = np.random.Philox(key=draw.choice << 64 | draw.seed, counter=position << 64)
    bits = generator.random_raw(candidates[-1] + 1)[candidates]
    uniform = ((bits >> np.uint64(12)) + 0.5) * 2.0**-52
    return int(candidates[(scaled[candidates] - np.log(-np.log(uniform))).argmax()])


def _threshold(scaled: NDArray[np.float64], draw: Draw) -> float:
    """The lowest score that top-k, and then top-p, let through. Ties all pass."""
    has_top_k = 0 < draw.top_k < len(scaled)
    if not has_top_k and draw.top_p == 1:
        return -np.inf
    kept = np.partition(scaled, -draw.top_k)[-draw.top_k :] if has_top_k else scaled
    descending = np.sort(kept)[::-1]
    if draw.top_p == 1:
        return float(descending[-1])
    mass = np.exp(descending).cumsum()
    return float(descending[mass.searchsorted(draw.top_p * mass[-1])])


def _logprobs(shifted: Floats, token: int, count: int) -> list[tuple[int, float, int]]:
    """Of the model's own distribution, before temperature and truncation."""
    logprobs = shifted - np.float32(np.log(np.exp(shifted).sum(dtype=np.float64)))
    top: list[int] = []
    if count := min(count, len(shifted)):
        likely = np.flatnonzero(shifted >= np.partition(shifted, -count)[-count])
        top = likely[np.argsort(-shifted[likely], kind="stable")][:count].tolist()
    rank = top.index(token) + 1 if token in top else int((shifted > shifted[token]).sum()) + 1
    return [
        (token, float(logprobs[token]), rank),
        *((each, float(logprobs[each]), index + 1) for index, each in enumerate(top)),
    ]
