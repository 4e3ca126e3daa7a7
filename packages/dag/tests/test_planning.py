"""Binding and planning, which need no running actor."""

import itertools

import pytest
from hypothesis import given, settings

from rankwise import dag
from rankwise.comm.runtime.platform.network import Place
from rankwise.dag._graph.binding import BindableActor
from rankwise.dag._graph.traversal import operations_of
from rankwise.dag._planning import steps
from rankwise.dag._planning.plan import ProcessInfo
from rankwise.dag._planning.planner import make_plan
from testkit.graphs import build, recipes, simulate


class Handle(str):
    def __getattr__(self, method):
        return None


A, B, C, D = ACTORS = [BindableActor(Handle(name)) for name in "ABCD"]


def plan(outputs, default=None, nodes="aaaa", gpus=("0",)):
    graph = dag.MultiOutputNode(outputs) if isinstance(outputs, list) else outputs
    processes = {
        actor: ProcessInfo(repr(actor), Place("host", "network", node, "127.0.0.1"), gpus)
        for actor, node in zip([None, *ACTORS], "a" + nodes, strict=True)
    }
    return make_plan(graph, operations_of(graph), processes, default)


@pytest.fixture
def on():
    """One new node on each of the given actors."""
    inp = dag.InputNode()
    return lambda *actors: [actor.echo.bind(inp) for actor in actors]


def members(planned):
    return sorted("".join(sorted(a._handle for a in group.actors)) for group in planned.groups)


def test_bind_checks_its_lists_in_order(on):
    other = dag.Group([C, D])
    for inputs, text in [
        ([on(A, A), on(C)], "list 0 has 2 nodes and list 1 has 1"),
        (on(A, B, A), r"several come from \['A'\]"),
        ([on(A, B), on(C, C)], r"in list 1 several come from \['C'\]"),
        ([on(A, B), on(A, C)], r"list 0 is over \['A', 'B'\] and list 1 over \['A', 'C'\]"),
        (on(A, B), r"\['A', 'B'\], differ from .* \['C', 'D'\]"),
        ([], "takes a list"),
        ([dag.InputNode()], "nodes that actors compute"),
    ]:
        with pytest.raises(ValueError, match=text):
            dag.allreduce.bind(inputs, transport=other)


def test_fused_lists_give_each_actor_its_nodes(on):
    outputs = dag.allreduce.bind([on(A, B), on(B, A), on(A, B)])
    assert [[node._actor for node in nodes] for nodes in outputs] == [[A] * 3, [B] * 3]


def test_mistakes_in_a_graph_are_refused(on):
    with pytest.raises(ValueError, match="one InputNode"):
        plan([*on(A), B.echo.bind(dag.InputNode())])
    with pytest.raises(ValueError, match="transport must be"):
        on(A)[0].with_tensor_transport("rdma")
    with pytest.raises(TypeError, match="Ray actor's handle"):
        dag.actor(object())
    with pytest.raises(ValueError, match="root must be"):
        dag.broadcast.bind(on(A, B), root=2)


@pytest.mark.parametrize("transport", ["auto", "nccl"])
class TestGroups:
    def test_two_one_actor_allreduces(self, on, transport):
        sums = [dag.allreduce.bind(on(actor), transport=transport)[0] for actor in (A, B)]
        assert members(plan(sums)) == ["A", "B"]

    def test_two_allreduces_over_the_same_actors(self, on, transport):
        first, second = (dag.allreduce.bind(on(*p), transport=transport) for p in ((A, B), (B, A)))
        assert members(plan(first + second)) == ["AB"]

    @pytest.mark.parametrize("directions", [1, 2])
    def test_an_allreduce_and_edges_among_its_actors(self, on, transport, directions):
        sums = dag.allreduce.bind(on(A, B), transport=transport)
        sent = [node.with_tensor_transport(transport) for node in sums[:directions]]
        outputs = [actor.echo.bind(node) for actor, node in zip((B, A), sent, strict=False)]
        assert members(plan(outputs)) == ["AB"]

    @pytest.mark.parametrize("users_is_on_the_edge", [False, True])
    def test_a_users_group_beside_the_default(self, on, transport, users_is_on_the_edge):
        transports = [transport, dag.Group([A, B], "gloo")][:: 1 if users_is_on_the_edge else -1]
        sums = dag.allreduce.bind(on(A, B), transport=transports[0])
        planned = plan(B.echo.bind(sums[0].with_tensor_transport(transports[1])))
        assert {group.backend for group in planned.groups} == {"gloo", transport}
        assert members(planned) == ["AB", "AB"]

    def test_one_group_on_a_collective_and_an_edge(self, on, transport):
        group = dag.Group([A, B], transport)
        sums = dag.allreduce.bind(on(A, B), transport=group)
        assert members(plan(B.echo.bind(sums[0].with_tensor_transport(group)))) == ["AB"]

    def test_three_groups_over_the_same_actors(self, on, transport):
        sums = on(A, B)
        for _ in range(2):
            sums = dag.allreduce.bind(sums, transport=dag.Group([A, B], transport))
        sent = sums[0].with_tensor_transport(dag.Group([A, B], transport))
        assert members(plan(B.echo.bind(sent))) == ["AB"] * 3

    def test_the_default_communicator_serves_what_names_no_other(self, on, transport):
        sums = dag.allreduce.bind(on(A, B), transport=transport)
        sums = dag.allreduce.bind(sums, transport=dag.Group([A, B], "shm"))
        output = B.echo.bind(sums[0].with_tensor_transport(transport))
        planned = plan(output, default=dag.Group([B, A], "gloo"))
        assert [group.backend for group in planned.groups] == ["gloo", "shm"]


def test_each_edges_transport_follows_the_placement(on):
    (value,) = on(A)
    value = C.echo.bind(B.echo.bind(A.echo.bind(value)))
    planned = plan(D.echo.bind(value.with_tensor_transport()), nodes="aabb")
    assert [(edge.source, edge.target, edge.transport) for edge in planned._edges] == [
        (None, A, "shm"),
        (A, B, "shm"),
        (B, C, "zmq"),
        (C, D, "communicator"),
        (D, None, "zmq"),
    ]


@pytest.mark.parametrize("workers", [ACTORS[:2], ACTORS])
def test_data_parallel_schedules_are_equal_and_overlap(workers):
    with dag.InputNode() as inp:
        gradients, sums = [inp] * len(workers), []
        for _ in range(2):
            gradients = [w.backward.bind(g) for w, g in zip(workers, gradients, strict=True)]
            sums.append(dag.allreduce.bind(gradients))
        updates = [w.apply.bind(*own) for w, *own in zip(workers, *sums, strict=True)]
    first, *others = plan(updates).schedules.values()
    assert others == [first] * (len(workers) - 1)
    sandwiches = itertools.pairwise(first)
    assert any(getattr(a, "in_background", 0) and type(b) is steps.Compute for a, b in sandwiches)


@settings(max_examples=400)
@given(recipes(actors=4))
def test_no_plan_can_deadlock(recipe):
    assert simulate(plan(build(recipe, ACTORS)), executions=3) == {}


def test_the_simulation_can_find_a_deadlock(on):
    planned = plan(dag.allreduce.bind(on(A, B)) + dag.allreduce.bind(on(A, B), transport="shm"))
    schedule = planned._schedules[A]
    first, second = (i for i, step in enumerate(schedule.steps) if type(step) is steps.Collective)
    schedule.steps[first], schedule.steps[second] = schedule.steps[second], schedule.steps[first]
    assert {A, B} <= set(simulate(planned, executions=1))


def test_a_long_chain_needs_no_recursion(on):
    (value,) = on(A)
    for actor in itertools.islice(itertools.cycle(ACTORS), 5000):
        value = actor.echo.bind(value)
    schedules = plan(value).schedules.values()
    assert sum(type(step) is steps.Compute for each in schedules for step in each) == 5001
