"""The store through which a driver forms communicators among processes that it controls."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from rankwise.comm.runtime.failures import DEFAULT_TIMEOUT_SECONDS
from rankwise.comm.runtime.platform import Place
from rankwise.comm.runtime.rendezvous.stores import host_store, join_store

# The store is up before any rank knows its address, so this only has to cover the network.
_JOIN_SECONDS = 30.0


@dataclass(frozen=True)
class RendezvousInfo:
    """What one rank needs to join."""

    host: str
    port: int
    prefix: str
    rank: int
    world_size: int
    backend: Any  # a name or a factory, as `init` takes it
    timeout: float

    def store(self) -> dist.Store:
        return dist.PrefixStore(self.prefix, join_store(self.host, self.port, _JOIN_SECONDS))


class RendezvousServer:
    """Hosts a store that processes at `places` can reach.

    Keep the server alive for as long as their communicators may call `split`.
    """

    def __init__(self, places: Sequence[Place]) -> None:
        self._store = host_store(Place.here().listen_address(places), DEFAULT_TIMEOUT_SECONDS)
        self._groups = itertools.count()

    def new_group(
        self, world_size: int, backend: Any = "auto", timeout: float = DEFAULT_TIMEOUT_SECONDS
    ) -> list[RendezvousInfo]:
        """What each rank of one new communicator needs to join it."""
        host, port, prefix = self._store.host, self._store.port, f"group-{next(self._groups)}"
        return [
            RendezvousInfo(host, port, prefix, rank, world_size, backend, timeout)
            for rank in range(world_size)
        ]
