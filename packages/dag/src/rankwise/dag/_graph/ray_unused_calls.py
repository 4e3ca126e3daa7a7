"""Finds the calls that were bound with `ray.dag` but are not connected to the graph.

Ray keeps no list of bound calls. It does number each handle's calls, so a missing one leaves a gap.
"""

import gc
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from rankwise.dag._graph.traversal import reachable

# An attribute that we set on a handle: its count of bound calls when it was last planned.
_SEEN = "_rankwise_binds_seen"


def find(ray_dag: Any, nodes: list[Any], neighbours: Callable[[Any], list[Any]]) -> list[str]:
    """Describes the calls missing from `nodes`: by name if the user still holds the call's node."""
    handles, bound = {}, defaultdict[int, dict[int, str]](dict)
    for node in nodes:
        if (position := _bind_position(ray_dag, node)) is not None:
            handles[id(position[0])] = position[0]
            bound[id(position[0])][position[1]] = node.get_method_name()
    gaps = {}
    for key, handle in handles.items():
        count = vars(handle).get("_ray_dag_bind_index", 0)
        start = min(vars(handle).get(_SEEN, 0), *bound[key])
        gaps[key] = set(range(start, count)) - bound[key].keys()
        vars(handle)[_SEEN] = count
    if not any(gaps.values()):
        return []

    names, shared = [], set()
    graph_ends = ray_dag.InputNode, ray_dag.MultiOutputNode
    for node in gc.get_referrers(ray_dag.ClassMethodNode, ray_dag.CollectiveOutputNode):
        position = _bind_position(ray_dag, node)
        if position is not None and position[1] in gaps.get(key := id(position[0]), ()):
            gaps[key].discard(position[1])
            if any(isinstance(each, graph_ends) for each in reachable([node], neighbours)):
                shared.add(key)  # the call is part of another graph
            else:
                names.append(f"{node.get_method_name()} on {position[0]!r}")
    for key, handle in handles.items():
        for index in sorted(gaps[key]):
            if earlier := [each for each in bound[key] if each < index]:
                names.append(f"the call bound after {bound[key][max(earlier)]} on {handle!r}")
            elif key not in shared:  # otherwise it probably belongs to an earlier graph
                names.append(f"the call bound before {bound[key][min(bound[key])]} on {handle!r}")
    return names


def _bind_position(ray_dag: Any, node: Any) -> tuple[Any, int] | None:
    """A call's actor handle, and its number among that handle's calls."""
    if not issubclass(type(node), ray_dag.ClassMethodNode):
        return None
    bound_args = vars(node).get("_bound_other_args_to_resolve", {})
    if bound_args.get(ray_dag.BIND_INDEX_KEY) is None or node.is_class_method_output:
        return None
    return bound_args[ray_dag.PARENT_CLASS_NODE_KEY], bound_args[ray_dag.BIND_INDEX_KEY]
