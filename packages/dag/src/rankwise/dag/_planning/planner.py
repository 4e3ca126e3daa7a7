"""Turns operations into each actor's steps.

No plan can deadlock, because every actor follows one global order: execution, then bind order. A
collective is one point in that order, and so is a tensor send with its receives. A read waits for
an earlier point, and a write only for earlier executions.
"""

from collections.abc import Mapping
from typing import Any

from rankwise.dag._graph.actors import Actor
from rankwise.dag._graph.collectives import CollectiveCall
from rankwise.dag._graph.containers import find_nested, flatten
from rankwise.dag._graph.nodes import GraphOp, MethodCall, MultiOutputNode, Node
from rankwise.dag._graph.transports import BaseGroup
from rankwise.dag._graph.traversal import actors_of, outputs_of, remote_consumers
from rankwise.dag._planning import steps
from rankwise.dag._planning.communicators import assign_groups
from rankwise.dag._planning.overlap import overlap
from rankwise.dag._planning.plan import ActorSchedule, Edge, Plan, ProcessInfo


def make_plan(
    graph: Node | MultiOutputNode,
    operations: list[GraphOp],
    processes: Mapping[Actor | None, ProcessInfo],
    default_group: BaseGroup | None = None,
) -> Plan:
    groups, group_of = assign_groups(operations, processes, default_group)
    schedules = {actor: ActorSchedule() for actor in actors_of(operations)}
    outputs, is_list = outputs_of(graph), isinstance(graph, MultiOutputNode)
    plan = Plan(groups, schedules, [], dict(processes), operations, outputs, is_list, group_of)
    planner = _Planner(plan)
    for operation in operations:
        if isinstance(operation, MethodCall):
            planner.add_method(operation)
        elif isinstance(operation, CollectiveCall):
            planner.add_collective(operation)
        planner.publish(operation)
    for schedule in schedules.values():
        schedule.steps = overlap(schedule.steps)
    return plan


def _append(items: list[Any], item: Any) -> int:
    items.append(item)
    return len(items) - 1


class _Planner:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._schedules = plan._schedules
        self._returned = set(plan._outputs)
        self._slots: dict[tuple[Node, Actor], int] = {}
        self._incoming: dict[tuple[Node, Actor], int] = {}  # the edge that will bring the value

    def add_method(self, call: MethodCall) -> None:
        actor, schedule = call.actor, self._schedules[call.actor]
        if not schedule.steps and not call.inputs:
            # With no input to wait for, the actor would run ahead of `execute`.
            self._read(actor, self._edge(None, actor, None), self._new_slot(actor))
        inputs = tuple(dict.fromkeys(self._slot(node, actor) for node in call.inputs))
        args = tuple(self._argument(value, actor) for value in call.args)
        kwargs = tuple((name, self._argument(value, actor)) for name, value in call.kwargs.items())
        outputs = tuple(self._new_slot(actor, node) for node in call.outputs)
        schedule.steps.append(steps.Compute(call.method, args, kwargs, inputs, outputs))

    def add_collective(self, call: CollectiveCall) -> None:
        group = self._plan._group_of[call]
        rank_of = {actor: rank for rank, actor in enumerate(self._plan.groups[group].actors)}
        ranks = tuple(rank_of[actor] for actor in call.inputs_by_actor)
        for actor, nodes in call.inputs_by_actor.items():
            inputs = tuple(self._slots[node, actor] for node in nodes)
            outputs = tuple(self._new_slot(actor, node) for node in call.outputs_by_actor[actor])
            index = self._group(actor, group)
            step = steps.Collective(call.kind, index, ranks, call.op, call.root, inputs, outputs)
            self._schedules[actor].steps.append(step)

    def publish(self, operation: GraphOp) -> None:
        """Adds the steps that send the results. Channel writes go first: tensor sends may block."""
        # If no output of an actor is used, one still gets a driver edge, to report failures.
        reporting = {n._actor for n in operation.outputs if n._consumers or n in self._returned}
        for node in operation.outputs:
            source = node._actor
            targets = [t for t in remote_consumers(node) if (node, t) not in self._plan._group_of]
            edges = [self._edge(source, target, node) for target in targets]
            self._incoming.update(zip(((node, target) for target in targets), edges, strict=True))
            if source is None:
                continue
            if node in self._returned or source not in reporting:
                edges.append(self._edge(source, None, node))
                reporting.add(source)
            if edges:
                schedule = self._schedules[source]
                ports = tuple(_append(schedule.writes, edge) for edge in edges)
                schedule.steps.append(steps.Write(self._slots[node, source], ports))
        for node in operation.outputs:
            self._send_tensors(node)

    def _send_tensors(self, node: Node) -> None:
        source, targets = node._actor, []
        if source is None:
            return
        for target in remote_consumers(node):
            group = self._plan._group_of.get((node, target))
            if group is None:
                continue
            members = self._plan.groups[group].actors
            edge = _append(self._plan._edges, Edge(source, target, node, "communicator"))
            port = _append(self._schedules[source].writes, edge)
            targets.append((port, self._group(source, group), members.index(target)))
            receiver = self._schedules[target]
            port, index = _append(receiver.reads, edge), self._group(target, group)
            slot = self._new_slot(target, node)
            receiver.steps.append(steps.Receive(port, index, members.index(source), slot))
        if targets:
            step = steps.Send(self._slots[node, source], tuple(targets))
            self._schedules[source].steps.append(step)

    def _edge(self, source: Actor | None, target: Actor | None, node: Node | None) -> int:
        processes = self._plan._processes
        is_local = processes[source].place.shares_memory_with(processes[target].place)
        carries_value = target is not None or node in self._returned
        edge = Edge(source, target, node, "shm" if is_local else "zmq", carries_value)
        return _append(self._plan._edges, edge)

    def _slot(self, node: Node, actor: Actor) -> int:
        """The slot in which `actor` holds `node`. Adds the read just before the first use."""
        if (node, actor) not in self._slots:
            self._read(actor, self._incoming.pop((node, actor)), self._new_slot(actor, node))
        return self._slots[node, actor]

    def _read(self, actor: Actor, edge: int, slot: int) -> None:
        schedule = self._schedules[actor]
        from_driver = self._plan._edges[edge].source is None
        schedule.steps.append(steps.Read(_append(schedule.reads, edge), slot, from_driver))

    def _new_slot(self, actor: Actor, node: Node | None = None) -> int:
        slot = _append(self._schedules[actor].slots, None)
        if node is not None:
            self._slots[node, actor] = slot
        return slot

    def _argument(self, value: Any, actor: Actor) -> steps.Argument:
        if isinstance(value, Node):
            return self._slots[value, actor]
        if not find_nested(value, Node):
            return _append(self._schedules[actor].slots, value)
        kind, keys, items = flatten(value)
        arguments = tuple(self._argument(item, actor) for item in items)
        return steps.Nest(kind, keys, arguments)

    def _group(self, actor: Actor, group: int) -> int:
        groups = self._schedules[actor].groups
        return groups.index(group) if group in groups else _append(groups, group)
