"""The loop that keeps the workers busy: schedule, submit, collect, report."""

import functools
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable

from rankwise import dag
from rankwise.comm import ClosedError
from rankwise.comm._failure import Failure
from rankwise.comm._serial import SerialThread
from rankwise.comm._weights.protocol import Done, Failed
from rankwise.serve._engine.delivery import Delivery
from rankwise.serve._engine.executor import Executor
from rankwise.serve._engine.guides import Guides
from rankwise.serve._engine.launch import settle_device
from rankwise.serve._engine.protocol import (
    Add,
    CallOff,
    Cancel,
    Job,
    Order,
    Push,
    PushNews,
    Report,
    Update,
    version_name,
)
from rankwise.serve._engine.restarts import Restarts
from rankwise.serve._engine.scheduler import Batch, Limits, Scheduler
from rankwise.serve._engine.sequence import Sequence
from rankwise.serve._engine.sizing import Plan

logger = logging.getLogger("rankwise.serve")

# Called on a background thread, so it must only pass the news on.
Reporter = Callable[[Report], None]


class Engine:
    """Runs on a thread of its own. Other threads only put orders in its inbox."""

    def __init__(self, plan: Plan, reporter: Reporter) -> None:
        plan = settle_device(plan)
        self._plan, self._reporter = plan, reporter
        self._inbox: queue.SimpleQueue[Order | None] = queue.SimpleQueue()  # None: look around
        self._sequences: dict[int, Sequence] = {}
        self._under_way: deque[tuple[Batch, dag.ResultRef]] = deque()
        self._updates: list[Update] = []
        self._restarts = Restarts(plan.options.max_restarts)
        self._is_closing = False
        self._version = self._pushes = 0
        self._delivery: Delivery | None = None
        # Sequences that came after the new weights. They wait until the earlier ones have ended.
        self._held: dict[int, Sequence] = {}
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
        self._deliverer = SerialThread("rankwise-delivery")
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
        self._deliverer.stop()

    def _turn(self) -> None:
        if self.executor.watchdog.failure is not None:
            raise self.executor.watchdog.failure
        while not self._inbox.empty():
            self._obey(self._inbox.get())
        if self._delivery is not None:
            self._tend(self._delivery)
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
                update.version = self._version
                if update.finish_reason:
                    del self._sequences[update.id]

    def _obey(self, order: Order | None) -> None:
        if isinstance(order, Add):
            # Decided once, so that all choices of a request get the same weights.
            is_held = self._delivery is not None and self._delivery.has_arrived
            for job in order.jobs:
                sequence = self._sequence(job, order.grammars)
                if is_held:
                    self._held[job.id] = sequence
                else:
                    self._start(sequence)
        elif isinstance(order, Cancel):
            for each in order.ids:
                self._held.pop(each, None)
                if each in self._sequences:
                    self._scheduler.remove(self._sequences.pop(each))
        elif isinstance(order, Push):
            self._delivery = Delivery(order, self._plan, self.executor, self._deliverer, self._wake)
        elif isinstance(order, CallOff):
            self._end_push(order.reason)
        elif order is not None:
            self._guides = Guides(order)

    def _sequence(self, job: Job, grammars: list[str]) -> Sequence:
        if job.grammar is None:
            return Sequence(job)
        return Sequence(job, functools.partial(self._guides.start, grammars[job.grammar]))

    def _start(self, sequence: Sequence) -> None:
        self._sequences[sequence.job.id] = sequence
        self._scheduler.add(sequence)

    def _tend(self, delivery: Delivery) -> None:
        if routes := delivery.take_routes():
            self._report(push=routes)
        if delivery.failure is not None:
            self._end_push(delivery.failure)
        elif delivery.has_arrived and not (self._sequences or self._under_way):
            self._report()  # the last tokens need not wait for the swap
            delivery.swap()
            self._scheduler.start_over()  # cached prefixes are the old weights' work
            self._version = self._pushes = self._pushes + 1
            self._end_push(Done(version_name(self._version)))

    def _end_push(self, outcome: Done | Failed) -> None:
        if self._delivery is not None:
            self._delivery.close()
            self._delivery = None
            for each in list(self._held):
                self._start(self._held.pop(each))
            self._report(push=outcome)

    def _report(
        self,
        is_restarting: bool = False,
        failure: Failure | None = None,
        push: PushNews | None = None,
    ) -> None:
        updates, self._updates, stats = self._updates, [], self._scheduler.stats()
        stats.waiting += len(self._held)
        self._reporter(Report(updates, stats, is_restarting, failure, push))

    def _lose_version(self, cause: Exception) -> None:
        """New workers load the checkpoint, and must not go on with what other weights began."""
        message = (
            f"{version_name(self._version)} was lost with the server's workers, so push it again; "
            f"the cause: {cause}"
        )
        for sequence in self._sequences.values():
            self._scheduler.remove(sequence)
            self._updates.append(sequence.failure(message))
        self._sequences, self._version = {}, 0

    def _recover(self, cause: Exception) -> None:
        """Starts new workers, which compute every sequence again. Raises once it gives up."""
        self._under_way.clear()
        self._scheduler.start_over()
        if self._version:
            self._lose_version(cause)
        self._end_push(Failed("broken", f"the server's workers failed: {cause}"))
        while not self._is_closing:
            self._restarts.count(cause, time.monotonic())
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
