"""Nodes are values; operations make them from other nodes."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

if TYPE_CHECKING:
    from rankwise.dag._graph.actors import Actor
    from rankwise.dag._graph.groups import Group

TRANSPORTS = ("auto", "shm", "nccl")
_MOST_LEVELS = 100  # of containers around a node

_bind_order = itertools.count()
# The calls that no input or output leads to so far, by position: a name, and the actor's hash.
# Not the calls themselves, which would keep their actors and constants alive.
unattached: dict[int, tuple[str, int]] = {}


class Operation:
    """An operation is made after its inputs, so bind order is a topological order."""

    def __init__(self, label: str, inputs: Sequence["Node"]) -> None:
        self.label = label
        self.position = next(_bind_order)
        self.inputs = list(inputs)
        self.outputs: list[Node] = []
        self.left_out: list[str] = []  # on a graph's first operation
        for node in inputs:
            node._consumers.append(self)

    def _note_if_unattached(self, actor: "Actor") -> None:
        unattached[self.position] = f"{self.label} on {actor!r}", hash(actor)
        if any(node._producer.position not in unattached for node in self.inputs):
            attach(self)


def attach(operation: Operation) -> None:
    """Notes that it is part of a graph, and so is all that is connected to it."""
    todo = [operation]
    while todo:
        operation = todo.pop()
        if unattached.pop(operation.position, None) is not None:
            todo += [node._producer for node in operation.inputs]
            todo += [consumer for node in operation.outputs for consumer in node._consumers]


class Node:
    """A value in each execution. Its members are private: an input's public ones are keywords."""

    def __init__(self, producer: Operation, actor: "Actor | None") -> None:
        self._producer = producer
        self._actor = actor  # None: the driver
        self._consumers: list[Operation] = []
        self._transport: str | Group | None = None
        producer.outputs.append(self)

    def with_tensor_transport(self, transport: "str | Group" = "auto") -> Self:
        """Sends this value's tensors to other actors through a communicator. Returns this node."""
        self._transport = check_transport(transport)
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a node can be an argument, or sit in a list, tuple or dict that is one; "
            "it can't be inside any other object"
        )


def check_transport(transport: "str | Group") -> "str | Group":
    from rankwise.dag._graph.groups import Group

    if not isinstance(transport, Group) and transport not in TRANSPORTS:
        raise ValueError(f"transport must be one of {TRANSPORTS} or a dag.Group, not {transport!r}")
    return transport


class Input(Operation):
    def __init__(self) -> None:
        super().__init__("input", [])


class InputPart(Node):
    def __init__(self, producer: Operation, key: int | str | None) -> None:
        super().__init__(producer, None)
        self._key = key  # None: the whole input, which is the one positional argument


class InputNode(InputPart):
    """What `execute` is given: `inp` its only argument, `inp[0]` by position, `inp.key` by name."""

    def __init__(self) -> None:
        super().__init__(Input(), None)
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


class MethodCall(Operation):
    def __init__(
        self,
        actor: "Actor",
        method: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        returns: int,
    ) -> None:
        super().__init__(method, nodes_in((args, kwargs)))
        self.actor, self.method, self.args, self.kwargs = actor, method, args, kwargs
        for _ in range(returns):
            Node(self, actor)
        self._note_if_unattached(actor)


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


def is_container(value: object) -> bool:
    """Whether nodes are looked for inside it."""
    return type(value) in (list, tuple, dict) or (
        isinstance(value, tuple) and hasattr(value, "_fields")
    )


def nodes_in(value: Any, kind: type = Node) -> list[Any]:
    """In order. A constant may be nested to any depth, or contain itself."""
    nodes: list[Any] = []
    todo = [(value, 0)]
    entered: dict[int, int] = {}  # the containers being searched, with the nodes found before each
    searched, circular = set(), set()  # containers without nodes, and those that hold themselves
    while todo:
        value, level = todo.pop()
        if level < 0:  # the container's end
            if entered.pop(id(value)) == len(nodes):
                searched.add(id(value))
            elif id(value) in circular:
                raise ValueError("a node can't be in a container that contains itself")
        elif isinstance(value, kind):
            if level > _MOST_LEVELS:
                raise ValueError(f"a node can be at most {_MOST_LEVELS} containers deep")
            nodes.append(value)
        elif id(value) in entered:
            circular.add(id(value))
        elif is_container(value) and id(value) not in searched:
            entered[id(value)] = len(nodes)
            todo.append((value, -1))
            todo += [(item, level + 1) for item in reversed(take_apart(value)[2])]
    return nodes


def take_apart(container: Any) -> tuple[type, tuple[Any, ...] | None, list[Any]]:
    """The arguments that `rebuild` needs."""
    if isinstance(container, dict):
        return dict, tuple(container), list(container.values())
    return type(container), None, list(container)


def rebuild(kind: type, keys: tuple[Any, ...] | None, items: list[Any]) -> Any:
    """A container of `kind`; a dict if it has `keys`."""
    if keys is not None:
        return dict(zip(keys, items, strict=True))
    return kind(items) if kind in (list, tuple) else kind(*items)
