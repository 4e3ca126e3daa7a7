"""What a backend is, and what the built-in ones share."""

import contextlib
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from rankwise.comm import WorkerGroup
from rankwise.comm.runtime.failures import name_ranks
from rankwise.comm.runtime.threads import GatherTimeout, gather
from rankwise.train._errors import logger


class Backend:
    """Made in the driver. It is started again after each recovery."""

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
        """Runs in a worker that stands by, so that it has less to do when it is needed."""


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
    """For a framework that must be told its port. Call it in the worker that will listen.

    A bound socket that never listens keeps the port from everyone but a server that asks for it
    by number, so there is no moment at which another program can be given it.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((ip, 0))
    _reserved_ports[:] = [holder]
    return int(holder.getsockname()[1])


def reserve_addresses(worker_group: WorkerGroup, count: int) -> list[str]:
    """An address, as ip:port, on each of the first `count` workers."""
    places = [worker.place for worker in worker_group.workers]
    ips = [place.listen_address(places) for place in places[:count]]
    ports = gather(
        [
            w.execute_async(reserve_port, ip)
            for w, ip in zip(worker_group.workers, ips, strict=False)
        ]
    )
    return [f"{ip}:{port}" for ip, port in zip(ips, ports, strict=True)]
