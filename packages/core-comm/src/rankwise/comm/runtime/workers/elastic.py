"""The one place that starts, ranks, replaces and stops workers."""

import atexit
import itertools
import os
import queue
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any

from rankwise.comm._errors import RankwiseError
from rankwise.comm.devices._layout import keep_ranks, rank_order
from rankwise.comm.runtime import platform
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Deadline
from rankwise.comm.runtime.threads import gather, start_call, wait_for_any, wait_for_futures
from rankwise.comm.runtime.workers.handles import WorkerHandle
from rankwise.comm.runtime.workers.launcher import Launcher
from rankwise.comm.runtime.workers.local.launcher import LocalLauncher
from rankwise.comm.runtime.workers.ray.launcher import RayLauncher
from rankwise.comm.runtime.workers.request import WorkerRequest, choose_launcher

_PLACEMENT_SECONDS = 60.0
_START_SECONDS = 180.0
# Once there are enough workers, how long the rest get before the group forms without them.
_STRAGGLER_SECONDS = 5.0
_PING_SECONDS = 5.0


class ElasticWorkerGroup:
    """Keeps a worker process in each slot of a request.

    Workers with a rank are members; the rest are spares, or are still starting. To form the group,
    or to re-form it after `replace_ranks`, call `assign_ranks(await_workers())`. A subclass sets
    its own start-up policy through `on_failed_start` and `on_waiting`.
    """

    @platform.explaining_shortages()
    def __init__(self, request: WorkerRequest, launcher: str) -> None:
        platform.prepare_process()
        local_gpus = platform.local_gpu_ids() if request.gpus else []
        kind = choose_launcher(launcher, request, platform.ray_is_in_use(), local_gpus)
        self.launcher: Launcher = (RayLauncher if kind == "ray" else LocalLauncher)(request)
        self.slots: list[WorkerHandle] = []
        self.members: dict[int, WorkerHandle] = {}  # by rank
        self.object_keys = itertools.count()
        self.after_shutdown: list[Callable[[], object]] = []  # called once the workers have ended
        self._request, self._owner = request, os.getpid()
        self._is_placed = self._has_formed = False
        self._warm_ups: dict[WorkerHandle, Future[Any]] = {}
        # Shutdown runs on a thread, so that Ctrl-C can't leave it half done. The thread starts
        # now, because none can be started at exit.
        self._stop: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stopper: int | None = None
        self._stopped = start_call("rankwise-group", self._stop_when_told)
        try:
            atexit.register(self.shutdown)
            for slot in range(request.count):
                self.slots.append(self._start(slot))
        except BaseException:
            self.shutdown()
            raise

    def on_failed_start(self, error: BaseException, earlier_failures: int) -> None:
        """Called when a worker fails to start. Raise to give up, or return to replace it."""
        raise error

    def on_waiting(self, running: int, seconds: float) -> None:
        """Called repeatedly while too few workers run. Raises to give up."""
        if seconds >= _PLACEMENT_SECONDS and not self._is_placed:
            if shortage := self.launcher.shortage():
                raise RankwiseError(
                    f"there was no room for the workers within {_PLACEMENT_SECONDS:g} s: "
                    f"{shortage}; add nodes or ask for less"
                )
            self._is_placed = True
        if seconds >= _START_SECONDS:
            late = [slot for slot, worker in enumerate(self.slots) if not worker.started.done()]
            raise RankwiseError(
                f"workers {late} did not start within {_START_SECONDS:g} s; "
                "check the load on their machines, and their output"
            )

    def await_workers(self) -> list[WorkerHandle]:
        """Waits until enough workers run, and lists them by the rank that each should have."""
        request, start, failed_starts = self._request, platform.now(), 0
        stragglers: Deadline | None = None
        # A spare may have died unnoticed, for example with the node of a member.
        warm = [w for w in self.spares() if w in self._warm_ups and self._warm_ups[w].done()]
        for worker in unresponsive(warm):
            self._replace(worker)
        while True:
            failed_starts += self._replace_failed_starts(failed_starts)
            starting = [w.started for w in self._non_members() if not w.started.done()]
            ready = self.spares()
            # Ray's PACK strategy co-locates the first slots, so leave the last ones as spares.
            if request.gang and not self._has_formed:
                first = set(self.slots[: request.max_size])
                ready = [w for w in ready if w in first]
            if (running := len(self.members) + len(ready)) < request.min_size:
                self.on_waiting(running, platform.now() - start)
            else:
                stragglers = stragglers or Deadline(_STRAGGLER_SECONDS)
                if running >= request.max_size or stragglers.passed():
                    ready = ready[: request.max_size - len(self.members)]
                    newcomers = [ready[i] for i in rank_order([w.metadata for w in ready])]
                    return keep_ranks(self.members, newcomers, request.max_size)
            # Each turn looks at every slot, so don't wake for a start that can't fill the group.
            lacking = min(request.max_size - running, len(starting))
            wait_for_any(starting[max(lacking - 1, 0) :], PAUSE_SECONDS)

    def assign_ranks(self, workers: list[WorkerHandle]) -> None:
        self.members, self._has_formed = dict(enumerate(workers)), True
        gather([worker._set_rank(rank) for rank, worker in self.members.items()])

    def spares(self) -> list[WorkerHandle]:
        """The running workers that have no rank: warmed-up ones first, then by slot."""
        ready = [w for w in self._non_members() if w.started.done() and not w.started.exception()]
        return sorted(ready, key=lambda worker: worker not in self._warm_ups)

    def warm_up_spares(self, function: Callable[..., object], *args: Any) -> None:
        """Starts the call on each spare that is not yet warmed up, without waiting for it."""
        self._replace_failed_starts(0)  # as when Ray sent one to a node that had just died
        self._warm_ups = {
            worker: self._warm_ups.get(worker) or worker.execute_async(function, *args)
            for worker in self.spares()
        }

    def replace_ranks(self, ranks: Collection[int]) -> None:
        """Kills these ranks' processes, and starts new ones in their slots."""
        for rank in ranks:
            self._replace(self.members.pop(rank))

    def kill(self, ranks: Collection[int]) -> None:
        """As `replace_ranks`, without replacements. Ranks that have already gone are skipped."""
        for rank in ranks:
            if worker := self.members.pop(rank, None):
                worker._end(at_once=True)

    def shutdown(self) -> None:
        # The garbage collector may run a finaliser that calls this on any thread.
        if os.getpid() != self._owner or threading.get_ident() == self._stopper:
            return
        self._stop.put(None)
        self._stopped.result()
        for worker in self.slots:
            worker._join()

    def _non_members(self) -> list[WorkerHandle]:
        members = set(self.members.values())
        return [worker for worker in self.slots if worker not in members]

    def _replace_failed_starts(self, earlier: int) -> int:
        errors = {w: w.started.exception() for w in self._non_members() if w.started.done()}
        failed = {worker: error for worker, error in errors.items() if error is not None}
        for worker, error in failed.items():
            self.on_failed_start(error, earlier)
            self._replace(worker)
        return len(failed)

    @platform.explaining_shortages()
    def _replace(self, worker: WorkerHandle) -> None:
        slot = self.slots.index(worker)
        worker._end(at_once=True)
        self.slots[slot] = self._start(slot)

    def _start(self, slot: int) -> WorkerHandle:
        return WorkerHandle(self.launcher.start(slot), slot, self._request.interrupt_kills)

    def _stop_when_told(self) -> None:
        self._stop.get()
        self._stopper = threading.get_ident()
        try:
            for worker in self.slots:
                worker._end(at_once=False)
            self.launcher.close()
            for callback in self.after_shutdown:
                callback()
        finally:
            self._stopper = None  # a later thread may get this id
        atexit.unregister(self.shutdown)


def unresponsive(workers: Collection[WorkerHandle]) -> list[WorkerHandle]:
    """The workers that are dead, or don't answer a call within a few seconds."""
    answers = {worker: worker.execute_async(int) for worker in workers}
    wait_for_futures(answers.values(), _PING_SECONDS)
    return [worker for worker, a in answers.items() if not a.done() or a.exception()]
