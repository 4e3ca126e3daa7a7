"""Translates a graph built with `ray.dag` into Rankwise's nodes."""

import graphlib
import itertools
from collections import defaultdict
from typing import Any

from rankwise.comm import ReduceOp
from rankwise.comm.runtime.workers import ray_runtime
from rankwise.dag._graph import collectives, ray_unused_calls
from rankwise.dag._graph.binding import actor
from rankwise.dag._graph.containers import find_nested, flatten, unflatten
from rankwise.dag._graph.nodes import InputNode, MultiOutputNode, Node
from rankwise.dag._graph.traversal import reachable
from rankwise.dag._graph.unused_calls import format_warnings


def is_ray_graph(graph: object) -> bool:
    return type(graph).__module__.startswith("ray.dag.")


class RayTranslator:
    """Ray's InputNode has every attribute, so nodes are told apart by `isinstance` alone."""

    def __init__(self) -> None:
        self._ray = ray_runtime.load().dag
        self._input = InputNode()
        self._done: dict[int, Any] = {}
        self._participants: defaultdict[int, list[Any]] = defaultdict(list)

    def translate(self, graph: Any) -> tuple[Node | MultiOutputNode, list[str]]:
        """The translated graph, and warnings of the bound calls that it doesn't reach."""
        is_multiple = isinstance(graph, self._ray.MultiOutputNode)
        outputs = list(graph.get_args()) if is_multiple else [graph]
        nodes = self._connected(outputs)
        for node in self._in_bind_order(nodes):
            if id(node) not in self._done:
                self._done[id(node)] = self._translate(node)
            self._mark_transport(node)
        ours = self._substitute(outputs)
        names = ray_unused_calls.find(self._ray, nodes, self._neighbours)
        return MultiOutputNode(ours) if is_multiple else ours[0], format_warnings(names)

    def _inputs(self, node: Any) -> list[Any]:
        if isinstance(node, self._ray.InputAttributeNode):
            return [node._dag_input_node]
        return find_nested((node.get_args(), node.get_kwargs()), self._ray.DAGNode)

    def _neighbours(self, node: Any) -> list[Any]:
        """A MultiOutputNode has none, since it only lists some graph's outputs."""
        is_end = isinstance(node, self._ray.MultiOutputNode)
        return [] if is_end else [*self._inputs(node), *node._downstream_nodes]

    def _connected(self, outputs: list[Any]) -> list[Any]:
        found = reachable(outputs, self._neighbours)
        nodes = [node for node in found if not isinstance(node, self._ray.MultiOutputNode)]
        for node in filter(self._is_collective, nodes):
            self._participants[id(node.collective_op)].append(node)
        if sum(isinstance(node, self._ray.InputNode) for node in nodes) > 1:
            raise ValueError("a graph can have one InputNode, and this one has several")
        return nodes

    def _is_collective(self, node: Any) -> bool:
        return isinstance(node, self._ray.CollectiveOutputNode) and not node.is_class_method_output

    def _in_bind_order(self, nodes: list[Any]) -> list[Any]:
        """A topological order in which each actor's calls keep the order that Ray numbered."""

        def vertex(node: Any) -> int:
            return id(node.collective_op if self._is_collective(node) else node)

        sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
        members, calls = defaultdict(list), defaultdict(list)
        for node in nodes:
            members[vertex(node)].append(node)
            sorter.add(vertex(node), *map(vertex, self._inputs(node)))
            if isinstance(node, self._ray.ClassMethodNode) and not node.is_class_method_output:
                number = node.get_other_args_to_resolve()[self._ray.BIND_INDEX_KEY]
                calls[self._handle(node)].append((number, vertex(node)))
        for numbered in calls.values():
            for (_, earlier), (_, later) in itertools.pairwise(sorted(numbered)):
                sorter.add(later, earlier)
        return [node for key in sorter.static_order() for node in members[key]]

    def _handle(self, node: Any) -> Any:
        handle = node.get_other_args_to_resolve()[self._ray.PARENT_CLASS_NODE_KEY]
        if isinstance(handle, self._ray.DAGNode):
            raise ValueError(
                "a compiled graph needs running actors: use Actor.remote(), not .bind()"
            )
        return handle

    def _translate(self, node: Any) -> Any:
        if isinstance(node, self._ray.InputNode):
            return self._input
        if isinstance(node, self._ray.InputAttributeNode):
            return self._input[node.key]
        if not isinstance(node, self._ray.ClassMethodNode):
            raise ValueError(f"only actors' methods can be compiled, not a {type(node).__name__}")
        if node.is_class_method_output:
            call, index = node.get_args()
            return self._done[id(call)][index]
        if self._is_collective(node):
            return self._translate_collective(node)
        method = getattr(actor(self._handle(node)), node.get_method_name())
        args, kwargs = self._substitute((node.get_args(), node.get_kwargs()))
        return method.options(num_returns=node.num_returns).bind(*args, **kwargs)

    def _translate_collective(self, node: Any) -> Any:
        operation = node.collective_op
        by_handle = {self._handle(each): each for each in self._participants[id(operation)]}
        if absent := [handle for handle in operation.actor_handles if handle not in by_handle]:
            raise ValueError(f"the collective's inputs on {absent} don't depend on the InputNode")
        participants = [by_handle[handle] for handle in operation.actor_handles]
        inputs = [self._substitute(each.get_args()) for each in participants]
        lists = list(zip(*inputs, strict=True))
        # Ray names the node "allgather", or after the pattern "allreduce.ReduceOp.SUM".
        kind, *reduction = node.get_method_name().split(".")
        outputs = getattr(collectives, kind).bind(
            lists[0] if len(lists) == 1 else lists,
            transport=_transport(operation.type_hint) or "auto",
            **({"op": ReduceOp[reduction[-1]]} if reduction else {}),
        )
        self._done.update(zip(map(id, participants), outputs, strict=True))
        return self._done[id(node)]

    def _mark_transport(self, node: Any) -> None:
        ours = self._done[id(node)]
        if isinstance(ours, Node) and (transport := _transport(node.type_hint)):
            ours.with_tensor_transport(transport)

    def _substitute(self, value: Any) -> Any:
        if isinstance(value, self._ray.DAGNode):
            return self._done[id(value)]
        if not find_nested(value, self._ray.DAGNode):
            return value
        kind, keys, items = flatten(value)
        return unflatten(kind, keys, [self._substitute(item) for item in items])


def _transport(hint: Any) -> str | None:
    """The transport for Ray's type hint. "accelerator", its collectives' default, is "auto"."""
    kind = type(hint).__name__
    if kind not in ("AutoTransportType", "TorchTensorType"):
        return None
    if str(hint.device) != "default":
        raise ValueError(
            f"device={str(hint.device)!r} is not supported; move the tensor in the method"
        )
    communicator = hint.get_custom_communicator()
    if communicator is not None and type(communicator).__name__ != "CPUCommunicator":
        raise ValueError(
            f"Ray's communicator {type(communicator).__name__} can't be used; port it to "
            "rankwise.comm.Communicator, and pass it in a dag.Group as default_communicator"
        )
    uses_communicator = kind == "AutoTransportType" or communicator or hint.requires_accelerator()
    return "auto" if uses_communicator else "shm"
