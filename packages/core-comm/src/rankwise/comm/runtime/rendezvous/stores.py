"""TCP stores that listen on one address only, and store calls with a deadline."""

import datetime
import errno
import os
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch.distributed as dist

from rankwise.comm._errors import CollectiveTimeoutError, RankwiseError
from rankwise.comm.runtime.failures import Deadline
from rankwise.comm.runtime.platform import (
    address_family,
    join_host_port,
    raise_if_shortage,
    resolve,
)
from rankwise.comm.runtime.threads import start_call, wait_for_futures

T = TypeVar("T")

_LONGEST_TIMEOUT_SECONDS = 10**6  # torch keeps milliseconds in 32 bits in places
_SHORTEST_ANSWER_SECONDS = 5.0  # a short timeout is meant for late ranks


def as_timedelta(seconds: float) -> datetime.timedelta:
    return datetime.timedelta(seconds=min(seconds, _LONGEST_TIMEOUT_SECONDS))


def call_store(timeout: float, call: Callable[..., T], *args: Any) -> T:
    """Runs a store call with a deadline. A store's own timeout misses a frozen or cut-off host."""
    return await_store(timeout, start_call("rankwise-store", call, *args))


def await_store(timeout: float, answer: Future[T]) -> T:
    seconds = min(max(timeout, _SHORTEST_ANSWER_SECONDS), _LONGEST_TIMEOUT_SECONDS)
    if not wait_for_futures([answer], seconds):
        raise CollectiveTimeoutError(
            f"the store did not answer for {seconds:g} s; its host, which is the driver, torchrun "
            "or rank 0, is frozen or can't be reached"
        )
    return answer.result()


def host_store(ip: str, timeout: float, port: int = 0) -> dist.TCPStore:
    # By default a TCPStore listens on every interface, so we give it a socket that is already
    # bound.
    try:
        listener = _listen(ip, port)
    except OSError as error:
        raise_if_shortage(error)
        raise RankwiseError(
            f"cannot listen on {join_host_port(ip, port)} ({error}); "
            "choose another MASTER_ADDR or MASTER_PORT"
        ) from error
    return dist.TCPStore(
        ip,
        listener.getsockname()[1],
        is_master=True,
        timeout=as_timedelta(timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def _listen(host: str, port: int) -> socket.socket:
    """On the first of the host's addresses that this machine has."""
    *others, last = resolve(host)
    for ip in others:
        try:
            return _listen_at(ip, port)
        except OSError as error:
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                raise
    return _listen_at(last, port)


def _listen_at(ip: str, port: int) -> socket.socket:
    return socket.create_server((ip, port), family=address_family(ip), backlog=socket.SOMAXCONN)


def join_store(host: str, port: int, timeout: float) -> dist.TCPStore:
    # torch's own retries print stack traces, and don't stop for Ctrl-C.
    deadline = Deadline(timeout)
    while True:
        try:
            socket.create_connection((host, port), timeout=min(timeout, 5)).close()
            break
        except OSError as error:
            raise_if_shortage(error)
            if deadline.passed():
                raise CollectiveTimeoutError(
                    f"no store answered at {join_host_port(host, port)} for {timeout:g} s "
                    f"({error}); check that rank 0 started, and that this is its address",
                    [0],
                ) from None
            time.sleep(deadline.pause())
    try:
        return call_store(timeout, lambda: dist.TCPStore(host, port, timeout=as_timedelta(timeout)))
    except CollectiveTimeoutError as error:
        raise CollectiveTimeoutError(
            f"{error}. Or no name server answers, since torch looks up the name of {host} to "
            "connect; then fix /etc/resolv.conf, or raise `timeout`"
        ) from None


def store_from_environment(rank: int, timeout: float) -> dist.Store:
    """The store that MASTER_ADDR and MASTER_PORT name, as torchrun sets them."""
    host, port = os.environ.get("MASTER_ADDR", "").strip("[]"), os.environ.get("MASTER_PORT", "")
    if not host or not port.isdecimal():
        raise ValueError(
            "init() needs a store: use torchrun, set MASTER_ADDR and MASTER_PORT, or pass store="
        )
    key = (host, int(port))
    if key not in _stores:
        hosted_by_torchrun = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if dist.is_initialized():
            _stores[key] = dist.distributed_c10d._get_default_store()
        elif rank == 0 and not hosted_by_torchrun:
            _stores[key] = host_store(host, timeout, int(port))
        else:
            _stores[key] = join_store(host, int(port), timeout)
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"attempt-{restarts}", _stores[key])


def forget_stores() -> None:
    """Drops the cached stores. Call it before MASTER_PORT is reused for a new store."""
    _stores.clear()


def store_host(store: dist.Store) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


# Kept for the life of the process: a peer may start its next group before this rank does.
_stores: dict[tuple[str, int], dist.Store] = {}
