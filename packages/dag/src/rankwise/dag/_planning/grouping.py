"""Which communicator serves each collective and each tensor edge: as few as will do."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from rankwise.comm.runtime.collectives import BackendSpec, sharing, suits_nccl
from rankwise.dag._graph.actors import Actor
from rankwise.dag._graph.collectives import CollectiveCall, check_same_actors
from rankwise.dag._graph.groups import Group
from rankwise.dag._graph.nodes import Node, Operation
from rankwise.dag._planning.model import PlannedGroup, Site
from rankwise.dag._planning.survey import other_readers


def assign_groups(
    operations: list[Operation], sites: Mapping[Actor | None, Site], default: Group | None
) -> tuple[list[PlannedGroup], dict[Any, int]]:
    """The groups, and the index of the one for each collective and (node, receiving actor)."""
    groups: dict[Hashable, PlannedGroup] = {}
    keys: dict[Any, Hashable] = {}

    def cards(actors: Iterable[Actor]) -> list[str | None]:
        return [sites[actor].card if actor in sites else None for actor in actors]

    def planned(actors: tuple[Actor, ...], asked: BackendSpec) -> PlannedGroup:
        is_nccl = asked == "auto" and suits_nccl(cards(actors))
        return PlannedGroup(actors, "nccl" if is_nccl else asked, asked)

    def own_group(transport: str | Group) -> Group | None:
        group = transport if isinstance(transport, Group) else default
        if group is not None:
            groups.setdefault(group, planned(group.actors, group.backend))
        return group

    for call in operations:
        if isinstance(call, CollectiveCall):
            actors = tuple(call.inputs_by_actor)
            if group := own_group(call.transport):
                check_same_actors(call.kind, list(actors), group)
                keys[call] = group
            else:
                keys[call] = (call.transport, frozenset(actors))
                groups.setdefault(keys[call], planned(actors, str(call.transport)))

    shared = [key for key in groups if isinstance(key, tuple)]
    uncovered: dict[Hashable, PlannedGroup] = {}
    for node, source, target in _tensor_edges(operations):
        assert node._transport is not None
        if group := own_group(node._transport):
            if not {source, target} <= set(group.actors):
                raise ValueError(
                    f"{node._producer.label} sends tensors from {source} to {target}, but its "
                    f"group has only {list(group.actors)}"
                )
            keys[node, target] = group
            continue
        pair = planned((source, target), str(node._transport))
        keys[node, target] = next((key for key in shared if _covers(groups[key], pair)), None)
        if keys[node, target] is None:
            # The other edges share a group, unless NCCL would then find a GPU in it twice.
            for key, other in [*uncovered.items(), (len(uncovered), pair)]:
                joined = planned(tuple(dict.fromkeys((*other.actors, source, target))), pair._asked)
                may_join = pair.backend != "nccl" or not sharing(cards(joined.actors))
                if other is pair or (_is_alike(other, pair) and may_join):
                    keys[node, target], uncovered[key] = key, joined
                    break
    groups |= uncovered

    for each in groups.values():
        _check_placement(each, sites)
    index = {key: position for position, key in enumerate(groups)}
    return list(groups.values()), {user: index[key] for user, key in keys.items()}


def _is_alike(first: PlannedGroup, second: PlannedGroup) -> bool:
    return (first._asked, first.backend) == (second._asked, second.backend)


def _covers(group: PlannedGroup, pair: PlannedGroup) -> bool:
    return _is_alike(group, pair) and set(pair.actors) <= set(group.actors)


def _tensor_edges(operations: list[Operation]) -> Iterable[tuple[Node, Actor, Actor]]:
    """On an edge, "shm" asks for the ordinary channel."""
    for operation in operations:
        for node in operation.outputs:
            if node._actor is not None and node._transport not in (None, "shm"):
                yield from ((node, node._actor, target) for target in other_readers(node))


def _check_placement(group: PlannedGroup, sites: Mapping[Actor | None, Site]) -> None:
    if strangers := [actor for actor in group.actors if actor not in sites]:
        raise ValueError(f"{strangers} are in one of the graph's groups, but have no node in it")
    first = sites[group.actors[0]]
    for actor in group.actors:
        site = sites[actor]
        if group.backend == "nccl" and not (site.gpus or site.card):
            raise ValueError(
                f"the nccl transport needs a GPU on every actor, and {site.name} has none; "
                "give it one, or use transport='auto'"
            )
        if group.backend == "shm" and not site.place.shares_memory_with(first.place):
            raise ValueError(
                f"the shm transport needs all actors on one node, but {first.name} and "
                f"{site.name} are on two; use transport='auto'"
            )
