"""How a driver forms communicators among processes that it controls."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch.distributed as dist

from rankwise.comm._collectives.communicator import Communicator
from rankwise.comm._collectives.connect import Backend, init
from rankwise.comm._collectives.stores import host_store, join_store
from rankwise.comm._place import Place
from rankwise.comm._waiting import DEFAULT_TIMEOUT_SECONDS

# The store is up before anyone is invited, so this only has to cover the network.
_JOIN_SECONDS = 30.0


@dataclass(frozen=True)
class Invitation:
    """What one rank needs to join."""

    host: str
    port: int
    prefix: str
    rank: int
    world_size: int
    backend: Backend
    timeout: float

    def accept(self) -> Communicator:
        store = dist.PrefixStore(self.prefix, join_store(self.host, self.port, _JOIN_SECONDS))
        return init(
            self.backend,
            rank=self.rank,
            world_size=self.world_size,
            store=store,
            timeout=self.timeout,
        )


class Meeting:
    """Hosts the store for `guests`. Keep it for as long as their communicators may split."""

    def __init__(self, guests: Sequence[Place]) -> None:
        self._store = host_store(Place.here().listen_address(guests), DEFAULT_TIMEOUT_SECONDS)
        self._groups = itertools.count()

    def invite(
        self, world_size: int, backend: Backend = "auto", timeout: float = DEFAULT_TIMEOUT_SECONDS
    ) -> list[Invitation]:
        """The invitations to one new communicator, by rank."""
        host, port, prefix = self._store.host, self._store.port, f"group-{next(self._groups)}"
        return [
            Invitation(host, port, prefix, rank, world_size, backend, timeout)
            for rank in range(world_size)
        ]
