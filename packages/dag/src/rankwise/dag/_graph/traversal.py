"""Walking a graph to find its operations and actors."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rankwise.dag._graph.actors import Actor
from rankwise.dag._graph.nodes import GraphOp, Input, MethodCall, MultiOutputNode, Node


def reachable(start: Iterable[Any], neighbours: Callable[[Any], list[Any]]) -> Iterator[Any]:
    """Each vertex once. It doesn't recurse, since a graph may be thousands of nodes deep."""
    seen, todo = set(), list(start)
    while todo:
        if id(vertex := todo.pop()) not in seen:
            seen.add(id(vertex))
            yield vertex
            todo += neighbours(vertex)


def outputs_of(graph: Node | MultiOutputNode) -> list[Node]:
    return graph._outputs if isinstance(graph, MultiOutputNode) else [graph]


def operations_of(graph: Node | MultiOutputNode) -> list[GraphOp]:
    """Every operation connected to the outputs, in bind order, even if its value is unused."""
    outputs = outputs_of(graph)
    found = list(reachable([node._producer for node in outputs], GraphOp.neighbours))
    if sum(isinstance(operation, Input) for operation in found) > 1:
        raise ValueError("a graph can have one InputNode, and this one has several")
    if any(node._actor is None for node in outputs):
        raise ValueError("a graph's outputs must be computed by actors; the input is not")
    return sorted(found, key=lambda operation: operation.position)


def actors_of(operations: Iterable[GraphOp]) -> list[Actor]:
    """In order of first appearance."""
    actors = dict.fromkeys(node._actor for operation in operations for node in operation.outputs)
    return [actor for actor in actors if actor is not None]


def remote_consumers(node: Node) -> list[Actor]:
    """The other actors whose methods take `node`. A collective's inputs never leave their actor."""
    readers = dict.fromkeys(
        consumer.actor for consumer in node._consumers if isinstance(consumer, MethodCall)
    )
    return [reader for reader in readers if reader != node._actor]
