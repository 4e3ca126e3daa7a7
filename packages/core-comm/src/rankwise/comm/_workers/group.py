"""A group of worker processes, on this machine or on a Ray cluster."""

import atexit
import itertools
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from rankwise.comm._errors import RankwiseError
from rankwise.comm._workers import ray_runtime, resident
from rankwise.comm._workers.link import STRATEGIES, Launch, Request
from rankwise.comm._workers.local import LocalLaunch
from rankwise.comm._workers.ray_launch import RayLaunch
from rankwise.comm._workers.results import Late, gather
from rankwise.comm._workers.worker import ObjectHandle, Worker
from rankwise.comm.devices._layout import rank_order

T = TypeVar("T")

_START_SECONDS = 180.0


class WorkerGroup:
    """Starts `num_workers` processes, and lists them in `workers` by rank.

    Ranks are contiguous by node, then ordered by device. A worker runs its calls one at a time.
    The workers end on `shutdown`, at the end of a `with` block, or with this process.
    """

    def __init__(
        self,
        num_workers: int,
        *,
        launcher: str = "auto",
        resources_per_worker: Mapping[str, float] | None = None,
        placement_strategy: str = "PACK",
        label_selector: Mapping[str, str] | Sequence[Mapping[str, str]] | None = None,
    ) -> None:
        request = _request(num_workers, resources_per_worker, placement_strategy, label_selector)
        chosen = choose_launcher(launcher, request, ray_runtime.is_in_use())
        self._launch: Launch = RayLaunch(request) if chosen == "ray" else LocalLaunch(num_workers)
        self._keys = itertools.count()
        self._owner = os.getpid()
        self._stopping = threading.Lock()
        self.workers = [Worker(self._launch, index) for index in range(num_workers)]
        atexit.register(self.shutdown)
        try:
            self._assign_ranks()
        except BaseException:
            self.shutdown()
            raise

    def _assign_ranks(self) -> None:
        try:
            introductions = gather(self.execute_async(resident.introduce, sys.path), _START_SECONDS)
        except Late as late:
            raise RankwiseError(
                f"workers {late.indices} did not start within {_START_SECONDS:g} s; "
                "check the load on their machines, and their output"
            ) from None
        for worker, (metadata, place) in zip(self.workers, introductions, strict=True):
            worker.metadata, worker._place = metadata, place
        self.workers = [self.workers[i] for i in rank_order([w.metadata for w in self.workers])]
        gather([worker._take_rank(rank) for rank, worker in enumerate(self.workers)])

    def __len__(self) -> int:
        return len(self.workers)

    def execute(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> list[T]:
        """Runs the call on every worker. Returns results by rank, or raises the first error."""
        return gather(self.execute_async(function, *args, **kwargs))

    def execute_async(
        self, function: Callable[..., T], /, *args: Any, **kwargs: Any
    ) -> list[Future[T]]:
        return [worker.execute_async(function, *args, **kwargs) for worker in self.workers]

    def create(
        self, cls: Callable[..., object], /, *args: Any, **kwargs: Any
    ) -> list[ObjectHandle]:
        """Makes `cls(*args, **kwargs)` on every worker, where it stays until shutdown."""
        key = next(self._keys)
        self.execute(resident.create, key, cls, *args, **kwargs)
        return [ObjectHandle(worker, key) for worker in self.workers]

    def shutdown(self) -> None:
        """Ends the workers, in mid-call if need be. Can be repeated."""
        if os.getpid() != self._owner or not self._stopping.acquire(blocking=False):
            return
        atexit.unregister(self.shutdown)
        busy = [worker._index for worker in self.workers if worker._refuse_calls()]
        self._launch.stop(busy)
        for worker in self.workers:
            worker._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


def choose_launcher(asked: str, request: Request, ray_in_use: bool) -> str:
    if asked not in ("auto", "mp", "ray"):
        raise ValueError(f"launcher must be auto, mp or ray, not {asked!r}")
    needs = request.cluster_needs()
    if asked == "mp" and needs:
        raise ValueError(f"the mp launcher can't provide {needs[0]}; use launcher='ray'")
    if asked == "auto":
        return "ray" if ray_in_use or needs else "mp"
    return asked


def _request(
    count: int,
    resources: Mapping[str, float] | None,
    strategy: str,
    labels: Mapping[str, str] | Sequence[Mapping[str, str]] | None,
) -> Request:
    if count < 1:
        raise ValueError(f"num_workers must be at least 1, not {count}")
    if strategy not in STRATEGIES:
        raise ValueError(f"placement_strategy must be one of {STRATEGIES}, not {strategy!r}")
    if any(not amount >= 0 for amount in (resources or {}).values()):
        raise ValueError(f"resources_per_worker can't be negative: {resources}")
    selectors = [labels] * count if isinstance(labels, Mapping) else labels
    if selectors is not None and len(selectors) != count:
        raise ValueError(f"label_selector lists {len(selectors)} selectors for {count} workers")
    return Request(count, resources or {}, strategy, selectors)
