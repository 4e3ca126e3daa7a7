"""Broadcasts a value, such as a shuffle's seed, through the driver, so it needs no process group.

The driver relays the first proposal that it gets. Rank 0 proposes at once, and other ranks only if
rank 0 is late or has returned. So the value is rank 0's whenever rank 0 takes part.
"""

import collections
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from rankwise.comm.runtime.failures import wait_until
from rankwise.train._errors import logger
from rankwise.train._worker.protocol import Proposed

T = TypeVar("T")

_RANK_0_SECONDS = 60.0


class Broadcaster:
    def __init__(self, rank: int, post: Callable[[Proposed], None]) -> None:
        self._post = post
        self._changed = threading.Condition()
        self._calls: collections.Counter[Hashable] = collections.Counter()
        self._chosen: dict[Hashable, Any] = {}
        self._awaits_rank_0 = rank != 0
        self._is_stopped = False

    def broadcast(self, topic: Hashable, own: T) -> T:
        """Each rank's k-th call for a topic gives the same value."""
        with self._changed:
            self._calls[topic] += 1
            key = (topic, self._calls[topic])

        def has_answer() -> bool:
            return key in self._chosen or self._is_stopped

        if not self._wait(lambda: has_answer() or not self._awaits_rank_0, _RANK_0_SECONDS):
            logger.warning(
                "rank 0 did not begin this loader's epoch within %g s, so another rank's seed "
                "sets its order; iterate it on all ranks, and call loader.sampler.set_epoch",
                _RANK_0_SECONDS,
            )
        if not has_answer():
            self._post(Proposed(key, own))
            self._wait(has_answer, None)
        value: T = self._chosen.pop(key, own)
        return value

    def _wait(self, condition: Callable[[], bool], seconds: float | None) -> bool:
        with self._changed:
            return wait_until(functools.partial(self._changed.wait_for, condition), seconds)

    def receive(self, chosen: Proposed | None) -> None:
        """Takes a value from the driver. None means that rank 0 has returned."""
        with self._changed:
            if chosen is None:
                self._awaits_rank_0 = False
            else:
                self._chosen[chosen.key] = chosen.value
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
