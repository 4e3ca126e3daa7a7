"""Values that all ranks must share, such as a shuffle's seed, with no process group.

The driver passes on the first proposal that it gets for each. Rank 0 proposes at once, and the
others only if it stays away, so a value is rank 0's whenever that rank asks for it too.
"""

import collections
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from rankwise.comm.runtime.failures import wait_until
from rankwise.train._errors import logger
from rankwise.train._protocol import Proposed

T = TypeVar("T")

_RANK_0_SECONDS = 60.0


class Agreements:
    def __init__(self, rank: int, post: Callable[[Proposed], None]) -> None:
        self._post = post
        self._changed = threading.Condition()
        self._asked: collections.Counter[Hashable] = collections.Counter()
        self._agreed: dict[Hashable, Any] = {}
        self._awaits_rank_0 = rank != 0
        self._is_stopped = False

    def agree(self, topic: Hashable, own: T) -> T:
        """Each rank's k-th call for a topic gives the same value."""
        with self._changed:
            self._asked[topic] += 1
            key = (topic, self._asked[topic])

        def has_answer() -> bool:
            return key in self._agreed or self._is_stopped

        if not self._wait(lambda: has_answer() or not self._awaits_rank_0, _RANK_0_SECONDS):
            logger.warning(
                "rank 0 did not begin this loader's epoch within %g s, so another rank's seed "
                "sets its order; iterate it on all ranks, and call loader.sampler.set_epoch",
                _RANK_0_SECONDS,
            )
        if not has_answer():
            self._post(Proposed(key, own))
            self._wait(has_answer, None)
        value: T = self._agreed.pop(key, own)
        return value

    def _wait(self, condition: Callable[[], bool], seconds: float | None) -> bool:
        with self._changed:
            return wait_until(functools.partial(self._changed.wait_for, condition), seconds)

    def learn(self, agreed: Proposed | None) -> None:
        """None says that rank 0 has returned."""
        with self._changed:
            if agreed is None:
                self._awaits_rank_0 = False
            else:
                self._agreed[agreed.key] = agreed.value
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
