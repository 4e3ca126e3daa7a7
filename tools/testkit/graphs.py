"""Random graphs: recipes for them, their values by plain evaluation, and a model of their runs."""

from collections import Counter, deque
from typing import NamedTuple

import torch
from hypothesis import strategies as st

from rankwise import dag
from rankwise.dag._planning import steps


class AddOp(NamedTuple):
    """On `actor`, adds a constant to some earlier values. Value 0 is the input."""

    actor: int
    sources: list[int]
    constant: int
    by_communicator: bool


class CollectiveOp(NamedTuple):
    kind: str
    sources: list[int]
    by_communicator: bool


@st.composite
def recipes(draw, actors):
    operations, owners = [], [None]
    for _ in range(draw(st.integers(1, 12))):
        if len(owners) > 1 and draw(st.integers(0, 2)) == 0:
            computed = st.integers(1, len(owners) - 1)
            sources = draw(st.lists(computed, min_size=1, unique_by=owners.__getitem__))
            kind = draw(st.sampled_from(["allreduce", "broadcast"]))
            operations.append(CollectiveOp(kind, sources, draw(st.booleans())))
            owners += [owners[source] for source in sources]
        else:
            sources = draw(st.lists(st.integers(0, len(owners) - 1), min_size=1, max_size=3))
            owners.append(draw(st.integers(0, actors - 1)))
            operations.append(AddOp(owners[-1], sources, len(owners), draw(st.booleans())))
    return operations, draw(st.lists(st.integers(1, len(owners) - 1), min_size=1, max_size=4))


def build(recipe, actors):
    (operations, outputs), nodes = recipe, [dag.InputNode()]
    for each in operations:
        inputs = [nodes[source] for source in each.sources]
        if isinstance(each, AddOp):
            made = [actors[each.actor].add.bind(each.constant, *inputs)]
        else:
            made = getattr(dag, each.kind).bind(inputs)
        nodes += [node.with_tensor_transport() if each.by_communicator else node for node in made]
    return dag.MultiOutputNode([nodes[index] for index in outputs])


def evaluate(recipe, given):
    (operations, outputs), values = recipe, [given]
    for each in operations:
        inputs = torch.stack([values[source] for source in each.sources])
        if isinstance(each, AddOp):
            values.append(inputs.sum(0) + each.constant)
        else:
            values += [inputs.sum(0) if each.kind == "allreduce" else inputs[0]] * len(inputs)
    return [values[index] for index in outputs]


def simulate(plan, executions):
    """Runs a plan with channels that hold one message, and sends that wait for their receives.

    Returns what each stuck thread waits for. Every event has one possible partner, so the order
    in which threads move can't change the outcome.
    """
    threads = _threads(plan, executions)
    queued = Counter()
    while True:
        heads = {thread: events[0] for thread, events in threads.items() if events}
        for thread, (verb, place, count) in heads.items():
            if verb == "sync":
                advancing = [other for other, event in heads.items() if event == heads[thread]]
                advancing = advancing if len(advancing) == count else []
            else:
                can_move = queued[place] > 0 if verb == "take" else queued[place] < count
                queued[place] += can_move * (-1 if verb == "take" else 1)
                advancing = [thread] * can_move
            for each in advancing:
                threads[each].popleft()
            if advancing:
                break
        else:
            return heads


def _threads(plan, executions):
    """Each thread's events: ("put", place, capacity), ("take", place, 0), ("sync", what, count)."""
    edges = list(enumerate(plan._edges))
    threads = {
        "submitter": [("put", index, 1) for index, edge in edges if edge.source is None],
        "collector": [("take", index, 0) for index, edge in edges if edge.target is None],
    }
    for actor, schedule in plan._schedules.items():
        main, background = threads[actor], threads[actor, "background"] = [], []
        under_way, collectives = 0, Counter()
        for step in schedule.steps:
            events = _events(step, schedule, collectives)
            if getattr(step, "in_background", False):
                under_way += 1
                main.append(("put", (actor, "jobs"), 99))
                background += [("take", (actor, "jobs"), 0), *events, ("put", (actor, "done"), 99)]
            elif isinstance(step, steps.Join):
                under_way -= 1
                main.append(("take", (actor, "done"), 0))
            else:
                assert not (under_way and isinstance(step, steps.Communication))
                main += events
        assert not under_way
    return {thread: deque(events * executions) for thread, events in threads.items()}


def _events(step, schedule, collectives):
    match step:
        case steps.Read():
            return [("take", schedule.reads[step.port], 0)]
        case steps.Write():
            return [("put", schedule.writes[port], 1) for port in step.ports]
        case steps.Receive():
            return [("sync", schedule.reads[step.port], 2)]
        case steps.Send():
            return [("sync", schedule.writes[port], 2) for port, _, _ in step.targets]
        case steps.Collective():
            group = schedule.groups[step.group]
            collectives[group] += 1
            return [("sync", (group, collectives[group], step.kind, step.ranks), len(step.ranks))]
    return []
