"""Giving new weights to all replicas, or to none.

The trainers send once, into the frontend's copy. The replicas stage that while they serve. Then new
requests wait until the open ones have ended, and every replica is told to use the new version. So a
request never outlives its version, and may move to any replica. One that missed the push, or starts
later, loads the version from the copy before it takes its next request.
"""

import contextlib
import itertools
import pickle
import queue
from collections.abc import Callable
from typing import Protocol

import torch
from msgspec.structs import replace

from rankwise.comm import RankwiseError
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Failure
from rankwise.comm.runtime.resharding import Done
from rankwise.comm.runtime.threads import SerialExecutor
from rankwise.serve._engine.protocol import EngineCommand, EngineReport
from rankwise.serve._engine.served_weights import without_checkpoint
from rankwise.serve._engine.sizing import EnginePlan
from rankwise.serve._weight_update.backup import allocate, describe
from rankwise.serve._weight_update.frontend_receiver import open_receiver
from rankwise.serve._weight_update.protocol import (
    AbortPush,
    AskNeeds,
    DropStaged,
    PushEvent,
    ReplicaAnswer,
    StageWeights,
    StartPush,
    UseWeights,
    version_name,
)
from rankwise.serve._weight_update.receiver import RankNeeds
from rankwise.serve._weight_update.shared_backup import Reservation, SharedBackup


class _Replicas(Protocol):
    on_push: Callable[[PushEvent | Exception], None]

    def serving(self) -> list[int]: ...

    def send_to(self, index: int, command: EngineCommand) -> None: ...

    def broadcast(self, command: EngineCommand) -> None: ...

    def pause(self) -> None: ...

    def is_drained(self) -> bool: ...

    def resume(self) -> None: ...

    def forget_prefixes(self) -> None: ...


class _CalledOff(Exception):
    pass


class _Push:
    """What other threads tell the one that runs a push."""

    def __init__(self) -> None:
        self.abort_reason: Failure | None = None
        # A replica's index, and its answer or the news of its loss. None only wakes.
        self.events: queue.SimpleQueue[tuple[int, ReplicaAnswer | Failure] | None]
        self.events = queue.SimpleQueue()
        self.is_draining = False

    def abort(self, reason: Failure) -> None:
        self.abort_reason = self.abort_reason or reason
        self.events.put(None)

    def check(self) -> None:
        if self.abort_reason is not None:
            raise _CalledOff

    def wait(self) -> tuple[int, ReplicaAnswer | Failure] | None:
        self.check()
        with contextlib.suppress(queue.Empty):
            return self.events.get(timeout=PAUSE_SECONDS)
        return None


class ReplicaPushes:
    """Its public methods never wait, and take no lock."""

    def __init__(self, replicas: _Replicas, plan: EnginePlan) -> None:
        self._replicas, self._silence_seconds = replicas, plan.options.worker_timeout
        self._dtype = plan.settings.weight_dtype
        self._backup = SharedBackup(getattr(torch, self._dtype))
        self.current: UseWeights | None = None  # a new engine gets it before any request
        self._push: _Push | None = None
        self._staged: set[int] = set()  # the replicas that took part in the last push
        self._tickets, self._thread = itertools.count(), SerialExecutor("rankwise-pushes")

    @property
    def version(self) -> int:
        return self.current.version if self.current else 0

    @property
    def is_merged(self) -> bool:
        return self.current is not None and self.current.is_merged

    def is_loading(self, index: int, version: int) -> bool:
        """Whether a replica that reports this version needs more than a swap to answer."""
        return version != self.version and index not in self._staged

    def plan_for_replacement(self, plan: EnginePlan) -> EnginePlan:
        is_whole = self.current is not None and self.current.replaces_checkpoint
        return without_checkpoint(plan) if is_whole else plan

    def send(self, command: StartPush | AbortPush) -> None:
        if isinstance(command, StartPush):
            self._push = _Push()
            self._thread.submit(self._run, self._push, command)
        elif (push := self._push) is not None:
            push.abort(command.reason)

    def on_report(self, index: int, report: EngineReport) -> None:
        """Whenever a replica stops serving, a report must say so."""
        if is_lost := report.failure is not None or report.is_restarting:
            self._staged.discard(index)
        if (push := self._push) is None:
            return
        if is_lost:
            restart = Failure("lost", "its workers failed, as the server's log says")
            push.events.put((index, report.failure or restart))
        elif report.answer is not None:
            push.events.put((index, report.answer))
        elif push.is_draining:
            push.events.put(None)

    def close(self) -> None:
        self.send(AbortPush(Failure("broken", "the engine was shut down")))
        self._thread.submit(self._free)
        self._thread.stop()

    def _free(self) -> None:
        self._backup = SharedBackup(getattr(torch, self._dtype))

    def _run(self, push: _Push, command: StartPush) -> None:
        outcome: Done | Failure
        try:
            outcome = Done(version_name(self._update(push, command)))
        except Exception as error:
            outcome = push.abort_reason or Failure("broken", str(error))
            self._replicas.broadcast(DropStaged())
        if self._push is push:
            self._push = None
        self._replicas.on_push(outcome)

    def _update(self, push: _Push, command: StartPush) -> int:
        needs, reservation = self._reserve(push, command)
        self._receive(push, command, needs, reservation)
        stage = StageWeights(next(self._tickets), describe(reservation.pushed), command.is_partial)
        self._staged = set(self._ask(push, stage))
        self._replicas.pause()
        try:
            push.is_draining = True
            while not self._replicas.is_drained():
                push.wait()
            push.check()
            self._commit(command, reservation, stage.ticket)
        finally:
            self._replicas.resume()
        return self.version

    def _reserve(self, push: _Push, command: StartPush) -> tuple[list[RankNeeds], Reservation]:
        names = {part.name for held in command.held for part in held}
        answers = list(self._ask(push, AskNeeds(next(self._tickets), names)).values())
        needs = pickle.loads(answers[0].needs or b"")  # all replicas have one layout
        untouched_cache = sum(each.untouched_cache for each in answers)
        if command.is_partial:
            return needs, self._backup.reserve_partial(needs, untouched_cache)
        plan = self._backup.plan(needs, untouched_cache)
        if plan.drops_old and self.current is not None:
            self._backup.copy = None
            self._announce(replace(self.current, copy=None))
            self._ask(push, AskNeeds(next(self._tickets), set()))  # until all have let go of it
        return needs, self._backup.reserve_whole(needs, plan.keeps_new)

    def _receive(
        self, push: _Push, command: StartPush, needs: list[RankNeeds], reservation: Reservation
    ) -> None:
        staged = [allocate(own.tied, getattr(torch, self._dtype)) for own in needs]
        for rank, shared in reservation.pushed.items():
            staged[rank] |= shared.slices
        wanted = [part for own in needs for part in own.parts]
        targets = [x for own, into in zip(needs, staged, strict=True) for x in own.targets(into)]
        silence = self._silence_seconds
        receiver, routes = open_receiver(command, wanted, targets, self._dtype, silence)
        with contextlib.closing(receiver):
            self._replicas.on_push(routes)
            while not receiver.is_complete(PAUSE_SECONDS):
                push.check()
        for own, arrived in zip(needs, staged, strict=True):
            own.check_tied(arrived)

    def _ask(self, push: _Push, command: AskNeeds | StageWeights) -> dict[int, ReplicaAnswer]:
        """The answers of the serving replicas that live to give one. At least one must."""
        while not (push.events.empty() and (fresh := set(self._replicas.serving()))):
            push.wait()
        asked = set[int]()
        while fresh:
            answers, cause = self._ask_each(push, command, fresh)
            if answers:
                return answers
            asked |= fresh
            fresh = set(self._replicas.serving()) - asked  # those that have come back meanwhile
        raise RankwiseError(f"every replica failed during the push; {cause}")

    def _ask_each(
        self, push: _Push, command: AskNeeds | StageWeights, indices: set[int]
    ) -> tuple[dict[int, ReplicaAnswer], str]:
        """The answers, and the cause of the last replica's loss."""
        for index in indices:
            self._replicas.send_to(index, command)
        waiting, answers, cause = set(indices), {}, ""
        while waiting:
            if (event := push.wait()) is None or event[0] not in waiting:
                continue
            index, answer = event
            if isinstance(answer, Failure):
                cause = f"replica {index}: {answer.message}"
            elif answer.ticket != command.ticket:
                continue
            elif answer.failure is None:
                answers[index] = answer
            else:
                cause = f"replica {index}: {answer.failure.message}"
                if answer.failure.kind != "lost":
                    raise RankwiseError(cause)
            waiting.remove(index)
        return answers, cause

    def _commit(self, command: StartPush, reservation: Reservation, ticket: int) -> None:
        backup = self._backup
        backup.commit(reservation)
        is_merged = self.is_merged if command.is_partial else command.is_merged
        copy = None if backup.copy is None else describe(backup.copy)
        self._announce(
            UseWeights(self.version + 1, is_merged, ticket, copy, backup.replaces_checkpoint)
        )
        self._replicas.forget_prefixes()

    def _announce(self, command: UseWeights) -> None:
        self.current = command  # first, so that an engine which starts now gets it either way
        self._replicas.broadcast(command)
