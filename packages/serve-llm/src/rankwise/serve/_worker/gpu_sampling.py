"""`sampling.py` on the GPU, for many rows of logits at once.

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
    LogitsTask,
    SampleTask,
    ScoreTask,
    failed,
    noise_source,
    repeat_penalties,
    usable_temperature,
)

# By row of the logits.
SampleTasks = dict[int, SampleTask]


class GpuSampler:
    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._vocab_size, self._device = vocab_size, device
        self._noise = Noise(vocab_size, device)
        self._ids = torch.arange(vocab_size, device=device)

    def start(self, logits: Tensor, tasks: Sequence[LogitsTask]) -> Callable[[], list[Sample]]:
        """Queues the work. Call the result after synchronizing the stream, to read the samples."""
        try:
            return self._start(logits, tasks)
        except Exception as error:  # one bad row must not fail the step's other rows
            if len(tasks) == 1:
                return [failed(error)].copy
        reads = [self.start(logits[row : row + 1], [each]) for row, each in enumerate(tasks)]
        return lambda: [sample for read in reads for sample in read()]

    def _start(self, logits: Tensor, tasks: Sequence[LogitsTask]) -> Callable[[], list[Sample]]:
        picks = {row: each for row, each in enumerate(tasks) if isinstance(each, SampleTask)}
        known = {row: each.token for row, each in enumerate(tasks) if isinstance(each, ScoreTask)}
        wanted = enumerate(map(_logprobs_wanted, tasks))
        counts = {row: count for row, count in wanted if count is not None}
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

    def _pick(self, logits: Tensor, picks: SampleTasks) -> tuple[Tensor, Tensor]:
        """Each row's highest score and its token. A NaN counts as the highest."""
        constrained = {row: p for row, p in picks.items() if p.constraints or p.sampling.logit_bias}
        scores = self._adjust(logits, constrained) if constrained else logits
        peaks, tokens = scores.max(dim=1)
        if drawn := {row: pick for row, pick in picks.items() if pick.sampling.temperature > 0}:
            rows, samplings = self._integers([*drawn]), [pick.sampling for pick in drawn.values()]
            temperatures = self._column([usable_temperature(sampling) for sampling in samplings])
            weights = ((scores[rows] - peaks[rows, None]) / temperatures).exp_()
            self._truncate(weights, samplings)
            sources = [noise_source(pick.sampling, pick.position) for pick in drawn.values()]
            noise = self._noise.uniform(sources).neg_().log1p_().neg_()
            tokens.index_copy_(0, rows, noise.div_(weights).argmin(dim=1))
        return peaks, tokens

    def _adjust(self, logits: Tensor, picks: SampleTasks) -> Tensor:
        scores = logits.clone(memory_format=torch.contiguous_format)
        biases, repeats, costs, bans = (_Edits(scores) for _ in range(4))
        masks = {}
        for row, (sampling, constraints, *_) in picks.items():
            constraints = constraints or LogitsConstraints()
            biases.add(row, [*sampling.logit_bias], [*sampling.logit_bias.values()])
            repeats.add(row, constraints.repeated, sampling.repetition_penalty)
            if constraints.generated:
                costs.add(row, *repeat_penalties(sampling, constraints))
            bans.add(row, constraints.banned, -math.inf)
            if constraints.allowed is not None:
                masks[row] = constraints.allowed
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

    def _truncate(self, weights: Tensor, samplings: Sequence[SamplingMetadata]) -> None:
        """Zeroes what min-p, then top-k, then top-p don't let through. Ties all pass."""
        size = self._vocab_size
        if any(sampling.min_p for sampling in samplings):
            weights.masked_fill_(weights < self._column([each.min_p for each in samplings]), 0)
        ranked = {row: d for row, d in enumerate(samplings) if 0 < d.top_k < size or d.top_p < 1}
        if not ranked:
            return
        rows, last = self._integers([*ranked]), [_kept(d.top_k, size) - 1 for d in ranked.values()]
        own = weights[rows]
        descending = own.sort(dim=1, descending=True).values
        cutoffs = descending.gather(1, self._integers(last)[:, None])
        sums = descending.masked_fill(descending < cutoffs, 0).cumsum(1, dtype=torch.float64)
        shares = self._column([sampling.top_p for sampling in ranked.values()], np.float64)
        enough = torch.searchsorted(sums, shares * sums[:, -1:]).clamp_(max=size - 1)
        cutoffs = torch.where(shares < 1, descending.gather(1, enough).maximum(cutoffs), cutoffs)
        weights.index_copy_(0, rows, own.masked_fill_(own < cutoffs, 0))

    def _score(self, logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, ...]:
        """By row: the token and then the likeliest; their logprobs; how many beat the token."""
        gaps = logits.amax(dim=1, keepdim=True) - logits
        log_totals = gaps.neg().exp_().sum(dim=1, keepdim=True, dtype=torch.float64).log_().float()
        # Gaps sort as their bit patterns do. With the id in the low bits, ties go to the lower id.
        keys = (gaps.abs().view(torch.int32).long() << 32) | self._ids
        top = keys.topk(min(count, self._vocab_size), dim=1, largest=False).indices
        listed = torch.cat([tokens[:, None], top], dim=1)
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


def _logprobs_wanted(task: LogitsTask) -> int | None:
    return task.top_logprobs if isinstance(task, ScoreTask) else task.sampling.logprobs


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
