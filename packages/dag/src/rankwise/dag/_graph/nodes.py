"""A `Node` is a value, and a `GraphOp` is an operation that makes nodes from other nodes."""

import itertools
from collections.abc import Sequence
from typing import Any, NoReturn, Self

from rankwise.dag._graph.actors import Actor
from rankwise.dag._graph.containers import find_nested
from rankwise.dag._graph.transports import TransportSpec, check_transport

_bind_order = itertools.count()
# The calls not yet connected to any input or output: bind position -> (name, the actor's hash).
# Holding the calls themselves would keep their actors and constants alive.
unattached: dict[int, tuple[str, int]] = {}


class GraphOp:
    """An operation is made after its inputs, so bind order is a topological order."""

    def __init__(self, label: str, inputs: Sequence["Node"]) -> None:
        self.label = label
        self.position = next(_bind_order)
        self.inputs = list(inputs)
        self.outputs: list[Node] = []
        self.unconnected_calls: list[str] = []  # kept on a graph's first operation, to warn of
        for node in inputs:
            node._consumers.append(self)

    def neighbours(self) -> list["GraphOp"]:
        consumers = [consumer for node in self.outputs for consumer in node._consumers]
        return [node._producer for node in self.inputs] + consumers

    def _track_if_unattached(self, actor: Actor) -> None:
        unattached[self.position] = f"{self.label} on {actor!r}", hash(actor)
        if any(node._producer.position not in unattached for node in self.inputs):
            attach(self)


def attach(operation: GraphOp) -> None:
    """Marks `operation`, and everything connected to it, as part of a graph."""
    todo = [operation]
    while todo:
        operation = todo.pop()
        if unattached.pop(operation.position, None) is not None:
            todo += operation.neighbours()


class Node:
    """A value in each execution. Members are private, so as not to hide `inp.key` keywords."""

    def __init__(self, producer: GraphOp, actor: Actor | None) -> None:
        self._producer = producer
        self._actor = actor  # None: the driver
        self._consumers: list[GraphOp] = []
        self._transport: TransportSpec | None = None
        producer.outputs.append(self)

    def with_tensor_transport(self, transport: TransportSpec = "auto") -> Self:
        """Sends this value's tensors to other actors through a communicator. Returns this node."""
        self._transport = check_transport(transport)
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a node can be an argument, or sit in a list, tuple or dict that is one; "
            "it can't be inside any other object"
        )


class Input(GraphOp):
    """Produces the arguments of `execute`, on the driver."""


class InputPart(Node):
    def __init__(self, producer: GraphOp, key: int | str | None) -> None:
        super().__init__(producer, None)
        self._key = key  # None: the whole input, which is the one positional argument


class InputNode(InputPart):
    """What `execute` is given: `inp` its only argument, `inp[0]` by position, `inp.key` by name."""

    def __init__(self) -> None:
        super().__init__(Input("input", []), None)
        self._parts: dict[int | str, InputPart] = {}

    def __getitem__(self, key: int | str) -> Node:
        if not isinstance(key, int | str) or (isinstance(key, int) and key < 0):
            raise TypeError(f"an input is picked by a position from 0 or by a name, not {key!r}")
        if key not in self._parts:
            self._parts[key] = InputPart(self._producer, key)
        return self._parts[key]

    def __getattr__(self, name: str) -> Node:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __iter__(self) -> NoReturn:
        raise TypeError("an InputNode can't be unpacked; pick its parts as inp[0], inp[1], ...")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


class MethodCall(GraphOp):
    def __init__(
        self, actor: Actor, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], returns: int
    ) -> None:
        super().__init__(method, find_nested((args, kwargs), Node))
        self.actor, self.method, self.args, self.kwargs = actor, method, args, kwargs
        for _ in range(returns):
            Node(self, actor)
        self._track_if_unattached(actor)


class MultiOutputNode:
    """Ends a graph with several nodes. Its result is the list of their values."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        if isinstance(outputs, Node) or not all(isinstance(node, Node) for node in outputs):
            raise TypeError("MultiOutputNode takes a list of nodes")
        if not outputs:
            raise ValueError("MultiOutputNode needs at least one node")
        self._outputs = list(outputs)
        for node in outputs:
            attach(node._producer)
