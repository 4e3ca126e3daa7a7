"""Several replicas behind `EngineClient`'s interface."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from rankwise.comm import ClosedError, RankwiseError
from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.platform import now
from rankwise.comm.runtime.threads import gather
from rankwise.serve._engine.protocol import (
    AddRequests,
    CancelRequests,
    EngineCommand,
    EngineReport,
    LoadAdapter,
    Stats,
    TokenUpdate,
    UnloadAdapter,
    Vocabulary,
)
from rankwise.serve._engine.quarantine import FailedRequests
from rankwise.serve._engine.sequence import caused_by_request, failure_of
from rankwise.serve._engine.sizing import EnginePlan
from rankwise.serve._frontend.engine_client import EngineClient, Listener
from rankwise.serve._frontend.replicas.engines import ReplicaLauncher, close_all
from rankwise.serve._frontend.replicas.failover import OpenChoice
from rankwise.serve._frontend.replicas.pushes import ReplicaPushes
from rankwise.serve._frontend.replicas.replica import Replica
from rankwise.serve._frontend.replicas.routing import block_hashes, route
from rankwise.serve._frontend.replicas.shared_state import SharedState
from rankwise.serve._frontend.replicas.totals import total_stats
from rankwise.serve._log import logger
from rankwise.serve._weight_update.protocol import AbortPush, PushEvent, StartPush


class ReplicaSet:
    """It keeps every open choice's tokens, so that any replica can go on with it."""

    def __init__(self, plan: EnginePlan, launcher: ReplicaLauncher) -> None:
        self.failure: Failure | None = None
        self.on_push: Callable[[PushEvent | Exception], None] = lambda _: None
        self.lock = threading.RLock()
        # All by the frontend's ids.
        self._open: dict[int, OpenChoice] = {}
        self._waiting: dict[int, OpenChoice] = {}  # for a replica
        self._held: dict[int, OpenChoice] = {}  # by a pause
        self._is_paused = False
        self._on_trial: OpenChoice | None = None  # the one suspicious choice that was sent out
        self._engine_ids, self._failed_requests = itertools.count(), FailedRequests()
        self._shared, self.pushes = SharedState(self.broadcast), ReplicaPushes(self, plan)
        plans = enumerate(launcher.launch(plan))
        self.replicas = [Replica(i, own, launcher.engines[i], self) for i, own in plans]
        self.max_length = launcher.engines[0].engine.max_length
        for replica in self.replicas:
            replica.begin()

    @property
    def is_restarting(self) -> bool:
        return not self.serving()

    @property
    def stats_by_replica(self) -> list[Stats]:
        """What waits for a replica counts as waiting on the first."""
        with self.lock:
            stats = [replica.total_stats for replica in self.replicas]
            stats[0].waiting += len(self._waiting) + len(self._held)
        return stats

    @property
    def stats(self) -> Stats:
        with self.lock:
            stats, serving = total_stats(self.stats_by_replica), self.serving()
            losses = [self._loss_of(self.replicas[index]) for index in serving]
        usage, loss = stats.cache_usage / max(len(serving), 1), losses[0] if losses else None
        stats.version, stats.is_merged = self.pushes.version, self.pushes.is_merged
        return replace(stats, cache_usage=usage, loss=loss if all(losses) else None)

    def _loss_of(self, replica: Replica) -> str | None:
        """The loss of an earlier version no longer matters."""
        return replica.stats.loss if replica.stats.version == self.pushes.version else None

    def serving(self) -> list[int]:
        return [replica.index for replica in self.replicas if replica.state == "serving"]

    def add(self, command: AddRequests, listener: Listener) -> None:
        """`listener` gets each token until its request ends, or the failure of all replicas."""
        with self.lock:
            if self.failure is not None:
                raise self.failure.error()
            if refusal := self._failed_requests.error_of(command, now()):
                for request in command.requests:
                    listener(failure_of(request, refusal))
                return
            queue = self._held if self._is_paused else self._waiting
            for request in command.requests:
                self._open[request.id] = queue[request.id] = OpenChoice(request, command, listener)
                self._shared.hold(request.adapter)
            self._dispatch()

    def cancel(self, ids: Iterable[int]) -> None:
        """Cancels those of the requests that have not finished."""
        with self.lock:
            if choices := [self._open[each] for each in ids if each in self._open]:
                self._withdraw(choices)
                for choice in choices:
                    self._forget(choice)
                self._dispatch()

    def send(self, command: EngineCommand) -> None:
        with self.lock:
            if isinstance(command, LoadAdapter | UnloadAdapter | Vocabulary):
                self._shared.send(command)
            elif isinstance(command, StartPush | AbortPush):
                self.pushes.send(command)

    def send_to(self, index: int, command: EngineCommand) -> None:
        with self.lock:
            self.replicas[index].send(command)

    def broadcast(self, command: EngineCommand) -> None:
        with self.lock:
            for replica in self.replicas:
                replica.send(command)

    def pause(self) -> None:
        """New requests wait until `resume`. Earlier ones go on, and may move."""
        with self.lock:
            self._is_paused = True

    def is_drained(self) -> bool:
        """Whether every request from before the pause has ended."""
        with self.lock:
            return len(self._open) == len(self._held)

    def resume(self) -> None:
        with self.lock:
            self._waiting.update(self._held)
            self._is_paused, self._held = False, {}
            self._dispatch()

    def forget_prefixes(self) -> None:
        with self.lock:
            for replica in self.replicas:
                replica.load.forget_prefixes()

    def interrupt(self, error: Exception) -> None:
        """Passes `error` to every listener, which then gives up."""
        with self.lock:
            listeners = {choice.listener for choice in self._open.values()}
        for listener in (*listeners, self.on_push):
            listener(error)

    def close(self) -> None:
        self._fail(ClosedError("the engine was shut down"))
        gather(close_all([replica.close for replica in self.replicas]))

    def _fail(self, error: Exception) -> None:
        with self.lock:
            self.failure = self.failure or Failure.of(error, "the frontend")
        self.interrupt(self.failure.error())
        self.pushes.close()

    def _candidates(self) -> list[Replica]:
        """The fittest of those that serve. One that lacks the weights answers with an error."""
        left = [replica for replica in self.replicas if replica.state != "given up"]
        left = [replica for replica in left if not self._loss_of(replica)] or left
        serving = [replica for replica in left if replica.state == "serving"]
        is_loading = self.pushes.is_loading
        serving = [x for x in serving if not is_loading(x.index, x.stats.version)] or serving
        return [replica for replica in serving if not replica.suspects] or serving

    def _dispatch(self) -> None:
        if not (self._waiting and (replicas := self._candidates())):
            return
        loads, prompt, hashes = [replica.load for replica in replicas], None, list[int]()
        commands: dict[tuple[Replica, int], AddRequests] = {}  # for each client's request
        for choice in list(self._waiting.values()):
            if choice.is_suspicious:
                if self._on_trial is not None:
                    continue
                self._on_trial = choice
            if choice.request.prompt is not prompt:
                prompt, hashes = choice.request.prompt, block_hashes(choice.request)
            index, choice.pending_tokens = route(loads, hashes, len(prompt) + len(choice.output))
            replica = replicas[index]
            choice.replica, choice.engine_id = replica.index, next(self._engine_ids)
            replica.choices[choice.engine_id] = self._waiting.pop(choice.request.id)
            empty = AddRequests([], choice.group.grammars)
            commands.setdefault((replica, id(choice.group)), empty).requests.append(
                choice.engine_request()
            )
        for (replica, _), command in commands.items():
            replica.send(command)

    def _unassign(self, choice: OpenChoice) -> None:
        if choice.replica is not None:
            replica, choice.replica = self.replicas[choice.replica], None
            del replica.choices[choice.engine_id]
            replica.load.sequences -= 1
            replica.load.pending_tokens -= choice.pending_tokens
        if choice is self._on_trial:
            self._on_trial = None

    def _withdraw(self, choices: list[OpenChoice]) -> None:
        for replica in self.replicas:
            if ids := [each.engine_id for each in choices if each.replica == replica.index]:
                replica.send(CancelRequests(ids))
        for choice in choices:
            self._unassign(choice)

    def _forget(self, choice: OpenChoice) -> None:
        if self._open.pop(choice.request.id, None):
            self._waiting.pop(choice.request.id, None)
            self._held.pop(choice.request.id, None)
            self._shared.release(choice.request.adapter)

    def _move(self, replica: Replica, choices: list[OpenChoice]) -> None:
        self._withdraw(choices)
        replica.moved_choices += len(choices)
        self._waiting = {choice.request.id: choice for choice in choices} | self._waiting

    def on_start(self, replica: Replica) -> None:
        for command in self._shared.for_new_engine():
            replica.send(command)
        if self.pushes.current is not None:
            replica.send(self.pushes.current)
        self._dispatch()

    def on_give_up(self, replica: Replica, cause: Exception) -> None:
        if all(each.state == "given up" for each in self.replicas):
            self._fail(RankwiseError(f"no replica is left; the last was {replica.index}: {cause}"))

    def on_report(self, replica: Replica, report: EngineReport) -> None:
        is_lost = report.failure is not None and replica.is_lost
        if not is_lost:  # or the report is not the engine's own
            replica.stats = report.stats
        for update in report.updates:
            if update.error is not None:
                self._on_error(replica, update)
            elif choice := replica.choices.get(update.id):
                self._on_token(replica, choice, update)
        if report.failure is not None:
            self._on_failure(replica, report.failure.error(), is_lost)
        elif report.is_restarting or report.suspects or replica.suspects:
            self._on_failed_step(replica, report)
        if replica.state == "restarting" and not report.is_restarting:
            replica.state = "serving"
            replica.announce()
        self.pushes.on_report(replica.index, report)
        self._dispatch()

    def _on_token(self, replica: Replica, choice: OpenChoice, update: TokenUpdate) -> None:
        choice.output.append(update.token)
        replica.load.pending_tokens -= choice.pending_tokens
        choice.pending_tokens = 0
        if choice.failures:
            choice.clear_of_suspicion()
            self._on_trial = None if choice is self._on_trial else self._on_trial
        if update.finish_reason:
            self._unassign(choice)
            self._forget(choice)
        update.id, update.replica = choice.request.id, replica.index
        choice.listener(update)

    def _on_error(self, replica: Replica, update: TokenUpdate) -> None:
        assert update.error is not None
        choice = replica.choices.get(update.id)
        if update.error == replica.stats.loss:
            if choice and replica not in self._candidates():
                self._move(replica, [choice])
                return
        elif culprit := replica.suspects.get(update.id):
            self._reject(culprit, update)
            return
        if choice:
            self._end(choice, update)

    def _reject(self, culprit: OpenChoice, error: TokenUpdate) -> None:
        """If it is sent again, it fails at once, and reaches no other replica."""
        assert error.error is not None
        if error.error_field is None:
            self._failed_requests.add(culprit.request, culprit.group.grammars, error.error, now())
        for refund in culprit.on_guilty:
            refund()
        for choice in [each for each in self._open.values() if each.group is culprit.group]:
            self._end(choice, error)

    def _end(self, choice: OpenChoice, error: TokenUpdate) -> None:
        self._withdraw([choice])
        self._forget(choice)
        choice.listener(replace(error, id=choice.request.id))

    def _on_failed_step(self, replica: Replica, report: EngineReport) -> None:
        known = replica.suspects
        replica.suspects = {x: known.get(x) or replica.choices.get(x) for x in report.suspects}
        if not report.is_restarting:
            return
        replica.state, moving = "restarting", []
        replica.load.forget_prefixes()
        for engine_id, choice in replica.choices.items():
            if engine_id not in replica.suspects:
                moving.append(choice)
            elif engine_id not in known:  # or it has stayed before
                choice.failures += 1
                if not choice.stays(report.is_crash):
                    moving.append(choice)
                    cleared = CancelRequests([engine_id], are_innocent=True)
                    choice.on_innocent.append(functools.partial(replica.send, cleared))
        self._move(replica, moving)

    def _on_failure(self, replica: Replica, cause: Exception, is_lost: bool) -> None:
        culprit = self._on_trial
        if is_lost and culprit is not None and culprit.replica == replica.index:
            logger.error("error: a request was ended: %s", message := caused_by_request(cause))
            self._reject(culprit, failure_of(culprit.request, message))
            for choice in self._open.values():
                choice.clear_of_suspicion()
        else:
            culprit = None
        choices = list(replica.choices.values())
        self._move(replica, choices)
        replica.load.forget_prefixes()
        refund = replica.replace_engine(cause, is_spent=not is_lost)
        if culprit is not None:
            refund()
        elif is_lost:
            for choice in choices:
                choice.failures += 1
                choice.on_guilty.append(refund)


Engines = EngineClient | ReplicaSet
