"""A user's own communicator group."""

from collections.abc import Sequence
from typing import Any

from rankwise.comm.runtime.collectives import BackendSpec, check_backend
from rankwise.dag._graph.binding import BindableActor, actor
from rankwise.dag._graph.transports import BaseGroup


class Group(BaseGroup):
    """`actors`, ranked in this order, on a backend of your choice.

    `backend` is a name, or a factory `(rank, world_size, store) -> Communicator`. A compiled graph
    that uses the group makes its communicators once, and destroys them at teardown.
    """

    def __init__(self, actors: Sequence[Any], backend: BackendSpec = "auto") -> None:
        self.actors: tuple[BindableActor, ...] = tuple(map(actor, actors))
        if not self.actors or len(set(self.actors)) != len(self.actors):
            raise ValueError(f"a group needs one or more actors, each once; got {self.actors}")
        check_backend(backend)
        self.backend = backend

    def __repr__(self) -> str:
        return f"Group({list(self.actors)}, {self.backend!r})"
