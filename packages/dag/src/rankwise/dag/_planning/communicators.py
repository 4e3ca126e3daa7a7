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
    assigner = _GroupAssigner(processes, default)
    calls = [each for each in operations if isinstance(each, CollectiveCall)]
    keys: dict[Any, Hashable] = {call: assigner.for_collective(call) for call in calls}
    for node, source, target in _tensor_edges(operations):
        keys[node, target] = assigner.for_edge(node, source, target)

    groups = assigner.groups | assigner.edge_groups
    for each in groups.values():
        _check_placement(each, processes)
    index = {key: position for position, key in enumerate(groups)}
    return list(groups.values()), {user: index[key] for user, key in keys.items()}


class _GroupAssigner:
    """Its methods give a group's key. Collectives come first, as edges may use their groups."""

    def __init__(
        self, processes: Mapping[Actor | None, ProcessInfo], default: BaseGroup | None
    ) -> None:
        self._processes, self._default = processes, default
        self.groups: dict[Hashable, PlannedGroup] = {}  # the user's own, and the collectives'
        self.edge_groups: dict[Hashable, PlannedGroup] = {}  # for the edges that none of those has

    def for_collective(self, call: CollectiveCall) -> Hashable:
        actors = tuple(call.inputs_by_actor)
        if group := self._users_group(call.transport):
            check_same_actors(call.kind, list(actors), group)
            return group
        key = (call.transport, frozenset(actors))
        self.groups.setdefault(key, self._planned(actors, str(call.transport)))
        return key

    def for_edge(self, node: Node, source: Actor, target: Actor) -> Hashable:
        assert node._transport is not None
        if group := self._users_group(node._transport):
            if not {source, target} <= set(group.actors):
                raise ValueError(
                    f"{node._producer.label} sends tensors from {source} to {target}, but its "
                    f"group has only {list(group.actors)}"
                )
            return group
        pair = self._planned((source, target), str(node._transport))
        for key, other in self.groups.items():
            has_both = {source, target} <= set(other.actors)
            if has_both and _is_alike(other, pair) and not isinstance(key, BaseGroup):
                return key
        return self._edge_group(pair)

    def _edge_group(self, pair: PlannedGroup) -> Hashable:
        """The remaining edges share a group, unless two of its NCCL ranks would share a GPU."""
        for key, other in self.edge_groups.items():
            actors = tuple(dict.fromkeys((*other.actors, *pair.actors)))
            may_join = pair.backend != "nccl" or not sharing(self._gpus(actors))
            if _is_alike(other, pair) and may_join:
                self.edge_groups[key] = self._planned(actors, pair._requested)
                return key
        self.edge_groups[key := len(self.edge_groups)] = pair
        return key

    def _users_group(self, transport: TransportSpec) -> BaseGroup | None:
        group = transport if isinstance(transport, BaseGroup) else self._default
        if group is not None:
            self.groups.setdefault(group, self._planned(group.actors, group.backend))
        return group

    def _planned(self, actors: tuple[Actor, ...], requested: BackendSpec) -> PlannedGroup:
        is_nccl = requested == "auto" and suits_nccl(self._gpus(actors))
        return PlannedGroup(actors, "nccl" if is_nccl else requested, requested)

    def _gpus(self, actors: Iterable[Actor]) -> list[str | None]:
        known = self._processes
        return [known[actor].gpu_in_use if actor in known else None for actor in actors]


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
