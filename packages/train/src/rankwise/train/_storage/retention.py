"""Which checkpoints are best, and which may go."""

import bisect
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def score_of(metrics: Mapping[str, Any], attribute: str) -> float | None:
    """Of loggable metrics. None unless it is a number. A slash may lead into nested dicts."""
    value: Any = metrics.get(attribute)
    if value is None:
        value = metrics
        for part in attribute.split("/"):
            value = value.get(part) if isinstance(value, Mapping) else None
    # Only NaN differs from itself. `math.isnan` overflows on a large integer.
    return value if isinstance(value, int | float) and value == value else None


class Ranking(Generic[T]):
    """Checkpoints in order of merit. No score is worst, and among equals the newer is better."""

    def __init__(self, order: str) -> None:
        self._sign = 1 if order == "max" else -1
        self._merits: list[tuple[bool, float, int]] = []  # worst first
        self._items: dict[int, T] = {}  # by serial number
        self._latest = -1

    def add(self, item: T, score: float | None) -> None:
        self._latest += 1
        self._items[self._latest] = item
        bisect.insort(self._merits, (score is not None, self._sign * (score or 0), self._latest))

    @property
    def oldest_first(self) -> list[T]:
        return list(self._items.values())

    @property
    def best(self) -> T | None:
        """Of those that have a score."""
        return self._items[self._merits[-1][2]] if self._merits and self._merits[-1][0] else None

    def take_surplus(self, num_to_keep: int | None, is_needed: Callable[[T], bool]) -> list[T]:
        """Removes all but the best `num_to_keep`, the latest, and those that are needed."""
        taken = []
        for index in reversed(range(len(self._merits) - num_to_keep if num_to_keep else 0)):
            serial = self._merits[index][2]
            if serial != self._latest and not is_needed(self._items[serial]):
                del self._merits[index]
                taken.append(self._items.pop(serial))
        return taken
