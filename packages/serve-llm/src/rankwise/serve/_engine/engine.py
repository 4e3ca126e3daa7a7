"""The loop that keeps the workers busy: schedule, submit, collect, report."""

import contextlib
import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable

from rankwise import dag
from rankwise.comm import ClosedError, CollectiveTimeoutError, PeerLostError, WorkerGroup
from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.platform import now
from rankwise.comm.runtime.resharding import Done
from rankwise.serve._engine import protocol
from rankwise.serve._engine.adapter_cache import AdapterCache
from rankwise.serve._engine.cache_sizing import context_length, pool_shapes, total_bytes
from rankwise.serve._engine.executor import Executor, StepOverdue
from rankwise.serve._engine.launch import resolve_device
from rankwise.serve._engine.quarantine import FailedRequests, Quarantine, is_crash
from rankwise.serve._engine.restarts import RestartBudget
from rankwise.serve._engine.scheduler import ScheduledBatch, Scheduler, SchedulerLimits
from rankwise.serve._engine.sequence import Sequence, caused_by_request, failure_of
from rankwise.serve._engine.served_weights import ServedWeights
from rankwise.serve._engine.sizing import EnginePlan
from rankwise.serve._engine.speculation.speculator import speculator_of
from rankwise.serve._engine.structured_output import StructuredOutputManager
from rankwise.serve._engine.summary import summary
from rankwise.serve._errors import reason_of
from rankwise.serve._log import log, logger
from rankwise.serve._step import Step
from rankwise.serve._weight_update.protocol import (
    AbortPush,
    PushEvent,
    ReplicaCommand,
    StartPush,
    version_name,
)
from rankwise.serve._weight_update.update import WeightUpdate

# Called on a background thread, so it must only hand the report on.
ReportCallback = Callable[[protocol.EngineReport], None]

# A worker is gone or stuck. Any other exception leaves them all running.
_LOSSES = (PeerLostError, ClosedError, CollectiveTimeoutError, StepOverdue)


class Engine:
    """Runs on its own thread. Other threads only put commands in its inbox."""

    def __init__(
        self, plan: EnginePlan, on_report: ReportCallback, workers: WorkerGroup | None = None
    ) -> None:
        """`workers` are those of `start_early`."""
        plan = resolve_device(plan)
        self._plan, self._on_report = plan, on_report
        # None wakes the loop without a command.
        self._inbox: queue.SimpleQueue[protocol.EngineCommand | None] = queue.SimpleQueue()
        self._sequences: dict[int, Sequence] = {}
        self._in_flight: deque[tuple[ScheduledBatch, dag.ResultRef]] = deque()
        self._scheduling: Iterable[Sequence] = ()  # suspects, if scheduling raises
        self._updates: list[protocol.TokenUpdate] = []
        self._restarts = RestartBudget(plan.options.max_restarts)
        self._quarantine, self._failed_requests = Quarantine(), FailedRequests()
        self._is_crash = False  # of the latest failure
        self._counted_at: float | None = None  # when the suspects' restart was counted
        self._abandoned: set[Sequence] = set()  # suspects that were cancelled
        self._is_closing, self._restarts_begun = False, 0
        self._touched_share = 0.0  # of these workers' KV cache, at least
        # Sequences that arrived after the new weights. They start after the swap.
        self._deferred: dict[int, Sequence] = {}
        self._adapters = AdapterCache(plan.settings.adapter_slots)
        self.executor = Executor(plan, workers)
        try:  # nobody else can close the workers until this has returned
            self._cache_size = self.executor.size_cache()
            self.max_length = context_length(plan, self._cache_size)
            self.executor.load(self._cache_size, self._wake)
            log(summary(plan, self._cache_size, self.executor.kernels()))
            self._scheduler = Scheduler(
                SchedulerLimits(
                    pools=pool_shapes(plan, self._cache_size),
                    step_tokens=plan.settings.max_step_tokens,
                    sequences=plan.options.max_num_seqs,
                    stages=len(plan.stages),
                    chunked=plan.options.enable_chunked_prefill,
                    caches_prefixes=plan.options.enable_prefix_caching,
                    adapters=plan.settings.adapter_slots,
                    long_rope_after=plan.settings.model.spec.long_rope_after,
                ),
                speculator_of(plan, self._cache_size.blocks),
            )
            self._structured_output = StructuredOutputManager(self._wake)
            self._weights = ServedWeights(plan, self._untouched_cache, self._wake)
            self._thread = threading.Thread(target=self._run, name="rankwise-engine", daemon=True)
            self._thread.start()
        except BaseException:
            self._end_workers()
            raise

    def send(self, command: protocol.EngineCommand) -> None:
        self._inbox.put(command)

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
        cause_of_exit: BaseException = ClosedError("the engine was shut down")
        try:
            while not self._is_closing:
                try:
                    self._iterate()
                except Exception as symptom:
                    if not self._is_closing:
                        self._recover(symptom)
        except BaseException as error:
            cause_of_exit = error
        self._report(failure=Failure.of(cause_of_exit, "the engine"))
        self.executor.close()
        self._weights.close()
        self._structured_output.close()

    def _iterate(self) -> None:
        if self.executor.watchdog.failure is not None:
            raise self.executor.watchdog.failure
        while not (self._inbox.empty() or self._weights.pending):
            self._handle(self._inbox.get())
        if self._weights.pending:
            self._switch_version()
            return
        for command, error in self._structured_output.take_compiled():
            self._add_requests(command, error)
        if self._weights.push is not None:
            self._advance_push(self._weights.push)
        while len(self._in_flight) < len(self._plan.stages) and (batch := self._schedule()):
            self._scheduling = batch
            adapters = self._adapters.assign(batch, self._scheduler.running_adapters())
            step = Step(list(batch.values()), adapters)
            self._in_flight.append((batch, self.executor.submit(step)))
        self._scheduling = ()
        # A cancelled sequence whose step fails is run again, and so may need its adapter.
        if self._adapters.unloaded and not self._structured_output.waiting:
            batches = (batch for batch, _ in self._in_flight)
            alive = itertools.chain(self._sequences.values(), self._deferred.values(), *batches)
            self._adapters.drop_unloaded({sequence.request.adapter for sequence in alive})
        self._report()  # only now, so that the workers compute meanwhile
        if self._in_flight:
            self._collect()
        elif not (self._is_closing or self.executor.watchdog.failure):
            self._handle(self._inbox.get())

    def _schedule(self) -> ScheduledBatch:
        if self._quarantine.suspects:
            self._scheduling = [self._quarantine.first()]
            batch = self._scheduler.schedule_alone(self._quarantine.first())
        else:
            self._scheduling = self._sequences.values()
            batch = self._scheduler.schedule()
        for sequence, error in list(self._scheduler.errors.items()):
            self._fail(sequence, caused_by_request(error))
            self._wake()  # others may have waited for its blocks
        return batch

    def _collect(self) -> None:
        """Waits only briefly, so that a long step doesn't keep a cancelled sequence's blocks."""
        batch, step = self._in_flight[0]
        if (result := self.executor.collect(step)) is not None:
            self._updates = self._scheduler.complete(batch, result)
            self._in_flight.popleft()
            for update in self._updates:
                update.version = self._weights.version
                if (sequence := self._sequences.get(update.id)) is None:
                    continue  # abandoned, and removed at its first token of this step
                self._quarantine.release(sequence)
                if update.finish_reason or sequence in self._abandoned:
                    self._remove(sequence)

    def _handle(self, command: protocol.EngineCommand | None) -> None:
        if isinstance(command, protocol.AddRequests):
            if command.needs_vocabulary:
                self._structured_output.compile(command)
            else:
                self._add_requests(command)
        elif isinstance(command, protocol.CancelRequests):
            for each in command.ids:
                self._cancel(each, command.are_innocent)
        elif isinstance(command, protocol.LoadAdapter):
            self._adapters.weights[command.id] = command.weights
        elif isinstance(command, protocol.UnloadAdapter):
            self._adapters.unloaded.add(command.id)
        elif isinstance(command, StartPush):
            self._weights.begin_push(command, self.executor)
        elif isinstance(command, AbortPush):
            self._end_push(command.reason)
        elif isinstance(command, ReplicaCommand):
            self._weights.handle(command, self.executor)
        elif command is not None:
            self._structured_output.set_vocabulary(command)

    def _add_requests(
        self, command: protocol.AddRequests, error: BaseException | None = None
    ) -> None:
        try:
            if error is not None:
                raise error
            self._adapters.check(request.adapter for request in command.requests)
            refusal = self._weights.loss or self._failed_requests.error_of(command, now())
            sequences = list(self._structured_output.sequences(command))
        except BaseException as raised:
            refusal = caused_by_request(raised)
        if refusal is not None:
            self._updates += [failure_of(request, refusal) for request in command.requests]
        # Decided once, so that all choices of a request get the same weights.
        elif self._weights.push is not None and self._weights.push.has_arrived:
            self._deferred.update((sequence.request.id, sequence) for sequence in sequences)
        else:
            for sequence in sequences:
                self._start(sequence)

    def _cancel(self, request_id: int, is_innocent: bool) -> None:
        self._structured_output.waiting.discard(request_id)
        self._deferred.pop(request_id, None)
        if (sequence := self._sequences.get(request_id)) is None:
            return
        if sequence in self._quarantine.suspects and not is_innocent:
            self._abandoned.add(sequence)  # or a disconnect would hide the culprit
        else:
            self._remove(sequence)

    def _fail(self, sequence: Sequence, message: str) -> None:
        self._remove(sequence)
        self._updates.append(sequence.failure(message))

    def _remove(self, sequence: Sequence) -> None:
        del self._sequences[sequence.request.id]
        self._scheduler.remove(sequence)
        self.executor.forget(sequence.request.id)
        self._quarantine.release(sequence)
        self._abandoned.discard(sequence)

    def _start(self, sequence: Sequence) -> None:
        self._sequences[sequence.request.id] = sequence
        self._scheduler.add(sequence)

    def _untouched_cache(self) -> list[int]:
        """By rank, the bytes of host memory that look free, and that the KV cache may yet take."""
        plan, pools = self._plan, self._scheduler.cache.pools
        self._touched_share = max(self._touched_share, min(x.touched / x.count for x in pools))
        share = 1 - self._touched_share if plan.settings.device == "cpu" else 0
        return [int(share * total_bytes(plan, self._cache_size, [x])) for x in plan.shards]

    def _advance_push(self, push: WeightUpdate) -> None:
        if routes := push.take_routes():
            self._report(push=routes)
        if push.failure is not None:
            self._end_push(push.failure)
        elif push.has_arrived and not (self._sequences or self._in_flight):
            self._report()  # the last tokens need not wait for the swap
            self._weights.swap_push(push)
            self._scheduler.reset()  # cached prefixes came from the old weights
            self._end_push(Done(version_name(self._weights.version)))

    def _end_push(self, outcome: Done | Failure) -> None:
        if self._weights.push is not None:
            self._weights.push.close()
            self._weights.push = None
            for each in list(self._deferred):
                self._start(self._deferred.pop(each))
            self._report(push=outcome)

    def _switch_version(self) -> None:
        """A replica's. The frontend has ended all requests, so any sequence here is cancelled."""
        for sequence in list(self._abandoned):  # an error would make it the culprit
            self._remove(sequence)
        self._fail_all("the weights changed before the request ended")
        self._report()
        if self._in_flight:
            self._collect()
        else:
            self._weights.switch(self.executor)
            self._scheduler.reset()

    def _fail_all(self, message: str) -> None:
        for sequence in list(self._sequences.values()):
            self._fail(sequence, message)

    def _report(
        self,
        is_restarting: bool = False,
        failure: Failure | None = None,
        push: PushEvent | None = None,
    ) -> None:
        updates, self._updates, stats = self._updates, [], self._scheduler.stats()
        stats.waiting += len(self._deferred) + len(self._structured_output.waiting)
        stats.restarts, stats.version = self._restarts_begun, self._weights.version
        stats.is_merged, stats.loss = self._weights.is_merged, self._weights.loss
        report = protocol.EngineReport(updates, stats, is_restarting, failure, push)
        report.answer = self._weights.take_answer()
        if suspects := self._quarantine.suspects:
            report.suspects, report.is_crash = [x.request.id for x in suspects], self._is_crash
        self._on_report(report)

    def _recover(self, symptom: Exception) -> None:
        """Handles a failed step or worker, and recomputes every sequence. Raises if it gives up."""
        steps = [step for _, step in self._in_flight]
        computed = [*(s for batch, _ in self._in_flight for s in batch), *self._scheduling]
        self._in_flight, self._scheduling = deque(), ()
        for sequence in computed:
            if sequence.is_over:  # cancelled in mid-step, but still a suspect
                sequence.is_over = False
                self._start(sequence)
                self._abandoned.add(sequence)
        self._scheduler.reset()
        self._adapters.forget_slots()
        is_loss = isinstance(symptom, _LOSSES) or symptom is self.executor.watchdog.failure
        workers_are_healthy = bool(computed) and not is_loss and self._can_step(steps)
        cause = symptom if workers_are_healthy else self.executor.watchdog.diagnose(symptom)
        is_loss = is_loss or cause is not symptom
        self._is_crash = not is_loss or is_crash(cause)
        was_alone = bool(self._quarantine.suspects and computed)
        if culprit := self._quarantine.record_failure(computed, is_loss):
            self._reject(culprit, cause)
        elif workers_are_healthy:  # all may pass alone, if the batch was too large
            logger.error("error: a step failed, so its sequences run alone: %s", reason_of(cause))
        if not was_alone:
            self._counted_at = None
        if not workers_are_healthy:
            if not was_alone:  # otherwise counted when the suspects first failed
                self._counted_at = now()
                # A request is the likely cause, so allow one extra restart; `_reject` refunds it.
                is_provisional = bool(computed) and not is_loss
                self._restarts.count(cause, self._counted_at, spare=is_provisional)
            self._restart(cause, bool(computed))

    def _can_step(self, in_flight: list[dag.ResultRef]) -> bool:
        try:
            self.executor.try_step()
        except Exception:
            return False
        for step in in_flight:  # all over by now; the graph logs a failure that nobody reads
            with contextlib.suppress(Exception):
                step.get(0)
        return True

    def _reject(self, culprit: Sequence, cause: Exception) -> None:
        """Fails all choices of the culprit's request, since the others would fail too."""
        message, group = caused_by_request(cause), culprit.group
        logger.error("error: a request was ended: %s", message)
        # The culprit comes first, which is how a frontend with replicas knows it.
        for request in (culprit.request, *group.requests):
            if request.id in self._sequences:
                self._fail(self._sequences[request.id], message)
        self._failed_requests.add(culprit.request, group.grammars, message, now())
        if self._counted_at is not None:
            self._restarts.forgive(self._counted_at)

    def _restart(self, cause: Exception, must_try_step: bool) -> None:
        self._end_push(Failure("broken", f"the server's workers failed: {cause}"))
        while not self._is_closing:
            logger.error("error: %s\nRestarting the workers", cause)
            self._restarts_begun, self._touched_share = self._restarts_begun + 1, 0.0
            self._report(is_restarting=True)
            self._weights.end_workers(self.executor, cause)
            if self._weights.loss:
                self._fail_all(self._weights.loss)
            try:
                self.executor = Executor(self._weights.plan_for_restart())
                if not self._is_closing:  # or `close` has missed these workers
                    self.executor.load(self._cache_size, self._wake)
                    if must_try_step:  # if every step fails, no request is to blame
                        self.executor.try_step()
                    self._weights.restore(self.executor)
                return
            except Exception as error:
                cause = error
            if not self._is_closing:
                self._restarts.count(cause, now())
