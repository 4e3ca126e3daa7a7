"""What `sampling.py` does, for many rows of logits at once and where they are: on the GPU.

Nothing here waits for the GPU or looks at a result before `read`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from rankwise.serve._kernels.cuda.noise import Noise
from rankwise.serve._kernels.cuda.transfer import download, upload
from rankwise.serve._step import LogitsConstraints, Sample, SamplingMetadata
from rankwise.serve._worker.sampling import (
    Pick,
    Question,
    Score,
    costs_of_repeats,
    failed,
    noise_source,
    usable_temperature,
)

# By row of the logits.
Picks = dict[int, Pick]


class GpuSampler:
    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._vocab_size, self._device = vocab_size, device
        self._noise = Noise(vocab_size, device)
        self._ids = torch.arange(vocab_size, device=device)

    def start(self, logits: Tensor, questions: Sequence[Question]) -> Callable[[], list[Sample]]:
        """Call the result, once the stream has been waited for, to read the answers."""
        try:
            return self._start(logits, questions)
        except Exception as error:  # it must not take the step's other rows with it
            if len(questions) == 1:
                return [failed(error)].copy
        reads = [self.start(logits[row : row + 1], [each]) for row, each in enumerate(questions)]
        return lambda: [sample for read in reads for sample in read()]

    def _start(self, logits: Tensor, questions: Sequence[Question]) -> Callable[[], list[Sample]]:
        picks = {row: each for row, each in enumerate(questions) if isinstance(each, Pick)}
        known = {row: each.token for row, each in enumerate(questions) if isinstance(each, Score)}
        counts = {
            row: count
            for row, each in enumerate(questions)
            if (count := each.likeliest if isinstance(each, Score) else each.draw.logprobs)
            is not None
        }
        peaks, tokens = self._pick(logits, picks)
        if known:
            tokens.index_copy_(0, self._integers([*known]), self._integers([*known.values()]))
        chosen, reports = (download(peaks), download(tokens)), []
        if counts:
            rows = self._integers([*counts])
            reports = [
                *map(download, self._score(logits[rows], tokens[rows], max(counts.values())))
            ]

        def read() -> list[Sample]:
            pairs = zip(*(each.tolist() for each in chosen), strict=True)
            samples = [Sample(token if math.isfinite(peak) else None) for peak, token in pairs]
            by_row = zip(counts.items(), *(each.tolist() for each in reports), strict=True)
            for (row, count), *report in by_row:
                samples[row] = _with_logprobs(samples[row], count, *report)
            return samples

        return read

    def _pick(self, logits: Tensor, picks: Picks) -> tuple[Tensor, Tensor]:
        """Each row's highest score, which a NaN always is, and its token."""
        restrained = {row: p for row, p in picks.items() if p.restraints or p.draw.logit_bias}
        scores = self._adjust(logits, restrained) if restrained else logits
        peaks, tokens = scores.max(dim=1)
        if drawn := {row: pick for row, pick in picks.items() if pick.draw.temperature > 0}:
            rows, draws = self._integers([*drawn]), [pick.draw for pick in drawn.values()]
            temperatures = self._column([usable_temperature(draw) for draw in draws])
            weights = ((scores[rows] - peaks[rows, None]) / temperatures).exp_()
            self._truncate(weights, draws)
            sources = [noise_source(pick.draw, pick.position) for pick in drawn.values()]
            noise = self._noise.uniform(sources).neg_().log1p_().neg_()
            tokens.index_copy_(0, rows, noise.div_(weights).argmin(dim=1))
        return peaks, tokens

    def _adjust(self, logits: Tensor, picks: Picks) -> Tensor:
        scores = logits.clone(memory_format=torch.contiguous_format)
        biases, repeats, costs, bans = (_Edits(scores) for _ in range(4))
        masks = {}
        for row, (draw, restraints, _) in picks.items():
            restraints = restraints or LogitsConstraints()
            biases.add(row, [*draw.logit_bias], [*draw.logit_bias.values()])
            repeats.add(row, restraints.repeated, draw.repetition_penalty)
            if restraints.generated:
                costs.add(row, *costs_of_repeats(draw, restraints))
            bans.add(row, restraints.banned, -math.inf)
            if restraints.allowed is not None:
                masks[row] = restraints.allowed
        biases.apply(lambda old, bias: old + bias.float())
        repeats.apply(lambda old, by: torch.where(old > 0, old / by.float(), old * by.float()))
        costs.apply(torch.sub)
        bans.apply(lambda _, ban: ban)
        if masks:
            rows, allowed = self._integers([*masks]), self._unpack([*masks.values()])
            scores.index_copy_(0, rows, scores[rows].masked_fill_(allowed == 0, -math.inf))
        return scores

    def _unpack(self, masks: Sequence[bytes]) -> Tensor:
        size = -(-self._vocab_size // 8)
        joined = bytearray().join(mask[:size].ljust(size, b"\0") for mask in masks)
        packed = upload(np.frombuffer(joined, np.uint8), self._device).view(len(masks), size, 1)
        bits = (packed >> torch.arange(8, dtype=torch.uint8, device=self._device)) & 1
        return bits.flatten(1)[:, : self._vocab_size]

    def _truncate(self, weights: Tensor, draws: Sequence[SamplingMetadata]) -> None:
        """Zeroes what min-p, then top-k, then top-p don't let through. Ties all pass."""
        size = self._vocab_size
        if any(draw.min_p for draw in draws):
            weights.masked_fill_(weights < self._column([draw.min_p for draw in draws]), 0)
        ranked = {row: d for row, d in enumerate(draws) if 0 < d.top_k < size or d.top_p < 1}
        if not ranked:
            return
        rows, last = self._integers([*ranked]), [_kept(d.top_k, size) - 1 for d in ranked.values()]
        own = weights[rows]
        descending = own.sort(dim=1, descending=True).values
        cutoffs = descending.gather(1, self._integers(last)[:, None])
        sums = descending.masked_fill(descending < cutoffs, 0).cumsum(1, dtype=torch.float64)
        shares = self._column([draw.top_p for draw in ranked.values()], np.float64)
        enough = torch.searchsorted(sums, shares * sums[:, -1:]).clamp_(max=size - 1)
        cutoffs = torch.where(shares < 1, descending.gather(1, enough).maximum(cutoffs), cutoffs)
        weights.index_copy_(0, rows, own.masked_fill_(own < cutoffs, 0))

    def _score(self, logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, ...]:
        """By row: the token and then the likeliest; their logprobs; how many beat the token."""
        gaps = logits.amax(dim=1, keepdim=True) - logits
        log_totals = gaps.neg().exp_().sum(dim=1, keepdim=True, dtype=torch.float64).log_().float()
        # A gap's bits order as it does. With the id below them, ties go to the lower id.
        keys = (gaps.abs().view(torch.int32).long() << 32) | self._ids
        likeliest = keys.topk(min(count, self._vocab_size), dim=1, largest=False).indices
        listed = torch.cat([tokens[:, None], likeliest], dim=1)
        theirs = gaps.gather(1, listed)
        return listed, -theirs - log_totals, (gaps < theirs[:, :1]).sum(dim=1)

    def _integers(self, values: Sequence[int]) -> Tensor:
        return upload(np.array(values, np.int64), self._device)

    def _column(self, values: Sequence[float], dtype: Any = np.float32) -> Tensor:
        return upload(np.array(values, dtype), self._device)[:, None]


class _Edits:
    """Changes to some tokens' scores, gathered from all rows so that they take one pass."""

    def __init__(self, scores: Tensor) -> None:
        self._scores = scores
        self._places: list[ArrayLike] = []
        self._amounts: list[ArrayLike] = []

    def add(self, row: int, tokens: ArrayLike, amounts: ArrayLike) -> None:
        if len(places := np.asarray(tokens, np.int64) + row * self._scores.shape[1]):
            self._places.append(places)
            self._amounts.append(np.full(len(places), amounts, np.float64))

    def apply(self, change: Callable[[Tensor, Tensor], Tensor]) -> None:
        """`change` takes the old scores, and the amounts in float64."""
        if self._places:
            flat = self._scores.view(-1)
            places = upload(np.concatenate(self._places), flat.device)
            amounts = upload(np.concatenate(self._amounts), flat.device)
            flat.index_copy_(0, places, change(flat[places], amounts).float())


def _kept(top_k: int, vocab_size: int) -> int:
    return top_k if 0 < top_k < vocab_size else vocab_size


def _with_logprobs(
    sample: Sample, count: int, listed: list[int], logprobs: list[float], likelier: int
) -> Sample:
    if sample.token is None or math.isnan(logprobs[0]):
        return Sample(None)
    top = listed[1 : 1 + count]
    rank = top.index(sample.token) + 1 if sample.token in top else likelier + 1
    ranks = [rank, *range(1, len(top) + 1)]
    return Sample(sample.token, list(zip(listed, logprobs, ranks, strict=False)))
