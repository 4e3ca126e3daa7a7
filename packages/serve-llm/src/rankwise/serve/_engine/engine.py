"""The loop that keeps the workers busy: schedule, submit, collect, report."""

import contextlib
import logging
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable

from rankwise import dag
from rankwise.comm import ClosedError, CollectiveTimeoutError, PeerLostError
from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.platform import now
from rankwise.comm.runtime.resharding import Done
from rankwise.comm.runtime.threads import SerialExecutor
from rankwise.serve._engine.arrivals import Arrivals
from rankwise.serve._engine.delivery import Delivery
from rankwise.serve._engine.executor import Executor, StepOverdue
from rankwise.serve._engine.launch import settle_device
from rankwise.serve._engine.protocol import (
    Add,
    CallOff,
    Cancel,
    Order,
    Push,
    PushNews,
    Report,
    Update,
    version_name,
)
from rankwise.serve._engine.quarantine import Culprits, Quarantine
from rankwise.serve._engine.restarts import Restarts
from rankwise.serve._engine.scheduler import Batch, Limits, Scheduler
from rankwise.serve._engine.sequence import Sequence, caused_by_request, failure_of
from rankwise.serve._engine.sizing import EngineSizes
from rankwise.serve._errors import reason_of

logger = logging.getLogger("rankwise.serve")

# Called on a background thread, so it must only pass the news on.
Reporter = Callable[[Report], None]

# A worker is gone or stuck. Any other exception leaves them all running.
_LOSSES = (PeerLostError, ClosedError, CollectiveTimeoutError, StepOverdue)


class Engine:
    """Runs on a thread of its own. Other threads only put orders in its inbox."""

    def __init__(self, plan: EngineSizes, reporter: Reporter) -> None:
        plan = settle_device(plan)
        self._plan, self._reporter = plan, reporter
        self._inbox: queue.SimpleQueue[Order | None] = queue.SimpleQueue()  # None: look around
        self._sequences: dict[int, Sequence] = {}
        self._under_way: deque[tuple[Batch, dag.ResultRef]] = deque()
        self._in_hand: Iterable[Sequence] = ()  # that the next step is being made from
        self._updates: list[Update] = []
        self._restarts = Restarts(plan.options.max_restarts)
        self._quarantine, self._culprits = Quarantine(), Culprits()
        self._counted_at: float | None = None  # the restart that the suspects may have caused
        self._abandoned: set[Sequence] = set()  # suspects that were cancelled
        self._is_closing = False
        self._version = self._pushes = 0
        self._delivery: Delivery | None = None
        # Sequences that came after the new weights. They wait until the earlier ones have ended.
        self._held: dict[int, Sequence] = {}
        self.executor = Executor(plan)
        try:  # nobody else can close the workers until this has returned
            self._blocks = self.executor.size_cache()
            self.executor.load(self._blocks, self._wake)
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
            self._arrivals = Arrivals(self._wake)
            self._deliverer = SerialExecutor("rankwise-delivery")
            self._thread = threading.Thread(target=self._run, name="rankwise-engine", daemon=True)
            self._thread.start()
        except BaseException:
            self._end_workers()
            raise

    def send(self, order: Order) -> None:
        self._inbox.put(order)

    def _wake(self) -> None:
        self._inbox.put(None)

    def close(self) -> None:
        self._end_workers()
        self._thread.join()

    def _end_workers(self) -> None:
        self._is_closing = True  # first, or the engine's thread would start new ones
        self._wake()
        self.executor.close()

    def _run(self) -> None:
        ending: BaseException = ClosedError("the engine was shut down")
        try:
            while not self._is_closing:
                try:
                    self._turn()
                except Exception as symptom:
                    if not self._is_closing:
                        self._recover(symptom)
        except BaseException as error:
            ending = error
        self._report(failure=Failure.of(ending, "the engine"))
        self.executor.close()
        self._deliverer.stop()
        self._arrivals.close()

    def _turn(self) -> None:
        if self.executor.watchdog.failure is not None:
            raise self.executor.watchdog.failure
        while not self._inbox.empty():
            self._obey(self._inbox.get())
        for order, error in self._arrivals.take_compiled():
            self._take(order, error)
        if self._delivery is not None:
            self._tend(self._delivery)
        while len(self._under_way) < len(self._plan.stages) and (batch := self._schedule()):
            self._in_hand = batch
            self._under_way.append((batch, self.executor.submit(list(batch.values()))))
        self._in_hand = ()
        self._report()  # only now, so that the workers compute meanwhile
        if self._under_way:
            self._collect()
        elif not (self._is_closing or self.executor.watchdog.failure):
            self._obey(self._inbox.get())

    def _schedule(self) -> Batch:
        if self._quarantine.suspects:
            self._in_hand = [self._quarantine.first()]
            batch = self._scheduler.schedule_alone(self._quarantine.first())
        else:
            self._in_hand = self._sequences.values()
            batch = self._scheduler.schedule()
        for sequence, error in list(self._scheduler.raised.items()):
            self._fail(sequence, caused_by_request(error))
            self._wake()  # others may have waited for its blocks
        return batch

    def _collect(self) -> None:
        """Gives up soon, so that a long step doesn't keep a cancelled sequence's blocks."""
        batch, step = self._under_way[0]
        if (samples := self.executor.collect(step)) is not None:
            self._updates = self._scheduler.complete(batch, samples)
            self._under_way.popleft()
            for update in self._updates:
                update.version = self._version
                sequence = self._sequences[update.id]
                self._quarantine.release(sequence)
                if update.finish_reason or sequence in self._abandoned:
                    self._remove(sequence)

    def _obey(self, order: Order | None) -> None:
        if isinstance(order, Add):
            if order.grammars:
                self._arrivals.compile(order)
            else:
                self._take(order)
        elif isinstance(order, Cancel):
            for each in order.ids:
                self._cancel(each)
        elif isinstance(order, Push):
            self._delivery = Delivery(order, self._plan, self.executor, self._deliverer, self._wake)
        elif isinstance(order, CallOff):
            self._end_push(order.reason)
        elif order is not None:
            self._arrivals.learn(order)

    def _take(self, order: Add, error: BaseException | None = None) -> None:
        try:
            if error is not None:
                raise error
            refusal = self._culprits.error_of(order.jobs, order.grammars, now())
            sequences = list(self._arrivals.sequences(order))
        except BaseException as raised:
            refusal = caused_by_request(raised)
        if refusal is not None:
            self._updates += [failure_of(job, refusal) for job in order.jobs]
        # Decided once, so that all choices of a request get the same weights.
        elif self._delivery is not None and self._delivery.has_arrived:
            self._held.update((sequence.job.id, sequence) for sequence in sequences)
        else:
            for sequence in sequences:
                self._start(sequence)

    def _cancel(self, job: int) -> None:
        self._arrivals.waiting.discard(job)
        self._held.pop(job, None)
        if (sequence := self._sequences.get(job)) is None:
            return
        if sequence in self._quarantine.suspects:  # or hanging up would hide who broke the step
            self._abandoned.add(sequence)
        else:
            self._remove(sequence)

    def _fail(self, sequence: Sequence, message: str) -> None:
        self._remove(sequence)
        self._updates.append(sequence.failure(message))

    def _remove(self, sequence: Sequence) -> None:
        del self._sequences[sequence.job.id]
        self._scheduler.remove(sequence)
        self._quarantine.release(sequence)
        self._abandoned.discard(sequence)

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

    def _end_push(self, outcome: Done | Failure) -> None:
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
        stats.waiting += len(self._held) + len(self._arrivals.waiting)
        self._reporter(Report(updates, stats, is_restarting, failure, push))

    def _lose_version(self, cause: Exception) -> None:
        """New workers load the checkpoint, and must not go on with what other weights began."""
        message = (
            f"{version_name(self._version)} was lost with the server's workers, so push it again; "
            f"the cause: {cause}"
        )
        for sequence in list(self._sequences.values()):
            self._fail(sequence, message)
        self._version = 0

    def _recover(self, symptom: Exception) -> None:
        """Every sequence is then computed again. Raises once it gives up."""
        steps = [step for _, step in self._under_way]
        computed = [*(s for batch, _ in self._under_way for s in batch), *self._in_hand]
        self._under_way, self._in_hand = deque(), ()
        for sequence in computed:
            if sequence.is_over:  # cancelled in mid-step, and no less a suspect for that
                sequence.is_over = False
                self._start(sequence)
                self._abandoned.add(sequence)
        self._scheduler.start_over()
        is_loss = isinstance(symptom, _LOSSES) or symptom is self.executor.watchdog.failure
        is_intact = bool(computed) and not is_loss and self._can_step(steps)
        cause = symptom if is_intact else self.executor.watchdog.diagnose(symptom)
        is_loss = is_loss or cause is not symptom
        was_alone = bool(self._quarantine.suspects and computed)
        if culprit := self._quarantine.record_failure(computed, is_loss):
            self._reject(culprit, cause)
        elif is_intact:  # the sequences may all pass alone, as when only the batch is too large
            logger.error("error: a step failed, so its sequences run alone: %s", reason_of(cause))
        if not was_alone:
            self._counted_at = None
        if not is_intact:
            if not was_alone:  # or it counted when the suspects first failed
                self._counted_at = now()
                # An exception in a step is likely a request's, whose restart is taken back.
                is_on_credit = bool(computed) and not is_loss
                self._restarts.count(cause, self._counted_at, spare=is_on_credit)
            self._restart(cause, bool(computed))

    def _can_step(self, under_way: list[dag.ResultRef]) -> bool:
        try:
            self.executor.try_step()
        except Exception:
            return False
        for step in under_way:  # all over by now; the graph logs a failure that nobody reads
            with contextlib.suppress(Exception):
                step.get(0)
        return True

    def _reject(self, culprit: Sequence, cause: Exception) -> None:
        """Fails the culprit's whole request, whose other choices would do the same."""
        message, order = caused_by_request(cause), culprit.order
        logger.error("error: a request was ended: %s", message)
        for job in order.jobs:
            if job.id in self._sequences:
                self._fail(self._sequences[job.id], message)
        self._culprits.add(culprit.job, order.grammars, message, now())
        if self._counted_at is not None:
            self._restarts.forgive(self._counted_at)

    def _restart(self, cause: Exception, must_try_step: bool) -> None:
        if self._version:
            self._lose_version(cause)
        self._end_push(Failure("broken", f"the server's workers failed: {cause}"))
        while not self._is_closing:
            logger.error("error: %s\nRestarting the workers", cause)
            self._report(is_restarting=True)
            self.executor.close()
            try:
                self.executor = Executor(self._plan)
                if not self._is_closing:  # or `close` has missed these workers
                    self.executor.load(self._blocks, self._wake)
                    if must_try_step:  # workers that fail every step are no request's fault
                        self.executor.try_step()
                return
            except Exception as error:
                cause = error
            if not self._is_closing:
                self._restarts.count(cause, now())
