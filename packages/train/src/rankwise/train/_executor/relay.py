"""The driver's side of the ranks' agreements: the first proposal for a key goes to all."""

import contextlib
import threading
from collections.abc import Hashable, Sequence

from rankwise.comm import ClosedError
from rankwise.comm.runtime.workers import WorkerHandle
from rankwise.train._protocol import Event, Proposed, Returned
from rankwise.train._worker import session


class Relay:
    def __init__(self, workers: Sequence[WorkerHandle]) -> None:
        self._workers = workers
        self._decided: set[Hashable] = set()
        # Held while the ranks are told to begin, so that none hears of an agreement before.
        self.lock = threading.Lock()
        self._is_closed = False

    def __call__(self, rank: int, event: Event) -> None:
        if isinstance(event, Proposed):
            with self.lock:
                if event.key not in self._decided:
                    self._decided.add(event.key)
                    self._tell_all(event)
        elif rank == 0 and isinstance(event, Returned):
            with self.lock:
                self._tell_all(None)

    def _tell_all(self, agreed: Proposed | None) -> None:
        for worker in () if self._is_closed else self._workers:
            with contextlib.suppress(ClosedError):
                worker.execute_async(session.on_session, _learn, agreed)

    def close(self) -> None:
        """So that nothing reaches the next attempt."""
        with self.lock:
            self._is_closed = True


def _learn(running: session.Session, agreed: Proposed | None) -> None:
    running.agreements.learn(agreed)
