"""One value from each rank in a store, collected in few calls however many ranks there are."""

from collections.abc import Sequence

import torch.distributed as dist

# Marks a withdrawn row, and is invalid msgpack. Deleting the key would block a peer that reads it.
_WITHDRAWN = b"\xc1"
_KEYS_FOR_EACH_POLL = 64


class StoreRows:
    """The keys `name/0`, `name/1` and so on, as one rank sees them. Each method calls the store."""

    def __init__(self, store: dist.Store, name: str, count: int) -> None:
        self._store, self._name, self._ranks = store, name, range(count)
        self._unseen = self._ranks  # the rest are known to have keys
        self._withdrawn: list[int] = []
        self._left_before_us: list[int] = []

    def put(self, rank: int, value: bytes) -> None:
        self._store.set(f"{self._name}/{rank}", value)  # type: ignore[arg-type]
        if self._store.check(self._keys(["withdrawn"])):
            self._left_before_us = self._survey(self._ranks)[1]

    def withdraw(self, rank: int) -> None:
        self._store.set(f"{self._name}/{rank}", _WITHDRAWN)  # type: ignore[arg-type]
        self._store.set(f"{self._name}/withdrawn", "")

    def poll(self) -> list[bytes] | None:
        """All values, once all are there. Until then a poll is one small call."""
        while self._unseen:
            # From the end, since the last ranks tend to come last.
            if not self._store.check(self._keys(self._unseen[-_KEYS_FOR_EACH_POLL:])):
                return None
            self._unseen = self._unseen[:-_KEYS_FOR_EACH_POLL]
        if _WITHDRAWN in self._read(self._withdrawn[-_KEYS_FOR_EACH_POLL:]):
            return None
        values = self._read(self._ranks)
        self._withdrawn = [rank for rank, value in enumerate(values) if value == _WITHDRAWN]
        return None if self._withdrawn else values

    def missing(self, ranks: Sequence[int]) -> list[int]:
        """Which of these ranks hold the others up.

        One that waited beside us and gave up sooner counts only if no other is missing.
        """
        absent, withdrawn = self._survey(ranks)
        return sorted({*absent, *set(withdrawn).intersection(self._left_before_us)}) or withdrawn

    def _survey(self, ranks: Sequence[int]) -> tuple[list[int], list[int]]:
        """The ranks that have no key, and those that have withdrawn."""
        absent = self._absent(ranks)
        present = sorted(set(ranks).difference(absent))
        rows = zip(present, self._read(present), strict=True)
        return absent, [rank for rank, value in rows if value == _WITHDRAWN]

    def _absent(self, ranks: Sequence[int]) -> list[int]:
        if not ranks or self._store.check(self._keys(ranks)):
            return []
        half = len(ranks) // 2
        return self._absent(ranks[:half]) + self._absent(ranks[half:]) if half else list(ranks)

    def _read(self, ranks: Sequence[int]) -> list[bytes]:
        return self._store.multi_get(self._keys(ranks)) if ranks else []

    def _keys(self, rows: Sequence[int | str]) -> list[str]:
        return [f"{self._name}/{row}" for row in rows]
