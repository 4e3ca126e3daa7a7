"""Finding a graph's operations and actors."""

from collections.abc import Iterable

from rankwise.dag._graph.actors import Actor
from rankwise.dag._graph.nodes import Input, MethodCall, MultiOutputNode, Node, Operation


def outputs_of(graph: Node | MultiOutputNode) -> list[Node]:
    return graph._outputs if isinstance(graph, MultiOutputNode) else [graph]


def operations_of(graph: Node | MultiOutputNode) -> list[Operation]:
    """All that is connected to the outputs, in bind order. Leaves that nothing uses run too."""
    outputs = outputs_of(graph)
    found: set[Operation] = set()
    todo = [node._producer for node in outputs]
    while todo:
        operation = todo.pop()
        if operation not in found:
            found.add(operation)
            todo += [node._producer for node in operation.inputs]
            todo += [consumer for node in operation.outputs for consumer in node._consumers]
    if sum(isinstance(operation, Input) for operation in found) > 1:
        raise ValueError("a graph can have one InputNode, and this one has several")
    if any(node._actor is None for node in outputs):
        raise ValueError("a graph's outputs must be computed by actors; the input is not")
    return sorted(found, key=lambda operation: operation.position)


def actors_of(operations: Iterable[Operation]) -> list[Actor]:
    """In order of first appearance."""
    actors = dict.fromkeys(node._actor for operation in operations for node in operation.outputs)
    return [actor for actor in actors if actor is not None]


def other_readers(node: Node) -> list[Actor]:
    """The actors that need `node` and don't compute it. A collective reads only its own nodes."""
    readers = dict.fromkeys(
        consumer.actor for consumer in node._consumers if isinstance(consumer, MethodCall)
    )
    return [reader for reader in readers if reader != node._actor]
