"""The frontend's handle on the engine: sends commands, and routes reports to listeners."""

import threading
from collections.abc import Callable, Iterable

from rankwise.comm.runtime.failures import Failure
from rankwise.serve._engine.process import EngineLauncher
from rankwise.serve._engine.protocol import AddRequests, CancelRequests, EngineReport, Stats
from rankwise.serve._engine.sizing import EnginePlan
from rankwise.serve._frontend.output_processor import RequestEvent
from rankwise.serve._weight_update.protocol import PushEvent

# Called on a background thread, so it must only hand the event on.
Listener = Callable[[RequestEvent], None]


class EngineClient:
    def __init__(self, plan: EnginePlan, launcher: EngineLauncher) -> None:
        self.stats = Stats()
        self.is_restarting = False
        self.failure: Failure | None = None
        self._listeners: dict[int, Listener] = {}
        # Called on a background thread, like a listener.
        self.on_push: Callable[[PushEvent | Exception], None] = lambda _: None
        self._lock = threading.Lock()
        self.engine = launcher.launch(plan, self._on_report)
        self.send, self.close = self.engine.send, self.engine.close
        self.max_length = self.engine.max_length

    @property
    def stats_by_replica(self) -> list[Stats]:
        return [self.stats]

    def add(self, command: AddRequests, listener: Listener) -> None:
        """`listener` gets each token until its request ends, or the engine's failure."""
        with self._lock:
            if self.failure is not None:
                raise self.failure.error()
            self._listeners.update((request.id, listener) for request in command.requests)
        self.send(command)

    def cancel(self, ids: Iterable[int]) -> None:
        """Cancels those of the requests that have not finished."""
        with self._lock:
            unfinished = [each for each in ids if self._listeners.pop(each, None)]
        if unfinished:
            self.send(CancelRequests(unfinished))

    def interrupt(self, error: Exception) -> None:
        """Passes `error` to every listener, which then gives up."""
        with self._lock:
            listeners = set(self._listeners.values())
        for listener in (*listeners, self.on_push):
            listener(error)

    def _on_report(self, report: EngineReport) -> None:
        self.stats, self.is_restarting = report.stats, report.is_restarting
        with self._lock:
            for update in report.updates:
                find = self._listeners.pop if update.finish_reason else self._listeners.get
                if listener := find(update.id, None):
                    listener(update)
            self.failure = self.failure or report.failure
        if report.push is not None:
            self.on_push(report.push)
        if self.failure is not None:
            self.interrupt(self.failure.error())
