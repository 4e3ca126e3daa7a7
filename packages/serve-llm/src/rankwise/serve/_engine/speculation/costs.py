"""What speculation costs at each load, learned from how long the steps take.

Costs are in tokens: those that the engine would have given in the same time. So a guess is worth
checking if its chance of being accepted is above the cost of a row.
"""

from typing import NamedTuple

_KEPT_RATE, _KEPT_COST = 0.9, 0.995  # of the past, at each step
_PRIOR_WEIGHT = 2.0
_PRIOR_DRAFT = 0.1  # a pass of the draft model, as a share of a step


class Costs(NamedTuple):
    row: float  # of checking one more guess
    draft: float  # of one token from the draft model


class StepTiming(NamedTuple):
    """Of a step that only decodes."""

    sequences: int
    rows: int
    tokens: int  # that it gave
    seconds: float  # in the served model
    drafted: int = 0
    draft_seconds: float = 0.0


class CostModel:
    def __init__(self, free_rows: int) -> None:
        """Until steps show otherwise, reading the weights takes as long as `free_rows` rows."""
        self._free_rows = free_rows
        self._loads: dict[int, _Load] = {}  # by the power of two of the step's sequences

    def record(self, step: StepTiming) -> None:
        if step.seconds > 0:
            self._loads.setdefault(step.sequences.bit_length(), _Load(step)).record(step)

    def costs(self, sequences: int) -> Costs:
        if (load := self._loads.get(sequences.bit_length())) is None:
            return Costs(sequences / (sequences + self._free_rows), _PRIOR_DRAFT)
        return load.costs(self._free_rows)


class _Load:
    def __init__(self, first: StepTiming) -> None:
        self._last = first
        self._recent = StepTiming(0, 0, 0, 0.0)._asdict()  # fading sums
        self._covariance = self._variance = self._drafted = self._draft_seconds = 0.0

    def record(self, step: StepTiming) -> None:
        for name, value in zip(step._fields, step, strict=True):
            self._recent[name] = self._recent[name] * _KEPT_RATE + value
        # Neighbouring steps are compared, since the machine's speed and the contexts drift.
        last, self._last = self._last, step
        rows = step.rows - last.rows
        # More than twice a row's share of the step is a stall, not its cost.
        most = 2 * abs(rows) * min(step.seconds, last.seconds) / min(step.rows, last.rows)
        seconds = min(max(step.seconds - last.seconds, -most), most)
        self._covariance = self._covariance * _KEPT_COST + rows * seconds
        self._variance = self._variance * _KEPT_COST + rows * rows
        self._drafted = self._drafted * _KEPT_COST + step.drafted
        self._draft_seconds = self._draft_seconds * _KEPT_COST + step.draft_seconds

    def costs(self, free_rows: int) -> Costs:
        recent = self._recent
        steps = recent["sequences"] / self._last.sequences
        rate = recent["tokens"] / (recent["seconds"] + recent["draft_seconds"])
        prior_row = recent["seconds"] / (recent["rows"] + free_rows * steps)
        prior_draft = _PRIOR_DRAFT * recent["seconds"] / recent["sequences"]
        row = _estimate(self._covariance, self._variance, prior_row)
        draft = _estimate(self._draft_seconds, self._drafted, prior_draft)
        return Costs(max(row, prior_row / 8) * rate, draft * rate)


def _estimate(total: float, weight: float, prior: float) -> float:
    return (total + prior * _PRIOR_WEIGHT) / (weight + _PRIOR_WEIGHT)
