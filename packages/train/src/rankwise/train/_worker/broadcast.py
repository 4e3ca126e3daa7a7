"""A rank's side of the exchanges that go through the driver, and so need no process group.

A loader's broadcast, as of a shuffle's seed, doesn't need every rank. The driver relays the first
proposal that it gets. Rank 0 proposes at once, and other ranks only if rank 0 is late or has
returned. So the value is rank 0's whenever rank 0 takes part.

A call, such as a barrier, waits for the driver's answer.
"""

import collections
import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from rankwise.comm.runtime.failures import Deadline, wait_until
from rankwise.comm.runtime.platform import now
from rankwise.train._errors import logger
from rankwise.train._worker.protocol import DriverAnswer, DriverCall, Proposed

T = TypeVar("T")

_RANK_0_SECONDS = 60.0


class Broadcaster:
    def __init__(self, rank: int, post: Callable[[Proposed | DriverCall], None]) -> None:
        self._post = post
        self._changed = threading.Condition()
        self._calls: collections.Counter[Hashable] = collections.Counter()
        self._chosen: dict[Hashable, Any] = {}
        self._awaits_rank_0 = rank != 0
        self._is_stopped = False
        self.calls_made: collections.Counter[type[DriverCall]] = collections.Counter()
        # For each call under way: since when, and where its answer goes.
        self._waits: dict[tuple[type, int], tuple[float, queue.SimpleQueue[Any]]] = {}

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

    def call(
        self, request: DriverCall, check: Callable[[], None], deadline: Deadline
    ) -> bytes | None:
        """Gives the driver's answer, or None if the deadline passes or the attempt is stopped.

        `check` runs between pauses, and may raise to end the wait.
        """
        key, answers = (type(request), request.number), queue.SimpleQueue[Any]()
        try:
            self._waits[key] = now(), answers
            self.calls_made[type(request)] += 1
            self._post(request)
            while not self._is_stopped:
                with contextlib.suppress(queue.Empty):
                    outcome: bytes | Exception | None = answers.get(timeout=deadline.pause())
                    if isinstance(outcome, Exception):
                        raise outcome
                    return outcome
                check()
                if deadline.passed():
                    break
            return None
        finally:
            self._waits.pop(key, None)

    def answer(self, answer: DriverAnswer) -> None:
        if wait := self._waits.get((answer.kind, answer.number)):
            wait[1].put(answer.outcome)

    def seconds_waited(self) -> float:
        """How long a call has been waiting for other ranks, or 0."""
        return max((now() - since for since, _ in list(self._waits.values())), default=0.0)

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
        for _, answers in list(self._waits.values()):
            answers.put(None)
