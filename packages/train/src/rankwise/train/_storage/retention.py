"""Which checkpoints are best, and which may go. Lists of metrics are oldest first."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

Metrics = Mapping[str, Any]


def score_of(metrics: Metrics, attribute: str) -> float | None:
    """None unless it is a number. A slash may lead into nested dicts."""
    value: Any = metrics.get(attribute)
    if value is None:
        value = metrics
        for part in attribute.split("/"):
            value = value.get(part) if isinstance(value, Mapping) else None
    return value if isinstance(value, int | float) and not math.isnan(value) else None


def worst_to_best(all_metrics: Sequence[Metrics], attribute: str | None, order: str) -> list[int]:
    """Indices. Those with no score come first, and among equals the newer is better."""

    def merit(index: int) -> tuple[bool, float]:
        score = score_of(all_metrics[index], attribute) if attribute else None
        return (False, 0) if score is None else (True, score if order == "max" else -score)

    return sorted(range(len(all_metrics)), key=merit)


def expendable(ranking: list[int], num_to_keep: int | None) -> list[int]:
    """All but the best `num_to_keep` and the latest."""
    surplus = [] if num_to_keep is None else ranking[:-num_to_keep]
    return [index for index in surplus if index != len(ranking) - 1]
