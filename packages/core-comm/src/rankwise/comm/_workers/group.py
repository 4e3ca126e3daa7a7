"""A group of worker processes, on this machine or on a Ray cluster."""

import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from rankwise.comm._errors import RankwiseError, name_ranks
from rankwise.comm._waiting import DEFAULT_TIMEOUT_SECONDS, wait_for_futures
from rankwise.comm._workers import resident
from rankwise.comm._workers.pool import Pool
from rankwise.comm._workers.request import Request
from rankwise.comm._workers.results import Late, gather
from rankwise.comm._workers.worker import ObjectHandle, Worker, call_each
from rankwise.comm.devices._layout import rank_order

T = TypeVar("T")

_PLACEMENT_SECONDS = 60.0
_START_SECONDS = 180.0
_QUIET_SECONDS = 5.0


class WorkerGroup:
    """Starts `num_workers` processes, and lists them in `workers` by rank.

    Ranks are contiguous by node, then ordered by device. A worker runs its calls one at a time.
    The workers end on `shutdown`, at the end of a `with` block, or with this process.
    A call may take any time, but a worker that is frozen for `timeout` seconds is killed.
    """

    _interrupted: Sequence[Future[Any]] = ()  # the last `execute`'s calls, if Ctrl-C ended it

    def __init__(
        self,
        num_workers: int,
        *,
        launcher: str = "auto",
        resources_per_worker: Mapping[str, float] | None = None,
        placement_strategy: str = "PACK",
        label_selector: Mapping[str, str] | Sequence[Mapping[str, str]] | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        request = Request(
            num_workers,
            resources_per_worker or {},
            placement_strategy,
            label_selector,
            timeout=timeout,
        )
        self._pool = Pool(request, launcher)
        try:
            _await_start(self._pool)
            order = rank_order([worker.metadata for worker in self._pool.workers])
            self.workers = [self._pool.workers[slot] for slot in order]
            gather([worker._take_rank(rank) for rank, worker in enumerate(self.workers)])
        except BaseException:
            self.shutdown()
            raise

    @classmethod
    def _of(cls, pool: Pool, workers: list[Worker]) -> Self:
        """Some of a pool's workers, which have started."""
        group = cls.__new__(cls)
        group._pool, group.workers = pool, workers
        return group

    def __len__(self) -> int:
        return len(self.workers)

    def execute(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> list[T]:
        """Runs the call on every worker. Returns results by rank, or raises the first error."""
        futures = self.execute_async(function, *args, **kwargs)
        earlier, self._interrupted = self._interrupted, ()
        try:
            if earlier and not wait_for_futures(earlier, _QUIET_SECONDS):
                logging.getLogger("rankwise.comm").warning(
                    "this call waits for %s to finish the one that Ctrl-C left running; shut the "
                    "group down to end that",
                    name_ranks(rank for rank, future in enumerate(earlier) if not future.done()),
                )
            return gather(futures)
        except KeyboardInterrupt:
            self._interrupted = futures
            raise

    def execute_async(
        self, function: Callable[..., T], /, *args: Any, **kwargs: Any
    ) -> list[Future[T]]:
        return call_each(self.workers, function, args, kwargs)

    def create(
        self, cls: Callable[..., object], /, *args: Any, **kwargs: Any
    ) -> list[ObjectHandle]:
        """Makes `cls(*args, **kwargs)` on every worker, where it stays until shutdown."""
        key = next(self._pool.object_keys)
        self.execute(resident.create, key, cls, *args, **kwargs)
        return [ObjectHandle(worker, key) for worker in self.workers]

    def shutdown(self) -> None:
        """Ends the workers, in mid-call if need be. Can be repeated."""
        self._pool.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


def _await_start(pool: Pool) -> None:
    starts = [worker._started for worker in pool.workers]
    try:
        gather(starts, _PLACEMENT_SECONDS)
    except Late:
        if shortage := pool.launch.shortage():
            raise RankwiseError(
                f"there was no room for {_PLACEMENT_SECONDS:g} s: {shortage}; "
                "add nodes or ask for less"
            ) from None
    try:
        gather(starts, _START_SECONDS - _PLACEMENT_SECONDS)
    except Late as late:
        raise RankwiseError(
            f"workers {late.indices} did not start within {_START_SECONDS:g} s; "
            "check the load on their machines, and their output"
        ) from None
