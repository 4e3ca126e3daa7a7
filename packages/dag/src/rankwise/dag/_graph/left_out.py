"""Bound work that a graph would not do, and the warnings that name it."""

from collections import defaultdict

from rankwise.dag._graph.actors import Actor
from rankwise.dag._graph.nodes import (
    Input,
    MethodCall,
    MultiOutputNode,
    Node,
    Operation,
    attach,
    unattached,
)

_MOST_NAMED = 10


def unconnected_warnings(operations: list[Operation]) -> list[str]:
    """For the calls in no graph that were bound on this one's actors, or while it was built."""
    first = operations[0]
    for operation in operations:
        attach(operation)
    actors = {hash(node._actor) for operation in operations for node in operation.outputs}
    # Without an input to tell them apart, later calls may be the next graph.
    has_input = any(isinstance(operation, Input) for operation in operations)
    for position, (name, actor) in unattached.copy().items():
        is_near = actor in actors or position > first.position
        if is_near and (has_input or position < operations[-1].position):
            unattached.pop(position, None)
            first.left_out.append(name)  # so that compiling it again warns again
    return not_connected(first.left_out)


def not_connected(names: list[str]) -> list[str]:
    if not names:
        return []
    distinct = list(dict.fromkeys(names))
    listed = ", ".join(distinct[:_MOST_NAMED]) + (", ..." if len(distinct) > _MOST_NAMED else "")
    return [
        f"{len(names)} bound call(s) will never run in this graph, since nothing connects them to "
        f"it: {listed}. To have one run, pass it a node of the graph, such as the input, or list "
        "it in the MultiOutputNode"
    ]


def unused_calls(
    graph: Node | MultiOutputNode, operations: list[Operation]
) -> dict[Actor, list[str]]:
    """The methods whose values nothing takes, by actor."""
    outputs = set(graph._outputs if isinstance(graph, MultiOutputNode) else [graph])
    unused: defaultdict[Actor, set[str]] = defaultdict(set)
    for call in operations:
        is_used = any(node._consumers or node in outputs for node in call.outputs)
        if isinstance(call, MethodCall) and not is_used:
            unused[call.actor].add(call.method)
    return {actor: sorted(names) for actor, names in unused.items()}


def generator_warning(method: str, actor_name: str) -> str:
    return (
        f"the body of {method} on {actor_name} will never run, since it is a generator that "
        "nothing iterates; have it return, not yield"
    )
