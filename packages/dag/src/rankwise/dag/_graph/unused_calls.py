"""Warnings for bound calls that a graph will never run."""

from collections import defaultdict

from rankwise.dag._graph.actors import Actor
from rankwise.dag._graph.nodes import GraphOp, Input, MethodCall, Node, attach, unattached

_MAX_NAMED = 10


def unconnected_warnings(operations: list[GraphOp]) -> list[str]:
    """Warns of calls in no graph that were bound on this graph's actors, or while it was built."""
    first = operations[0]
    for operation in operations:
        attach(operation)
    actors = {hash(node._actor) for operation in operations for node in operation.outputs}
    # If the graph has no input, calls bound after it may be the start of the next graph.
    has_input = any(isinstance(operation, Input) for operation in operations)
    for position, (name, actor) in unattached.copy().items():
        is_related = actor in actors or position > first.position
        if is_related and (has_input or position < operations[-1].position):
            unattached.pop(position, None)
            first.unconnected_calls.append(name)  # so that compiling the graph again warns again
    return format_warnings(first.unconnected_calls)


def format_warnings(names: list[str]) -> list[str]:
    if not names:
        return []
    distinct = list(dict.fromkeys(names))
    listed = ", ".join(distinct[:_MAX_NAMED]) + (", ..." if len(distinct) > _MAX_NAMED else "")
    return [
        f"{len(names)} bound call(s) will never run in this graph, since nothing connects them to "
        f"it: {listed}. To have one run, pass it a node of the graph, such as the input, or list "
        "it in the MultiOutputNode"
    ]


def unused_methods(outputs: set[Node], operations: list[GraphOp]) -> dict[Actor, list[str]]:
    """The methods whose results nothing uses, by actor."""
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
