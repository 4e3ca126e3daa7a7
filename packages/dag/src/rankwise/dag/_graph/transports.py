"""The `transport` argument of collectives and tensor edges: a name, or a group."""

from rankwise.comm.runtime.collectives import BackendSpec
from rankwise.dag._graph.actors import Actor

_NAMES = ("auto", "shm", "nccl")


class BaseGroup:
    """A `dag.Group` as nodes see it. `Group` is built on nodes, so they can't import it."""

    actors: tuple[Actor, ...]
    backend: BackendSpec


TransportSpec = str | BaseGroup


def check_transport(transport: TransportSpec) -> TransportSpec:
    if not isinstance(transport, BaseGroup) and transport not in _NAMES:
        raise ValueError(f"transport must be one of {_NAMES} or a dag.Group, not {transport!r}")
    return transport
