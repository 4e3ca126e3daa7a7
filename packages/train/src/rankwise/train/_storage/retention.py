"""Ranks checkpoints by score, and picks those that `num_to_keep` deletes."""

import bisect
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def score_of(metrics: Mapping[str, Any], attribute: str) -> float | None:
    """The number at `attribute` in loggable metrics, or None. Slashes lead into nested dicts."""
    value: Any = metrics.get(attribute)
    if value is None:
        value = metrics
        for part in attribute.split("/"):
            value = value.get(part) if isinstance(value, Mapping) else None
    # Only NaN differs from itself. `math.isnan` overflows on a large integer.
    return value if isinstance(value, int | float) and value == value else None


class Ranking(Generic[T]):
    """Checkpoints sorted by score. A missing score is worst, and the newer wins a tie."""

    def __init__(self, order: str) -> None:
        self._sign = 1 if order == "max" else -1
        self._keys: list[tuple[bool, float, int]] = []  # worst first
        self._items: dict[int, T] = {}  # by serial number
        self._latest = -1

    def add(self, item: T, score: float | None) -> None:
        self._latest += 1
        self._items[self._latest] = item
        bisect.insort(self._keys, (score is not None, self._sign * (score or 0), self._latest))

    @property
    def oldest_first(self) -> list[T]:
        return list(self._items.values())

    @property
    def best(self) -> T | None:
        """The best checkpoint that has a score."""
        return self._items[self._keys[-1][2]] if self._keys and self._keys[-1][0] else None

    def take_surplus(self, num_to_keep: int | None, is_needed: Callable[[T], bool]) -> list[T]:
        """Removes all but the best `num_to_keep`, the latest, and those that are needed."""
        taken = []
        for index in reversed(range(len(self._keys) - num_to_keep if num_to_keep else 0)):
            serial = self._keys[index][2]
            if serial != self._latest and not is_needed(self._items[serial]):
                del self._keys[index]
                taken.append(self._items.pop(serial))
        return taken
