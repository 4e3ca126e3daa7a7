"""Runs one graph at a time among those that use NCCL on the same actor.

Their loops are separate threads, so two actors could otherwise queue the graphs' NCCL calls in
opposite orders, which deadlocks.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterable

from rankwise.dag._driver.results import Collector
from rankwise.dag._graph.actors import Actor


class _GpuOwner:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.collector: weakref.ref[Collector] | None = None  # of the last graph to submit


# By the actor's hash, which doesn't keep the actor alive.
_owners: dict[int, _GpuOwner] = {}


class NcclSubmitLock:
    """Held while submitting. Acquiring it waits for other graphs' executions on `actors`."""

    def __init__(self, actors: Iterable[Actor], collector: Collector) -> None:
        self._collector = collector
        keys = sorted(set(map(hash, actors)))  # one locking order for all graphs
        self._owners = [_owners.setdefault(key, _GpuOwner()) for key in keys]

    def __enter__(self) -> None:
        with contextlib.ExitStack() as held:
            for owner in self._owners:
                held.enter_context(owner.lock)
            for owner in self._owners:
                previous = owner.collector() if owner.collector else None
                if previous is not None and previous is not self._collector:
                    previous.wait_for_all()
                owner.collector = weakref.ref(self._collector)
            self._held = held.pop_all()

    def __exit__(self, *_: object) -> None:
        self._held.close()
