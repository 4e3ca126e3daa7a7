"""Reads a graph built with `ray.dag`. Nothing else knows Ray's nodes."""

import graphlib
import itertools
from collections import defaultdict
from typing import Any

from rankwise.comm import ReduceOp
from rankwise.comm.runtime.workers import ray_runtime
from rankwise.dag._graph import collectives, left_out, ray_gaps
from rankwise.dag._graph.actors import actor
from rankwise.dag._graph.nodes import (
    InputNode,
    MultiOutputNode,
    Node,
    nodes_in,
    rebuild,
    take_apart,
)


def is_ray_graph(graph: object) -> bool:
    return type(graph).__module__.startswith("ray.dag.")


def translate(graph: Any) -> tuple[Node | MultiOutputNode, list[str]]:
    """Our form of the graph, and warnings of the calls that it leaves out."""
    return _Translation(ray_runtime.load().dag).run(graph)


class _Translation:
    """Ray's InputNode answers to any attribute, so nodes are told apart by `isinstance` alone."""

    def __init__(self, ray_dag: Any) -> None:
        self._ray = ray_dag
        self._input = InputNode()
        self._done: dict[int, Any] = {}
        self._participants: defaultdict[int, list[Any]] = defaultdict(list)

    def run(self, graph: Any) -> tuple[Node | MultiOutputNode, list[str]]:
        is_multiple = isinstance(graph, self._ray.MultiOutputNode)
        outputs = list(graph.get_args()) if is_multiple else [graph]
        nodes = self._connected(outputs)
        for node in self._in_bind_order(nodes):
            if id(node) not in self._done:
                self._done[id(node)] = self._translate(node)
            self._mark_transport(node)
        ours = self._substitute(outputs)
        names = ray_gaps.find_left_out(self._ray, nodes, self._inputs)
        return MultiOutputNode(ours) if is_multiple else ours[0], left_out.not_connected(names)

    def _inputs(self, node: Any) -> list[Any]:
        if isinstance(node, self._ray.InputAttributeNode):
            return [node._dag_input_node]
        return nodes_in((node.get_args(), node.get_kwargs()), self._ray.DAGNode)

    def _connected(self, outputs: list[Any]) -> list[Any]:
        found, todo = {}, list(outputs)
        while todo:
            node = todo.pop()
            if id(node) not in found and not isinstance(node, self._ray.MultiOutputNode):
                found[id(node)] = node
                todo += [*self._inputs(node), *node._downstream_nodes]
                if self._is_collective(node):
                    self._participants[id(node.collective_op)].append(node)
        if sum(isinstance(node, self._ray.InputNode) for node in found.values()) > 1:
            raise ValueError("a graph can have one InputNode, and this one has several")
        return list(found.values())

    def _is_collective(self, node: Any) -> bool:
        return isinstance(node, self._ray.CollectiveOutputNode) and not node.is_class_method_output

    def _in_bind_order(self, nodes: list[Any]) -> list[Any]:
        """Ray numbers the calls of each actor; any order that keeps those and the edges will do."""

        def vertex(node: Any) -> int:
            return id(node.collective_op if self._is_collective(node) else node)

        sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
        members, calls = defaultdict(list), defaultdict(list)
        for node in nodes:
            members[vertex(node)].append(node)
            sorter.add(vertex(node), *map(vertex, self._inputs(node)))
            if isinstance(node, self._ray.ClassMethodNode) and not node.is_class_method_output:
                facts = node.get_other_args_to_resolve()
                calls[self._handle(node)].append((facts[self._ray.BIND_INDEX_KEY], vertex(node)))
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
        lists = list(
            zip(*(self._substitute(each.get_args()) for each in participants), strict=True)
        )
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
        if not nodes_in(value, self._ray.DAGNode):
            return value
        kind, keys, items = take_apart(value)
        return rebuild(kind, keys, [self._substitute(item) for item in items])


def _transport(hint: Any) -> str | None:
    """Ray's "accelerator" is the default of its collectives, so it means the best there is."""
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
