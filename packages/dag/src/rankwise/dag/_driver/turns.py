"""Graphs that share an actor's GPU take turns.

Their loops are separate threads, so two actors could otherwise queue the graphs' NCCL calls in
opposite orders, which deadlocks.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterable

from rankwise.dag._driver.results import Collector
from rankwise.dag._graph.actors import Actor


class _Seat:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holder: weakref.ref[Collector] | None = None


# By the actor's hash, which doesn't keep the actor alive.
_seats: dict[int, _Seat] = {}


class Turn:
    """A lock to submit under. Taking it waits for other graphs' executions on `actors`."""

    def __init__(self, actors: Iterable[Actor], collector: Collector) -> None:
        self._collector = collector
        self._seats = [_seats.setdefault(key, _Seat()) for key in sorted(set(map(hash, actors)))]

    def __enter__(self) -> None:
        with contextlib.ExitStack() as held:
            for seat in self._seats:
                held.enter_context(seat.lock)
            for seat in self._seats:
                holder = seat.holder() if seat.holder else None
                if holder is not None and holder is not self._collector:
                    holder.wait_for_all()
                seat.holder = weakref.ref(self._collector)
            self._held = held.pop_all()

    def __exit__(self, *_: object) -> None:
        self._held.close()
