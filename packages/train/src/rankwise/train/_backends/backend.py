"""The base classes of a backend, and helpers for the built-in backends."""

import contextlib
import socket
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from rankwise.comm import WorkerGroup
from rankwise.comm.runtime.failures import name_ranks
from rankwise.comm.runtime.platform import address_family, join_host_port
from rankwise.comm.runtime.threads import GatherTimeout, gather
from rankwise.train._errors import logger


class Backend:
    """Sets a framework up. Its methods run in the driver, and again after each recovery."""

    share_cuda_visible_devices: bool = False
    # False if the framework can't be set up twice in one process: recovery then replaces all.
    supports_warm_restart: bool = True

    def on_start(self, worker_group: WorkerGroup, backend_config: Any) -> None:
        pass

    def on_training_start(self, worker_group: WorkerGroup, backend_config: Any) -> None:
        pass

    def on_shutdown(self, worker_group: WorkerGroup, backend_config: Any) -> None:
        """After a failure the group holds only the workers that are kept. May be repeated."""


@dataclass
class BackendConfig:
    @property
    def backend_cls(self) -> type[Backend]:
        return Backend

    @property
    def train_func_context(self) -> Callable[[], AbstractContextManager[Any]]:
        """Entered around the training function, on its thread."""
        return contextlib.nullcontext

    def _warm_up(self) -> None:
        """Runs in a spare worker, so that it starts faster when it gets a rank."""


def call_ranks(
    worker_group: WorkerGroup, function: Callable[..., Any], arguments: Iterable[tuple[Any, ...]]
) -> list[Any]:
    """Calls the function on rank 0 with the first tuple, on rank 1 with the second, and so on."""
    calls = zip(worker_group.workers, arguments, strict=False)
    return gather([worker.execute_async(function, *args) for worker, args in calls])


def shut_down(
    worker_group: WorkerGroup, function: Callable[[], None], what: str, timeout: float
) -> None:
    try:
        gather(worker_group.execute_async(function), timeout)
    except GatherTimeout as late:
        ranks = name_ranks(worker_group.workers[index].rank for index in late.indices)
        logger.warning("%s did not shut down within %g s on %s; going on", what, timeout, ranks)


_reserved_ports: list[socket.socket] = []


def reserve_port(ip: str) -> int:
    """Picks a port for a framework that must be told one. Call it in the worker that will listen.

    The socket stays bound but never listens. The kernel then gives the port to no other program,
    and a server that asks for it by number can still bind it.
    """
    holder = socket.socket(address_family(ip))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((ip, 0))
    _reserved_ports[:] = [holder]
    return int(holder.getsockname()[1])


def reserve_addresses(worker_group: WorkerGroup, count: int) -> list[str]:
    """An address, as ip:port, on each of the first `count` workers."""
    places = [worker.place for worker in worker_group.workers]
    ips = [place.listen_address(places) for place in places[:count]]
    ports = call_ranks(worker_group, reserve_port, [(ip,) for ip in ips])
    return [join_host_port(ip, port) for ip, port in zip(ips, ports, strict=True)]
