"""Which version of the weights an engine's workers have, and how they come by another."""

import contextlib
import pickle
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

from rankwise.comm import ClosedError, CollectiveTimeoutError, PeerLostError
from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.messages import Pickle
from rankwise.comm.runtime.platform import Place
from rankwise.comm.runtime.threads import SerialExecutor
from rankwise.serve._engine.executor import Executor
from rankwise.serve._engine.sizing import EnginePlan
from rankwise.serve._log import log, logger
from rankwise.serve._weight_update.backup import SharedSlices, WeightBackup, borrow
from rankwise.serve._weight_update.protocol import (
    AskNeeds,
    ReplicaAnswer,
    ReplicaCommand,
    StageWeights,
    StartPush,
    UseWeights,
    version_name,
)
from rankwise.serve._weight_update.receiver import WeightReceiver
from rankwise.serve._weight_update.update import WeightUpdate


def without_checkpoint(plan: EnginePlan) -> EnginePlan:
    """After a whole model's push, the checkpoint is of no use, and may have been replaced."""
    return replace(plan, settings=replace(plan.settings, dummy_weights=True))


class ServedWeights:
    """Used on the engine's thread. A lone engine runs a `push` itself. A replica stages what the
    frontend has received, and changes its version only when it is told to."""

    def __init__(
        self, plan: EnginePlan, untouched_cache: Callable[[], list[int]], wake: Callable[[], None]
    ) -> None:
        self._plan, self._untouched_cache, self._wake = plan, untouched_cache, wake
        self._dtype = plan.settings.weight_dtype
        self.version, self.is_merged = 0, False
        self.loss: str | None = None  # what requests are told while the workers lack the version
        self.push: WeightUpdate | None = None
        self.pending: UseWeights | None = None  # no request may start before `switch`
        self._staged: dict[int, WeightUpdate] = {}  # at most one, by its ticket
        self._answer: tuple[int, Future[ReplicaAnswer]] | None = None
        self._backup, self._thread = WeightBackup(), SerialExecutor("rankwise-weight-update")

    def _update(
        self, source: StartPush | dict[int, SharedSlices] | None, executor: Executor
    ) -> WeightUpdate:
        dtype, timeout = self._plan.settings.weight_dtype, self._plan.options.worker_timeout
        untouched, thread = self._untouched_cache(), self._thread
        return WeightUpdate(
            source, executor, self._backup, untouched, dtype, timeout, thread, self._wake
        )

    def begin_push(self, command: StartPush, executor: Executor) -> None:
        self.push = self._update(command, executor)

    def swap_push(self, push: WeightUpdate) -> None:
        push.swap()
        self.version, self.loss = self.version + 1, None
        if not push.command.is_partial:
            self.is_merged = push.command.is_merged

    def handle(self, command: ReplicaCommand, executor: Executor) -> None:
        if isinstance(command, UseWeights):
            self._use(command)
            return
        self._drop_staged()
        if isinstance(command, AskNeeds):
            untouched = self._untouched_cache()
            self._expect(command.ticket, self._thread.submit(_needs, command, executor, untouched))
        elif isinstance(command, StageWeights):
            self._expect(command.ticket, self._stage(command, executor))

    def _expect(self, ticket: int, answer: Future[ReplicaAnswer]) -> None:
        self._answer = ticket, answer
        answer.add_done_callback(lambda _: self._wake())

    def _stage(self, command: StageWeights, executor: Executor) -> Future[ReplicaAnswer]:
        try:
            if command.is_partial and self._backup.is_missing:
                raise ClosedError("it lacks the version that the push changes")
            update = self._update(borrow(command.slices, self._dtype), executor)
        except Exception as error:
            failed = Future[ReplicaAnswer]()
            failed.set_exception(error)
            return failed
        self._staged = {command.ticket: update}
        return self._thread.submit(_staged, command, update)

    def take_answer(self) -> ReplicaAnswer | None:
        if self._answer is None or not self._answer[1].done():
            return None
        (ticket, answer), self._answer = self._answer, None
        if (error := answer.exception()) is None:
            return answer.result()
        is_lost = isinstance(error, PeerLostError | ClosedError | CollectiveTimeoutError)
        return ReplicaAnswer(ticket, Failure("lost" if is_lost else "broken", str(error)))

    def _drop_staged(self) -> None:
        for update in self._staged.values():
            update.close()
        self._staged, self._answer = {}, None

    def _use(self, command: UseWeights) -> None:
        """In an order that leaves no way back to the old version, whatever raises."""
        if command.version != self.version:
            self.pending = command
        self._backup.borrow(None, command.replaces_checkpoint)
        if command.copy is not None:
            with contextlib.suppress(FileNotFoundError):  # a later command is on its way
                copy = borrow(command.copy, self._dtype)
                self._backup.borrow(copy, command.replaces_checkpoint)

    def switch(self, executor: Executor) -> None:
        """To the pending version. If this raises, the restart brings that version."""
        assert self.pending is not None
        staged = self._staged.get(self.pending.ticket)
        self._take_pending()
        if staged is not None and staged.has_arrived:
            staged.swap()
            self._drop_staged()
        elif self._backup.is_missing:
            self._drop_staged()
            self._lose("this replica missed its push")
        else:
            self._drop_staged()
            self.restore(executor)

    def _take_pending(self) -> None:
        if self.pending is not None:
            self.version, self.is_merged = self.pending.version, self.pending.is_merged
            self.pending = self.loss = None

    def end_workers(self, executor: Executor, cause: Exception) -> None:
        """Before a restart. It sets `loss` if the version goes with them."""
        self._drop_staged()
        self._take_pending()
        executor.close()
        self._thread.flush()  # only now is the backup left alone
        if self._backup.is_missing:
            self._lose(cause)

    def _lose(self, cause: object) -> None:
        """Other weights must never answer in its place."""
        self.loss = self.loss or (
            f"{version_name(self.version)} was lost with the server's workers, as the engine had "
            f"no room for a copy, so push the whole model again; the cause: {cause}"
        )
        logger.error("error: %s", self.loss)

    def plan_for_restart(self) -> EnginePlan:
        return without_checkpoint(self._plan) if self._backup.replaces_checkpoint else self._plan

    def restore(self, executor: Executor) -> None:
        if self.version and not self._backup.is_missing:
            with contextlib.closing(self._update(None, executor)) as update:
                update.transferred.result()
                update.swap()
            log(f"Restored {version_name(self.version)}")

    def close(self) -> None:
        self._thread.stop()


def _needs(command: AskNeeds, executor: Executor, untouched_cache: list[int]) -> ReplicaAnswer:
    workers, host = executor.group.workers, Place.here().host
    needs = executor.call_receivers("answer", WeightReceiver.wanted, [command.names] * len(workers))
    here = [x for x, each in zip(untouched_cache, workers, strict=True) if each.place.host == host]
    return ReplicaAnswer(command.ticket, None, Pickle(pickle.dumps(needs)), sum(here))


def _staged(command: StageWeights, update: WeightUpdate) -> ReplicaAnswer:
    update.transferred.result()
    return ReplicaAnswer(command.ticket)
