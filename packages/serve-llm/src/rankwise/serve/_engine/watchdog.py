"""Noticing a dead or frozen worker, whatever the engine is waiting for."""

import threading
from collections.abc import Callable

from rankwise.comm import PeerLostError, WorkerDiedError, WorkerGroup
from rankwise.comm.runtime.failures import diagnose
from rankwise.comm.runtime.threads import GatherTimeout, gather

_PING_SECONDS = 1.0


class Watchdog:
    """Workers answer calls even in mid-step, since the graph runs on a thread of its own."""

    def __init__(self, group: WorkerGroup, timeout: float, on_failure: Callable[[], None]) -> None:
        self.failure: Exception | None = None
        self._group, self._timeout, self._on_failure = group, timeout, on_failure
        self._ping_now, self._has_failed = threading.Event(), threading.Event()
        threading.Thread(target=self._watch, name="rankwise-watchdog", daemon=True).start()

    def _watch(self) -> None:
        try:
            while True:
                self._ping_now.wait(_PING_SECONDS)
                self._ping_now.clear()
                gather(self._group.execute_async(int), self._timeout)
        except GatherTimeout as late:
            names = ", ".join(self._group.workers[rank].name for rank in late.indices)
            self.failure = PeerLostError(
                f"{names} did not answer for {self._timeout:g} s, and counts as dead; look for a "
                "frozen process or an overloaded machine, or raise --worker-timeout",
                late.indices[0],
            )
        except Exception as error:  # also how this thread ends, once the group is shut down
            self.failure = error
        self._has_failed.set()
        self._on_failure()

    def diagnose(self, symptom: Exception) -> Exception:
        """A tensor group reports a loss by its own ranks. The launcher knows the worker."""
        self._ping_now.set()
        cause = diagnose(self._poll_failure, self._has_failed.is_set)
        if cause is None and isinstance(symptom, WorkerDiedError):
            # Only the graph has felt it, as when a link is cut, and its remedy is for programmers.
            name = self._group.workers[symptom.rank].name
            message = f"{name} died or can't be reached; check its machine and the network"
            return WorkerDiedError(message, symptom.rank)
        return cause or symptom

    def _poll_failure(self, pause: float) -> list[Exception]:
        self._has_failed.wait(pause)
        return [] if self.failure is None else [self.failure]
