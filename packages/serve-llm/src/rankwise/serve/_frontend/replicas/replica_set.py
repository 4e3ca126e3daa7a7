"""Several replicas behind `EngineClient`'s interface."""

import threading
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from rankwise.comm import ClosedError, RankwiseError
from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.platform import now
from rankwise.comm.runtime.threads import gather
from rankwise.serve._engine.protocol import (
    AddRequests,
    EngineCommand,
    EngineReport,
    LoadAdapter,
    Stats,
    UnloadAdapter,
    Vocabulary,
)
from rankwise.serve._engine.sequence import failure_of
from rankwise.serve._engine.sizing import EnginePlan
from rankwise.serve._frontend.engine_client import EngineClient, Listener
from rankwise.serve._frontend.replicas.dispatcher import Dispatcher
from rankwise.serve._frontend.replicas.engines import ReplicaLauncher, close_all
from rankwise.serve._frontend.replicas.failover import Failover
from rankwise.serve._frontend.replicas.pushes import ReplicaPushes
from rankwise.serve._frontend.replicas.replica import Replica
from rankwise.serve._frontend.replicas.shared_state import SharedState
from rankwise.serve._frontend.replicas.totals import total_stats
from rankwise.serve._weight_update.protocol import AbortPush, PushEvent, StartPush


class ReplicaSet:
    """One lock orders the clients' calls and all replicas' reports."""

    def __init__(self, plan: EnginePlan, launcher: ReplicaLauncher) -> None:
        self.failure: Failure | None = None
        self.on_push: Callable[[PushEvent | Exception], None] = lambda _: None
        self.lock = threading.RLock()
        self._shared, self.pushes = SharedState(self.broadcast), ReplicaPushes(self, plan)
        plans = enumerate(launcher.launch(plan))
        self.replicas = [Replica(i, own, launcher.engines[i], self) for i, own in plans]
        self._dispatcher = Dispatcher(self.replicas, self._candidates, self._shared)
        self._failover = Failover(self._dispatcher)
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
            stats[0].waiting += len(self._dispatcher.waiting) + len(self._dispatcher.held)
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
            if refusal := self._failover.failed_requests.error_of(command, now()):
                for request in command.requests:
                    listener(failure_of(request, refusal))
                return
            self._dispatcher.add(command, listener)
            self._dispatcher.dispatch()

    def cancel(self, ids: Iterable[int]) -> None:
        """Cancels those of the requests that have not finished."""
        with self.lock:
            if choices := list(filter(None, map(self._dispatcher.open.get, ids))):
                self._dispatcher.cancel(choices)
                self._dispatcher.dispatch()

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
            self._dispatcher.is_paused = True

    def is_drained(self) -> bool:
        """Whether every request from before the pause has ended."""
        with self.lock:
            return len(self._dispatcher.open) == len(self._dispatcher.held)

    def resume(self) -> None:
        with self.lock:
            self._dispatcher.resume()
            self._dispatcher.dispatch()

    def forget_prefixes(self) -> None:
        with self.lock:
            for replica in self.replicas:
                replica.load.forget_prefixes()

    def interrupt(self, error: Exception) -> None:
        """Passes `error` to every listener, which then gives up."""
        with self.lock:
            listeners = {choice.listener for choice in self._dispatcher.open.values()}
        for listener in (*listeners, self.on_push):
            listener(error)

    def close(self) -> None:
        self._fail(ClosedError("the engine was shut down"))
        if threading.main_thread().is_alive():
            gather(close_all([replica.close for replica in self.replicas]))
        else:  # at exit, Python 3.12 starts no thread
            for replica in self.replicas:
                replica.close()

    def _fail(self, error: Exception) -> None:
        with self.lock:
            self.failure = self.failure or Failure.of(error, "the frontend")
            for replica in self.replicas:
                replica.retire()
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

    def on_start(self, replica: Replica) -> None:
        for command in self._shared.for_new_engine():
            replica.send(command)
        if self.pushes.current is not None:
            replica.send(self.pushes.current)
        self._dispatcher.dispatch()

    def on_give_up(self, replica: Replica, cause: Exception) -> None:
        if all(each.state == "given up" for each in self.replicas):
            remedy = "Mend that and start again, or raise max_restarts (--max-restarts)."
            last = f"the last was {replica.index}: {cause}"
            self._fail(RankwiseError(f"no replica is left; {last}\n{remedy}"))
        else:
            self._dispatcher.dispatch()  # those that waited for its next engine

    def on_report(self, replica: Replica, report: EngineReport) -> None:
        is_lost = report.failure is not None and replica.is_lost
        if not is_lost:  # or the report is not the engine's own
            replica.stats = report.stats
        for update in report.updates:
            if update.error is not None:
                self._failover.on_error(replica, update)
            elif choice := replica.choices.get(update.id):
                self._dispatcher.deliver(replica, choice, update)
        if report.failure is None:
            replica.set_restarting(report.is_restarting)
            if report.is_restarting or report.suspects or replica.suspects:
                self._failover.on_failed_step(replica, report)
        elif _is_exit(cause := report.failure.error()):
            self._fail(cause)
        else:
            self._failover.on_engines_end(replica, cause, is_lost)
        self.pushes.on_report(replica.index, report)
        self._dispatcher.dispatch()


def _is_exit(cause: Exception) -> bool:
    """At exit, every worker group is shut down, and none should be replaced."""
    return isinstance(cause, ClosedError) and not threading.main_thread().is_alive()


Engines = EngineClient | ReplicaSet
