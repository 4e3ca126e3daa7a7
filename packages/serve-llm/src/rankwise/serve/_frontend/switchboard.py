"""The frontend's end of the engine: who listens to which job, and how the engine is doing."""

import threading
from collections.abc import Callable, Iterable

from rankwise.comm import WorkerGroup
from rankwise.comm.runtime.failures import Failure
from rankwise.serve._engine.engine import Engine
from rankwise.serve._engine.process import EngineProcess
from rankwise.serve._engine.protocol import Add, Cancel, PushNews, Report, Stats
from rankwise.serve._engine.sizing import EngineSizes
from rankwise.serve._frontend.generation import News

# Called on a background thread, so it must only pass the news on.
Listener = Callable[[News], None]


class Switchboard:
    def __init__(self, plan: EngineSizes, process: WorkerGroup | None) -> None:
        """The engine runs in `process`, or else in this one."""
        self.stats = Stats()
        self.is_restarting = False
        self.failure: Failure | None = None
        self._listeners: dict[int, Listener] = {}
        self.on_push: Callable[[PushNews | Exception], None] = lambda _: None  # as a listener
        self._lock = threading.Lock()
        self.engine = (
            Engine(plan, self._on_report)
            if process is None
            else EngineProcess(process, plan, self._on_report)
        )

    def add(self, order: Add, listener: Listener) -> None:
        """`listener` hears of each token until a job ends, or of the engine's failure."""
        with self._lock:
            if self.failure is not None:
                raise self.failure.error()
            self._listeners.update((job.id, listener) for job in order.jobs)
        self.engine.send(order)

    def cancel(self, ids: Iterable[int]) -> None:
        """Frees those that have not finished."""
        with self._lock:
            unfinished = [each for each in ids if self._listeners.pop(each, None)]
        if unfinished:
            self.engine.send(Cancel(unfinished))

    def interrupt(self, error: Exception) -> None:
        """Tells every listener to give up."""
        with self._lock:
            listeners = set(self._listeners.values())
        for listener in (*listeners, self.on_push):
            listener(error)

    def _on_report(self, report: Report) -> None:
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
