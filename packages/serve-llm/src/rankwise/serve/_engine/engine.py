"""The loop that keeps the workers busy: schedule, submit, collect, report."""

import functools
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable

from rankwise import dag
from rankwise.comm import ClosedError, RankwiseError
from rankwise.comm._failure import Failure
from rankwise.serve._engine.executor import Executor
from rankwise.serve._engine.guides import Guides
from rankwise.serve._engine.protocol import Add, Cancel, Job, Order, Report, Update
from rankwise.serve._engine.scheduler import Batch, Limits, Scheduler
from rankwise.serve._engine.sequence import Sequence
from rankwise.serve._engine.sizing import Plan

logger = logging.getLogger("rankwise.serve")

# Restarts longer ago than this don't count towards `max_restarts`.
RESTART_WINDOW_SECONDS = 600.0

# Called on a background thread, so it must only pass the news on.
Reporter = Callable[[Report], None]


class Engine:
    """Runs on a thread of its own. Other threads only put orders in its inbox."""

    def __init__(self, plan: Plan, reporter: Reporter) -> None:
        self._plan, self._reporter = plan, reporter
        self._inbox: queue.SimpleQueue[Order | None] = queue.SimpleQueue()  # None: look around
        self._sequences: dict[int, Sequence] = {}
        self._under_way: deque[tuple[Batch, dag.ResultRef]] = deque()
        self._updates: list[Update] = []
        self._restarts: list[float] = []
        self._is_closing = False
        self.executor = Executor(plan)
        try:
            self._blocks = self.executor.size_cache()
            self.executor.load(self._blocks, self._wake)
        except BaseException:
            self.executor.close()
            raise
        self._scheduler = Scheduler(
            Limits(
                blocks=self._blocks,
                step_tokens=plan.settings.max_step_tokens,
                sequences=plan.options.max_num_seqs,
                stages=len(plan.stages),
                chunked=plan.options.enable_chunked_prefill,
                caches_prefixes=plan.options.enable_prefix_caching,
            )
        )
        self._thread = threading.Thread(target=self._run, name="rankwise-engine", daemon=True)
        self._thread.start()

    def send(self, order: Order) -> None:
        self._inbox.put(order)

    def _wake(self) -> None:
        self._inbox.put(None)

    def close(self) -> None:
        self._is_closing = True
        self._wake()
        self.executor.close()
        self._thread.join()

    def _run(self) -> None:
        ending: Exception = ClosedError("the engine was shut down")
        try:
            while not self._is_closing:
                try:
                    self._turn()
                except Exception as symptom:
                    if not self._is_closing:
                        self._recover(self.executor.watchdog.diagnose(symptom))
        except Exception as error:
            ending = error
        self._report(failure=Failure.of(ending, "the engine"))
        self.executor.close()

    def _turn(self) -> None:
        if self.executor.watchdog.failure is not None:
            raise self.executor.watchdog.failure
        while not self._inbox.empty():
            self._obey(self._inbox.get())
        while len(self._under_way) < len(self._plan.stages) and (
            batch := self._scheduler.schedule()
        ):
            self._under_way.append((batch, self.executor.submit(list(batch.values()))))
        self._report()  # only now, so that the workers compute meanwhile
        if self._under_way:
            self._collect()
        elif not (self._is_closing or self.executor.watchdog.failure):
            self._obey(self._inbox.get())

    def _collect(self) -> None:
        """Gives up soon, so that a long step doesn't keep a cancelled sequence's blocks."""
        batch, step = self._under_way[0]
        if (samples := self.executor.collect(step)) is not None:
            self._under_way.popleft()
            self._updates = self._scheduler.complete(batch, samples)
            for update in self._updates:
                if update.finish_reason:
                    del self._sequences[update.id]

    def _obey(self, order: Order | None) -> None:
        if isinstance(order, Add):
            for job in order.jobs:
                self._add(job, order.grammars)
        elif isinstance(order, Cancel):
            for sequence in filter(None, (self._sequences.pop(each, None) for each in order.ids)):
                self._scheduler.remove(sequence)
        elif order is not None:
            self._guides = Guides(order)

    def _add(self, job: Job, grammars: list[str]) -> None:
        start_guide = None
        if job.grammar is not None:
            start_guide = functools.partial(self._guides.start, grammars[job.grammar])
        self._sequences[job.id] = Sequence(job, start_guide)
        self._scheduler.add(self._sequences[job.id])

    def _report(self, is_restarting: bool = False, failure: Failure | None = None) -> None:
        updates, self._updates = self._updates, []
        self._reporter(Report(updates, self._scheduler.stats(), is_restarting, failure))

    def _recover(self, cause: Exception) -> None:
        """Starts new workers, which compute every sequence again. Raises once it gives up."""
        self._under_way.clear()
        self._scheduler.start_over()
        while not self._is_closing:
            self._count_restart(cause)
            logger.error("error: %s\nRestarting the workers", cause)
            self._report(is_restarting=True)
            self.executor.close()
            try:
                self.executor = Executor(self._plan)
                if not self._is_closing:  # or `close` has missed these workers
                    self.executor.load(self._blocks, self._wake)
                return
            except Exception as error:
                cause = error

    def _count_restart(self, cause: Exception) -> None:
        now = time.monotonic()
        self._restarts = [then for then in self._restarts if now - then < RESTART_WINDOW_SECONDS]
        if len(self._restarts) < self._plan.options.max_restarts:
            self._restarts.append(now)
        elif self._restarts:
            count = len(self._restarts) + 1
            raise RankwiseError(f"the workers failed {count} times; the last time, {cause}")
        else:
            raise cause
