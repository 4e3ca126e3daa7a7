"""Calls that were bound with `ray.dag`, and that its graph doesn't reach.

Ray keeps no list of them. But it numbers the calls bound on each handle, so they leave gaps.
"""

import gc
from collections import defaultdict
from collections.abc import Callable
from typing import Any

# Set on a handle: how many calls had been bound on it when it was last in a plan.
_SEEN = "_rankwise_binds_seen"


def find_left_out(ray_dag: Any, nodes: list[Any], inputs: Callable[[Any], list[Any]]) -> list[str]:
    """`nodes` are the graph's. A call has a name only while the program still holds its node."""
    handles, bound = {}, defaultdict[int, dict[int, str]](dict)
    for node in nodes:
        if (place := _place(ray_dag, node)) is not None:
            handles[id(place[0])] = place[0]
            bound[id(place[0])][place[1]] = node.get_method_name()
    gaps = {}
    for key, handle in handles.items():
        count = vars(handle).get("_ray_dag_bind_index", 0)
        start = min(vars(handle).get(_SEEN, 0), *bound[key])
        gaps[key] = set(range(start, count)) - bound[key].keys()
        vars(handle)[_SEEN] = count
    if not any(gaps.values()):
        return []

    names, shared = [], set()
    for node in gc.get_referrers(ray_dag.ClassMethodNode, ray_dag.CollectiveOutputNode):
        place = _place(ray_dag, node)
        if place is not None and place[1] in gaps.get(key := id(place[0]), ()):
            gaps[key].discard(place[1])
            if _is_in_a_graph(ray_dag, node, inputs):
                shared.add(key)
            else:
                names.append(f"{node.get_method_name()} on {place[0]!r}")
    for key, handle in handles.items():
        for index in sorted(gaps[key]):
            if earlier := [each for each in bound[key] if each < index]:
                names.append(f"the call bound after {bound[key][max(earlier)]} on {handle!r}")
            elif key not in shared:  # or it may well be of an earlier graph
                names.append(f"the call bound before {bound[key][min(bound[key])]} on {handle!r}")
    return names


def _place(ray_dag: Any, node: Any) -> tuple[Any, int] | None:
    """A call's handle, and its number there."""
    if not issubclass(type(node), ray_dag.ClassMethodNode):
        return None
    facts = vars(node).get("_bound_other_args_to_resolve", {})
    if facts.get(ray_dag.BIND_INDEX_KEY) is None or node.is_class_method_output:
        return None
    return facts[ray_dag.PARENT_CLASS_NODE_KEY], facts[ray_dag.BIND_INDEX_KEY]


def _is_in_a_graph(ray_dag: Any, node: Any, inputs: Callable[[Any], list[Any]]) -> bool:
    seen, todo = set(), [node]
    while todo:
        node = todo.pop()
        if isinstance(node, ray_dag.InputNode | ray_dag.MultiOutputNode):
            return True
        if id(node) not in seen:
            seen.add(id(node))
            todo += [*node._downstream_nodes, *inputs(node)]
    return False
