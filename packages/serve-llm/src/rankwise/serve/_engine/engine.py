"""The loop that keeps the workers busy: schedule, submit, collect, report."""

import queue
import threading
from collections import deque
from collections.abc import Callable

from rankwise import dag
from rankwise.comm import ClosedError
from rankwise.serve._engine.executor import Executor
from rankwise.serve._engine.scheduler import Batch, Limits, Scheduler, Sequence, Update

_IDLE_ROLL_CALL_SECONDS = 1.0

# Called on the engine's thread, so it must only pass the news on.
Listener = Callable[[Update | Exception], None]


class Engine:
    """Runs on a thread of its own. Other threads only put orders in its inbox."""

    def __init__(self, executor: Executor, limits: Limits) -> None:
        self.executor = executor
        self.failure: Exception | None = None
        self._scheduler, self._stages = Scheduler(limits), limits.stages
        self._inbox: queue.SimpleQueue[tuple[list[Sequence], Listener | None]] = queue.SimpleQueue()
        self._accepting = threading.Lock()
        self._listeners: dict[Sequence, Listener] = {}
        self._under_way: deque[tuple[Batch, dag.ResultRef]] = deque()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, name="rankwise-engine", daemon=True)
        self._thread.start()

    def add(self, sequences: list[Sequence], listener: Listener) -> None:
        """`listener` hears of each token until a sequence ends, or of the engine's failure."""
        with self._accepting:
            if self.failure is not None:
                raise self.failure
            self._inbox.put((sequences, listener))

    def cancel(self, sequences: list[Sequence]) -> None:
        self._inbox.put((sequences, None))

    def close(self) -> None:
        self._is_closing = True
        self._inbox.put(([], None))
        self.executor.close()
        self._thread.join()

    def _run(self) -> None:
        updates: list[Update] = []
        try:
            while not self._is_closing:
                self._take_orders()
                self._fill_pipeline()
                # Only now, so that the workers compute while the listeners run.
                self._report(updates)
                if self._under_way:
                    batch, step = self._under_way.popleft()
                    updates += self._scheduler.complete(batch, self.executor.collect(step))
                else:
                    self._await_orders()
        except Exception as error:
            if not self._is_closing:
                self._fail(error)
                return
        self._fail(ClosedError("the engine was shut down"))

    def _take_orders(self) -> None:
        while not self._inbox.empty():
            self._obey(*self._inbox.get())

    def _await_orders(self) -> None:
        try:
            self._obey(*self._inbox.get(timeout=_IDLE_ROLL_CALL_SECONDS))
        except queue.Empty:
            self.executor.roll_call()

    def _obey(self, sequences: list[Sequence], listener: Listener | None) -> None:
        for sequence in sequences:
            if listener is None:
                self._scheduler.remove(sequence)
                self._listeners.pop(sequence, None)
            else:
                self._scheduler.add(sequence)
                self._listeners[sequence] = listener

    def _fill_pipeline(self) -> None:
        while len(self._under_way) < self._stages and (batch := self._scheduler.schedule()):
            self._under_way.append((batch, self.executor.submit(batch.chunks)))

    def _report(self, updates: list[Update]) -> None:
        for update in updates:
            if listener := self._listeners.get(update.sequence):
                listener(update)
                if update.finish_reason:
                    del self._listeners[update.sequence]
        updates.clear()

    def _fail(self, error: Exception) -> None:
        with self._accepting:
            self.failure = error
        self._take_orders()
        for listener in set(self._listeners.values()):
            listener(error)
