"""Running one function on every rank of a new group."""

from collections.abc import Callable
from typing import TypeVar

from rankwise.comm._collectives.communicator import Communicator
from rankwise.comm._collectives.connect import BackendSpec, check_backend, check_world_size, join
from rankwise.comm.runtime.failures import DEFAULT_TIMEOUT_SECONDS, check_timeout
from rankwise.comm.runtime.platform import ray_is_in_use
from rankwise.comm.runtime.rendezvous import RendezvousInfo, RendezvousServer
from rankwise.comm.runtime.threads import gather
from rankwise.comm.runtime.workers import WorkerGroup

T = TypeVar("T")


def spawn(
    function: Callable[[Communicator], T],
    world_size: int,
    *,
    backend: BackendSpec = "auto",
    launcher: str = "auto",
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
) -> list[T]:
    """Runs `function(communicator)` in `world_size` new processes, and returns its results by rank.

    If a rank raises or dies, the others are stopped and that first cause is raised here.
    `timeout` bounds each wait on the communicator, not the run. With `backend="nccl"`, each rank
    gets a GPU, and sees no other.
    """
    check_world_size(world_size)
    check_backend(backend)
    check_timeout(timeout)
    if launcher == "auto" and not ray_is_in_use():
        launcher = "mp"  # a new local Ray would find no more GPUs than there are
    resources = {"GPU": 1} if backend == "nccl" else None
    with WorkerGroup(
        world_size, launcher=launcher, resources_per_worker=resources, timeout=timeout
    ) as group:
        server = RendezvousServer([worker.place for worker in group.workers])
        ranks = zip(group.workers, server.new_group(world_size, backend, timeout), strict=True)
        return gather([worker.execute_async(_run, function, info) for worker, info in ranks])


def _run(function: Callable[[Communicator], T], info: RendezvousInfo) -> T:
    with join(info) as communicator:
        return function(communicator)
