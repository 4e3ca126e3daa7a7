"""Assigns each collective and tensor edge to a communicator group, using few groups."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from rankwise.comm.runtime.collectives import BackendSpec, sharing, suits_nccl
from rankwise.dag._graph.actors import Actor
from rankwise.dag._graph.collectives import CollectiveCall, check_same_actors
from rankwise.dag._graph.nodes import GraphOp, Node
from rankwise.dag._graph.transports import BaseGroup, TransportSpec
from rankwise.dag._graph.traversal import remote_consumers
from rankwise.dag._planning.plan import PlannedGroup, ProcessInfo


def assign_groups(
    operations: list[GraphOp],
    processes: Mapping[Actor | None, ProcessInfo],
    default: BaseGroup | None,
) -> tuple[list[PlannedGroup], dict[Any, int]]:
    """The groups, and the group index for each collective and each (node, receiving actor)."""
    groups: dict[Hashable, PlannedGroup] = {}
    keys: dict[Any, Hashable] = {}

    def gpus(actors: Iterable[Actor]) -> list[str | None]:
        return [processes[actor].gpu_in_use if actor in processes else None for actor in actors]

    def planned(actors: tuple[Actor, ...], requested: BackendSpec) -> PlannedGroup:
        is_nccl = requested == "auto" and suits_nccl(gpus(actors))
        return PlannedGroup(actors, "nccl" if is_nccl else requested, requested)

    def users_group(transport: TransportSpec) -> BaseGroup | None:
        group = transport if isinstance(transport, BaseGroup) else default
        if group is not None:
            groups.setdefault(group, planned(group.actors, group.backend))
        return group

    for call in operations:
        if isinstance(call, CollectiveCall):
            actors = tuple(call.inputs_by_actor)
            if group := users_group(call.transport):
                check_same_actors(call.kind, list(actors), group)
                keys[call] = group
            else:
                keys[call] = (call.transport, frozenset(actors))
                groups.setdefault(keys[call], planned(actors, str(call.transport)))

    shared = [key for key in groups if isinstance(key, tuple)]
    uncovered: dict[Hashable, PlannedGroup] = {}
    for node, source, target in _tensor_edges(operations):
        assert node._transport is not None
        if group := users_group(node._transport):
            if not {source, target} <= set(group.actors):
                raise ValueError(
                    f"{node._producer.label} sends tensors from {source} to {target}, but its "
                    f"group has only {list(group.actors)}"
                )
            keys[node, target] = group
            continue
        pair = planned((source, target), str(node._transport))
        covering = (key for key in shared if {source, target} <= set(groups[key].actors))
        keys[node, target] = next((key for key in covering if _is_alike(groups[key], pair)), None)
        if keys[node, target] is None:
            # The remaining edges share a group, unless two of its NCCL ranks would share a GPU.
            for key, other in [*uncovered.items(), (len(uncovered), pair)]:
                actors = tuple(dict.fromkeys((*other.actors, source, target)))
                may_join = pair.backend != "nccl" or not sharing(gpus(actors))
                if other is pair or (_is_alike(other, pair) and may_join):
                    keys[node, target], uncovered[key] = key, planned(actors, pair._requested)
                    break
    groups |= uncovered

    for each in groups.values():
        _check_placement(each, processes)
    index = {key: position for position, key in enumerate(groups)}
    return list(groups.values()), {user: index[key] for user, key in keys.items()}


def _is_alike(first: PlannedGroup, second: PlannedGroup) -> bool:
    return (first._requested, first.backend) == (second._requested, second.backend)


def _tensor_edges(operations: list[GraphOp]) -> Iterable[tuple[Node, Actor, Actor]]:
    """The edges that use a communicator. On an edge, "shm" means the ordinary channel."""
    for operation in operations:
        for node in operation.outputs:
            if node._actor is not None and node._transport not in (None, "shm"):
                yield from ((node, node._actor, target) for target in remote_consumers(node))


def _check_placement(group: PlannedGroup, processes: Mapping[Actor | None, ProcessInfo]) -> None:
    if unused := [actor for actor in group.actors if actor not in processes]:
        raise ValueError(f"{unused} are in one of the graph's groups, but have no node in it")
    first = processes[group.actors[0]]
    for actor in group.actors:
        process = processes[actor]
        if group.backend == "nccl" and not (process.assigned_gpus or process.gpu_in_use):
            raise ValueError(
                f"the nccl transport needs a GPU on every actor, and {process.name} has none; "
                "give it one, or use transport='auto'"
            )
        if group.backend == "shm" and not process.place.shares_memory_with(first.place):
            raise ValueError(
                f"the shm transport needs all actors on one node, but {first.name} and "
                f"{process.name} are on two; use transport='auto'"
            )
