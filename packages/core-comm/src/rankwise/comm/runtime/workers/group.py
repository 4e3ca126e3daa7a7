"""The public worker group: an elastic group's members, as a fixed list to run calls on."""

import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from rankwise.comm._errors import name_ranks
from rankwise.comm.runtime.failures import DEFAULT_TIMEOUT_SECONDS
from rankwise.comm.runtime.threads import gather, wait_for_futures
from rankwise.comm.runtime.workers import rpc
from rankwise.comm.runtime.workers.elastic import ElasticWorkerGroup
from rankwise.comm.runtime.workers.handles import ObjectHandle, call_each
from rankwise.comm.runtime.workers.request import WorkerRequest

T = TypeVar("T")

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
        request = WorkerRequest(
            num_workers,
            resources_per_worker or {},
            placement_strategy,
            label_selector,
            timeout=timeout,
        )
        self._elastic = ElasticWorkerGroup(request, launcher)
        try:
            self.workers = self._elastic.await_workers()
            self._elastic.assign_ranks(self.workers)
        except BaseException:
            self.shutdown()
            raise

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
        key = next(self._elastic.object_keys)
        self.execute(rpc.create, key, cls, *args, **kwargs)
        return [ObjectHandle(worker, key) for worker in self.workers]

    def shutdown(self) -> None:
        """Ends the workers, in mid-call if need be. Can be repeated."""
        self._elastic.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


def current_members(elastic: ElasticWorkerGroup) -> WorkerGroup:
    """A WorkerGroup of the members as they are now."""
    group = WorkerGroup.__new__(WorkerGroup)
    group._elastic = elastic
    group.workers = [elastic.members[rank] for rank in sorted(elastic.members)]
    return group
