"""Collective nodes. `bind` takes one node for each actor and returns one for each.

Given several such lists, `bind` fuses them, and returns each actor's nodes in list order.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rankwise.comm import ReduceOp
from rankwise.dag._graph.actors import Actor
from rankwise.dag._graph.nodes import GraphOp, Node
from rankwise.dag._graph.transports import BaseGroup, TransportSpec, check_transport

NodeLists = Sequence[Node] | Sequence[Sequence[Node]]


class CollectiveCall(GraphOp):
    def __init__(
        self,
        kind: str,
        inputs_by_actor: dict[Actor, list[Node]],
        op: ReduceOp,
        root: int,
        transport: TransportSpec,
    ) -> None:
        super().__init__(kind, [node for nodes in inputs_by_actor.values() for node in nodes])
        self.kind, self.op, self.root, self.transport = kind, op, root, transport
        self.inputs_by_actor = inputs_by_actor
        self.outputs_by_actor = {
            actor: [Node(self, actor) for _ in nodes] for actor, nodes in inputs_by_actor.items()
        }
        self._track_if_unattached(next(iter(inputs_by_actor)))


class ReduceCollective:
    def __init__(self, kind: str) -> None:
        self._kind = kind

    def bind(
        self, inputs: NodeLists, op: ReduceOp = ReduceOp.SUM, transport: TransportSpec = "auto"
    ) -> list[Any]:
        if not isinstance(op, ReduceOp):
            raise TypeError(f"op must be a rankwise.comm.ReduceOp, not {op!r}")
        return _bind(self._kind, inputs, transport, op=op)


class AllGather:
    def bind(self, inputs: NodeLists, transport: TransportSpec = "auto") -> list[Any]:
        return _bind("allgather", inputs, transport)


class Broadcast:
    def bind(
        self, inputs: NodeLists, root: int = 0, transport: TransportSpec = "auto"
    ) -> list[Any]:
        """`root` is the position of the node whose tensor every actor gets."""
        return _bind("broadcast", inputs, transport, root=root)


allreduce = ReduceCollective("allreduce")
reducescatter = ReduceCollective("reducescatter")
allgather = AllGather()
broadcast = Broadcast()


def _bind(
    kind: str, inputs: Any, transport: TransportSpec, op: ReduceOp = ReduceOp.SUM, root: int = 0
) -> list[Any]:
    check_transport(transport)
    if not isinstance(inputs, list | tuple) or not inputs:
        raise ValueError(f"{kind}.bind takes a list with one node for each actor, or such lists")
    is_flat = not isinstance(inputs[0], list | tuple)
    inputs_by_actor = _by_actor(kind, [inputs] if is_flat else list(inputs))
    if isinstance(transport, BaseGroup):
        check_same_actors(kind, list(inputs_by_actor), transport)
    if not isinstance(root, int) or not 0 <= root < len(inputs_by_actor):
        raise ValueError(f"root must be from 0 to {len(inputs_by_actor) - 1}, not {root!r}")
    outputs = CollectiveCall(kind, inputs_by_actor, op, root, transport).outputs_by_actor
    return [nodes[0] if is_flat else list(nodes) for nodes in outputs.values()]


def _by_actor(kind: str, lists: list[Any]) -> dict[Actor, list[Node]]:
    for index, nodes in enumerate(lists):
        if not (isinstance(nodes, list | tuple) and nodes and all(map(_is_on_actor, nodes))):
            raise ValueError(f"{kind}: list {index} must hold nodes that actors compute")
    for index, nodes in enumerate(lists):
        if len(nodes) != len(lists[0]):
            raise ValueError(
                f"{kind}: the lists must be equally long, but list 0 has {len(lists[0])} nodes "
                f"and list {index} has {len(nodes)}"
            )
    actor_lists = [[node._actor for node in nodes] for nodes in lists]
    for index, actors in enumerate(actor_lists):
        if repeated := [actor for actor, count in Counter(actors).items() if count > 1]:
            where = f" in list {index}" if len(lists) > 1 else ""
            raise ValueError(
                f"{kind}: each actor gives one input, but{where} several come from {repeated}"
            )
    for index, actors in enumerate(actor_lists):
        if set(actors) != set(actor_lists[0]):
            raise ValueError(
                f"{kind}: all lists must be over the same actors, but list 0 is over "
                f"{actor_lists[0]} and list {index} over {actors}"
            )
    by_actor: dict[Actor, list[Node]] = {}
    for node in itertools.chain(*lists):
        by_actor.setdefault(node._actor, []).append(node)
    return by_actor


def _is_on_actor(node: object) -> bool:
    return isinstance(node, Node) and node._actor is not None


def check_same_actors(kind: str, actors: list[Actor], group: BaseGroup) -> None:
    if set(actors) != set(group.actors):
        raise ValueError(
            f"{kind}: the inputs' actors, {actors}, differ from those of the group that is its "
            f"transport, {list(group.actors)}"
        )
