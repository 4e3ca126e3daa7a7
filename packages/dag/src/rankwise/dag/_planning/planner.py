"""Turns operations into each actor's steps.

No plan can deadlock, because every actor follows one global order: execution, then bind order. A
collective is one point in that order, and so is a tensor send with its receives. A read waits for
an earlier point, and a write only for earlier executions.
"""

from collections.abc import Mapping
from typing import Any

from rankwise.dag._graph.actors import Actor
from rankwise.dag._graph.collectives import CollectiveCall
from rankwise.dag._graph.groups import Group
from rankwise.dag._graph.nodes import (
    MethodCall,
    MultiOutputNode,
    Node,
    Operation,
    nodes_in,
    take_apart,
)
from rankwise.dag._planning.grouping import assign_groups
from rankwise.dag._planning.model import Edge, Plan, Program, Site
from rankwise.dag._planning.overlap import overlap
from rankwise.dag._planning.steps import (
    Argument,
    Collective,
    Compute,
    Nest,
    Read,
    Receive,
    Send,
    Write,
)
from rankwise.dag._planning.survey import actors_of, other_readers, outputs_of


def make_plan(
    graph: Node | MultiOutputNode,
    operations: list[Operation],
    sites: Mapping[Actor | None, Site],
    default_group: Group | None = None,
) -> Plan:
    groups, group_of = assign_groups(operations, sites, default_group)
    programs = {actor: Program() for actor in actors_of(operations)}
    outputs, is_list = outputs_of(graph), isinstance(graph, MultiOutputNode)
    plan = Plan(groups, programs, [], dict(sites), operations, outputs, is_list, group_of)
    planner = _Planner(plan)
    for operation in operations:
        if isinstance(operation, MethodCall):
            planner.add_method(operation)
        elif isinstance(operation, CollectiveCall):
            planner.add_collective(operation)
        planner.publish(operation)
    for program in programs.values():
        program.steps = overlap(program.steps)
    return plan


def _append(items: list[Any], item: Any) -> int:
    items.append(item)
    return len(items) - 1


class _Planner:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._programs = plan._programs
        self._returned = set(plan._outputs)
        self._slots: dict[tuple[Node, Actor], int] = {}
        self._unread: dict[tuple[Node, Actor], int] = {}  # the edge that will bring the value

    def add_method(self, call: MethodCall) -> None:
        actor, program = call.actor, self._programs[call.actor]
        if not program.steps and not call.inputs:
            # Nothing else would keep it from running before it is asked to.
            self._read(actor, self._edge(None, actor, None), self._new_slot(actor))
        inputs = tuple(dict.fromkeys(self._slot(node, actor) for node in call.inputs))
        args = tuple(self._argument(value, actor) for value in call.args)
        kwargs = tuple((name, self._argument(value, actor)) for name, value in call.kwargs.items())
        outputs = tuple(self._new_slot(actor, node) for node in call.outputs)
        program.steps.append(Compute(call.method, args, kwargs, inputs, outputs))

    def add_collective(self, call: CollectiveCall) -> None:
        group = self._plan._group_of[call]
        rank_of = {actor: rank for rank, actor in enumerate(self._plan.groups[group].actors)}
        ranks = tuple(rank_of[actor] for actor in call.inputs_by_actor)
        for actor, nodes in call.inputs_by_actor.items():
            inputs = tuple(self._slots[node, actor] for node in nodes)
            outputs = tuple(self._new_slot(actor, node) for node in call.outputs_by_actor[actor])
            self._programs[actor].steps.append(
                Collective(
                    call.kind, self._group(actor, group), ranks, call.op, call.root, inputs, outputs
                )
            )

    def publish(self, operation: Operation) -> None:
        """Sends the results on. Writes come first, since they don't wait for their readers."""
        heard_from = {node._actor for node in operation.outputs if self._is_used(node)}
        for node in operation.outputs:
            source = node._actor
            targets = [t for t in other_readers(node) if (node, t) not in self._plan._group_of]
            edges = [self._edge(source, target, node) for target in targets]
            self._unread.update(zip(((node, target) for target in targets), edges, strict=True))
            if source is None:
                continue
            if node in self._returned or source not in heard_from:
                edges.append(self._edge(source, None, node, carries_value=node in self._returned))
                heard_from.add(source)
            if edges:
                program = self._programs[source]
                ports = tuple(_append(program.writes, edge) for edge in edges)
                program.steps.append(Write(self._slots[node, source], ports))
        for node in operation.outputs:
            self._send_tensors(node)

    def _is_used(self, node: Node) -> bool:
        return bool(node._consumers) or node in self._returned

    def _send_tensors(self, node: Node) -> None:
        source, targets = node._actor, []
        if source is None:
            return
        for target in other_readers(node):
            group = self._plan._group_of.get((node, target))
            if group is None:
                continue
            members = self._plan.groups[group].actors
            edge = _append(self._plan._edges, Edge(source, target, node, "communicator"))
            port = _append(self._programs[source].writes, edge)
            targets.append((port, self._group(source, group), members.index(target)))
            receiver = self._programs[target]
            receiver.steps.append(
                Receive(
                    _append(receiver.reads, edge),
                    self._group(target, group),
                    members.index(source),
                    self._new_slot(target, node),
                )
            )
        if targets:
            self._programs[source].steps.append(Send(self._slots[node, source], tuple(targets)))

    def _edge(
        self,
        source: Actor | None,
        target: Actor | None,
        node: Node | None,
        carries_value: bool = True,
    ) -> int:
        sites = self._plan._sites
        near = sites[source].place.shares_memory_with(sites[target].place)
        edge = Edge(source, target, node, "shm" if near else "zmq", carries_value)
        return _append(self._plan._edges, edge)

    def _slot(self, node: Node, actor: Actor) -> int:
        """Where `actor` holds `node`. It is read just before its first use."""
        if (node, actor) not in self._slots:
            self._read(actor, self._unread.pop((node, actor)), self._new_slot(actor, node))
        return self._slots[node, actor]

    def _read(self, actor: Actor, edge: int, slot: int) -> None:
        program = self._programs[actor]
        from_driver = self._plan._edges[edge].source is None
        program.steps.append(Read(_append(program.reads, edge), slot, from_driver))

    def _new_slot(self, actor: Actor, node: Node | None = None) -> int:
        slot = _append(self._programs[actor].slots, None)
        if node is not None:
            self._slots[node, actor] = slot
        return slot

    def _argument(self, value: Any, actor: Actor) -> Argument:
        if isinstance(value, Node):
            return self._slots[value, actor]
        if not nodes_in(value):
            return _append(self._programs[actor].slots, value)
        kind, keys, items = take_apart(value)
        return Nest(kind, keys, tuple(self._argument(item, actor) for item in items))

    def _group(self, actor: Actor, group: int) -> int:
        groups = self._programs[actor].groups
        return groups.index(group) if group in groups else _append(groups, group)
