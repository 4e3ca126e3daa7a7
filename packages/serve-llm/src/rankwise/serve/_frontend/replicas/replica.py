"""One replica: its engine, and the next one when that is lost."""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Literal, Protocol

from msgspec.structs import replace

from rankwise.comm import ClosedError
from rankwise.comm.runtime.platform import now
from rankwise.comm.runtime.threads import start_call, wait_for_futures
from rankwise.serve._engine.process import EngineProcess
from rankwise.serve._engine.protocol import EngineCommand, EngineReport, Stats
from rankwise.serve._engine.restarts import WINDOW_SECONDS, RestartBudget
from rankwise.serve._engine.sizing import EnginePlan
from rankwise.serve._frontend.replicas.engines import ReplicaEngine
from rankwise.serve._frontend.replicas.open_choice import OpenChoice
from rankwise.serve._frontend.replicas.pushes import ReplicaPushes
from rankwise.serve._frontend.replicas.routing import ReplicaLoad
from rankwise.serve._frontend.replicas.totals import total_stats, without_sequences
from rankwise.serve._log import log, logger

# Its engine restarts its own workers. The frontend replaces an engine.
ReplicaState = Literal["serving", "restarting", "replacing", "given up"]

_CLOSE_SECONDS = 30.0


class ReplicaOwner(Protocol):
    """Its methods are called under its lock."""

    lock: threading.RLock
    pushes: ReplicaPushes

    def on_start(self, replica: "Replica") -> None: ...

    def on_report(self, replica: "Replica", report: EngineReport) -> None: ...

    def on_give_up(self, replica: "Replica", cause: Exception) -> None: ...


class Replica:
    def __init__(
        self, index: int, plan: EnginePlan, first: ReplicaEngine, owner: ReplicaOwner
    ) -> None:
        assert plan.replica is not None
        self.index, self._plan, self._current, self._owner = index, plan, first, owner
        self.state: ReplicaState = "replacing"
        self.stats = Stats()  # its engine's latest
        cached_blocks = plan.replica.cache_size[0] if plan.options.enable_prefix_caching else 0
        self.load = ReplicaLoad(cached_blocks)
        # Both by their ids in the engine. A suspect may have moved to another replica.
        self.choices: dict[int, OpenChoice] = {}
        self.suspects: dict[int, OpenChoice | None] = {}
        self.moved_choices = 0
        self._earlier_stats = Stats()  # of lost engines, so that no counter falls
        self._budget = RestartBudget(plan.options.max_restarts)
        self._replacement: Future[None] | None = None
        self._closed = threading.Event()

    @property
    def has_engine(self) -> bool:
        return self.state in ("serving", "restarting")

    @property
    def total_stats(self) -> Stats:
        if self.state == "serving":
            return total_stats([self._earlier_stats, self.stats])
        totals = total_stats([self._earlier_stats, without_sequences(self.stats)])
        return replace(totals, waiting=len(self.choices))

    @property
    def engine_pid(self) -> int:
        engine = self._current.engine
        return engine.pid if isinstance(engine, EngineProcess) else os.getpid()

    def send(self, command: EngineCommand) -> None:
        if self.has_engine:
            self._current.engine.send(command)

    def begin(self) -> None:
        """Once its engine has loaded."""
        with self._owner.lock:
            engine, self.state = self._current, "serving"
            self._owner.on_start(self)
        self._announce()
        engine.listen(functools.partial(self._on_report, engine))

    def set_restarting(self, is_restarting: bool) -> None:
        if is_restarting:
            self.state = "restarting"
            self.load.forget_prefixes()
        elif self.state == "restarting":
            self.state = "serving"
            self._announce()

    def _announce(self) -> None:
        log(f"Replica {self.index} serves, with its engine in pid {self.engine_pid}")

    def _on_report(self, engine: ReplicaEngine, report: EngineReport) -> None:
        with self._owner.lock:
            if engine is self._current and self.has_engine and not self._closed.is_set():
                self._owner.on_report(self, report)

    @property
    def is_lost(self) -> bool:
        """After a report of failure: whether the engine died or froze, and didn't just give up."""
        engine = self._current.engine
        return isinstance(engine, EngineProcess) and engine.is_lost

    def replace_engine(self, cause: Exception, is_spent: bool = False) -> Callable[[], None]:
        """Under the owner's lock. Returns what takes this back from the count of restarts.

        `is_spent` means that the engine has used up the restarts, on its workers.
        """
        self._earlier_stats = total_stats([self._earlier_stats, without_sequences(self.stats)])
        self.stats, self.suspects, counted_at = Stats(), {}, now()
        self.load.forget_prefixes()
        self._plan_replacement(cause, counted_at, is_spent)
        self._replacement = start_call("rankwise-replica", self._replace)
        return functools.partial(self._budget.forgive, counted_at)

    def _plan_replacement(self, cause: Exception, counted_at: float, is_spent: bool) -> None:
        if not is_spent:
            try:
                self._budget.count(cause, counted_at)
            except Exception as error:
                cause, is_spent = error, True
        self.state = "given up" if is_spent else "replacing"
        if not is_spent:
            logger.error(
                "error: replica %d: %s\nReplacing replica %d", self.index, cause, self.index
            )
            return
        again = self._plan.options.max_restarts
        until = f"for {WINDOW_SECONDS:g} s" if again else "for good; raise --max-restarts"
        logger.error(
            "error: replica %d: %s\nIt has no restart left, and is out %s", self.index, cause, until
        )
        self._owner.on_give_up(self, cause)

    def _replace(self) -> None:
        while True:
            self._current.close()  # first, as the next needs its memory and its GPUs
            if self.state == "given up" and (
                not self._plan.options.max_restarts or self._closed.wait(WINDOW_SECONDS)
            ):
                return
            try:
                self._start_engine()
            except Exception as error:
                with self._owner.lock:
                    if self._closed.is_set():
                        return
                    self._plan_replacement(error, now(), False)
            else:
                self.begin()
                return

    def _start_engine(self) -> None:
        with self._owner.lock:
            if self._closed.is_set():
                raise ClosedError("the replica was shut down")
            self._current = engine = ReplicaEngine(self._plan.options, self.index)
            self.state = "replacing"
            self._earlier_stats.restarts += 1
        with engine.launcher:
            engine.launcher.survey(self._plan)
            engine.load(self._owner.pushes.plan_for_replacement(self._plan))

    def retire(self) -> None:
        """From now on it gets no new engine, and its reports are dropped."""
        with self._owner.lock:
            self._closed.set()

    def close(self) -> None:
        self.retire()
        self._current.close()
        if self._replacement is not None:
            wait_for_futures([self._replacement], _CLOSE_SECONDS)
