"""Running graphs, on local workers and on Ray actors spread over two nodes."""

import asyncio
import gc
import json
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from torch.testing import assert_close

from rankwise import comm, dag
from testkit.actors import AsyncBox, Box, ask, local_actors, loops, ray_actors, resource_usage
from testkit.clusters import ray_cluster
from testkit.graphs import build, evaluate, recipes
from testkit.processes import eventually
from testkit.values import Point, assert_identical, awkward_values


@pytest.fixture(scope="module")
def on_mp():
    with local_actors(3, AsyncBox) as actors:
        yield actors


@pytest.fixture(scope="module")
def on_ray():
    """The second is on another node, and the third runs an event loop."""
    nodes = [{"resources": {name: 9}} for name in ("near", "far")]
    with ray_cluster(*nodes, by_value=sys.modules[__name__]):
        kinds = [(Box, "near"), (Box, "far"), (AsyncBox, "near")]
        yield [ray_actors(1, cls, resources={node: 1})[0] for cls, node in kinds]


@pytest.fixture(scope="module", params=["mp", "ray"])
def actors(request):
    return request.getfixturevalue(f"on_{request.param}")


@pytest.fixture
def inp():
    with dag.InputNode() as node:
        yield node


def compiled(graph, **options):
    return dag.compile(dag.MultiOutputNode(graph) if isinstance(graph, list) else graph, **options)


def result(graph, *args, **kwargs):
    with compiled(graph) as running:
        return running.execute(*args, **kwargs).get(30)


def fail_on(bad, value):
    if value == bad:
        raise ZeroDivisionError(f"no good: {value}")
    return torch.tensor([float(value)])


def test_indexed_and_keyword_inputs_in_any_kind_of_argument(actors, inp):
    a, b, _ = actors
    first = a.echo.bind(inp[0])
    nested = {"list": [first, 5], "point": Point(inp[1], (inp.key,))}
    graph = b.call.bind(lambda *args, **kwargs: (args, kwargs), nested, "constant", named=first)
    filled = {"list": [1, 5], "point": Point(2, (3,))}
    assert_identical(result(graph, 1, 2, key=3), ((filled, "constant"), {"named": 1}))


def test_a_wrong_call_is_refused_and_breaks_nothing(actors, inp):
    with compiled(actors[0].add.bind(inp[0], inp.key)) as running:
        with pytest.raises(ValueError, match="1 positional argument and the keywords key"):
            running.execute(1, 2)
        with pytest.raises(TypeError, match="pickle"):
            running.execute(1, key=threading.Lock())
        assert running.execute(1, key=2).get() == 3
    with pytest.raises(comm.ClosedError, match="torn down"):
        running.execute(1, key=2)


def test_a_missing_method_is_named(actors, inp):
    with pytest.raises(AttributeError, match="no_such_method"):
        compiled([actors[0].echo.bind(inp), actors[1].no_such_method.bind(inp)])


def test_several_returns_fan_out_and_fan_in(actors, inp):
    a, b, c = actors
    quotient, rest = a.call.options(num_returns=2).bind(divmod, inp, 5)
    total = a.add.bind(b.add.bind(quotient, 100), c.add.bind(quotient, rest))
    assert result([total, rest, total], 17) == [108, 2, 108]


def test_methods_of_one_actor_run_in_bind_order_and_unused_leaves_run(actors, inp):
    a, b, _ = actors
    ask(a, lambda box: box.log.clear())
    a.record.bind(b.call.bind(lambda x: time.sleep(0.05) or "first", inp))
    second = a.record.bind(inp)
    a.record.bind(a.call.bind(lambda x: "third", inp))
    assert result(second, "second") == "second"
    assert ask(a, lambda box: box.log) == ["first", "second", "third"]


def test_async_methods(actors, inp):
    assert result(actors[2].later.bind(actors[2].later.bind(inp)), 1) == 3


@pytest.mark.parametrize("transport", [None, "auto"])
def test_values_keep_their_exact_types(actors, inp, transport):
    value = inp
    for actor in actors:
        value = actor.echo.bind(value)
        value = value.with_tensor_transport(transport) if transport else value
    with compiled(value) as running:
        assert len(running.plan.groups) == bool(transport)
        for each in awkward_values():
            assert_identical(running.execute(each).get(30), each)


def test_every_collective(actors, inp):
    order = [actors[2], actors[0], actors[1]]
    rows = [torch.arange(6.0).view(3, 2) * scale for scale in (1, 10, 100)]
    nodes = [actor.call.bind(torch.mul, inp, row) for actor, row in zip(order, rows, strict=True)]
    group = dag.Group(actors, "gloo")  # ranked unlike the nodes
    outputs = [
        dag.allreduce.bind(nodes, op=comm.ReduceOp.MAX),
        dag.allgather.bind(nodes, transport=group),
        dag.reducescatter.bind(nodes, transport=group),
        dag.broadcast.bind(nodes, root=1, transport=group),
        dag.allreduce.bind(dag.allreduce.bind(nodes)),
        nodes,
    ]
    expected = [
        [rows[2]] * 3,
        [torch.cat(rows)] * 3,
        sum(rows).chunk(3),
        [rows[1]] * 3,
        [3 * sum(rows)] * 3,
        rows,
    ]
    flat = [node for each in outputs for node in each]
    assert_close(result(flat, 1), [tensor for each in expected for tensor in each])


def test_fused_lists(actors, inp):
    xs = [actor.fill.bind(1, (2, 3), inp[0]) for actor in actors]
    ys = [actor.fill.bind(2, (), inp[1]) for actor in actors]
    with compiled([node for own in dag.allreduce.bind([xs, ys]) for node in own]) as running:
        with pytest.raises(ValueError, match="one dtype"):
            running.execute(torch.float32, torch.float16).get()
        expected = [torch.full((2, 3), 3.0), torch.tensor(6.0)] * 3
        assert_close(running.execute(torch.float32, torch.float32).get(), expected)


def test_unlike_shapes_fail_one_execution(actors, inp):
    nodes = [actor.fill.bind(1, inp[index]) for index, actor in enumerate(actors[:2])]
    with compiled(dag.allreduce.bind(nodes)) as running:
        with pytest.raises(comm.CollectiveMismatchError, match=r"\(2, 3\).*\(3, 2\)"):
            running.execute((2, 3), (3, 2)).get()
        assert running.execute((1,), (1,)).get() == [2, 2]


def test_what_a_collective_refuses_fails_one_execution(actors, inp):
    nodes = [actor.echo.bind(inp[index]) for index, actor in enumerate(actors[:2])]
    good, odd, unordered = torch.ones(2), torch.ones(3), torch.ones(2, dtype=torch.complex64)
    with compiled(dag.reducescatter.bind(nodes, op=comm.ReduceOp.MAX)) as running:
        for tensors, error, text in [
            ((odd, odd), ValueError, "2 equal parts"),
            ((unordered, unordered), (TypeError, ValueError), "complex64"),
            ((good, odd), comm.CollectiveMismatchError, "one shape and dtype"),
            ((unordered, good), comm.CollectiveMismatchError, "one shape and dtype"),
        ]:
            with pytest.raises(error, match=text):
                running.execute(*tensors).get(30)
            assert running.execute(good, 2 * good).get(30) == [2, 2]


def test_a_broadcast_follows_its_roots_shapes_and_failures(actors, inp):
    nodes = [actor.call.bind(inp[index]) for index, actor in enumerate(actors)]
    sent = [torch.rand(2, 3), torch.rand(2, 3), torch.rand(3, 2), torch.arange(6), torch.empty(0)]
    with compiled(dag.broadcast.bind(nodes, root=1)) as running:
        for tensor in sent:
            assert_identical(running.execute(int, tensor.clone, int).get(30), [tensor] * 3)
        for culprit in range(3):
            makers = [int, sent[0].clone, int]
            assert_identical(running.execute(*makers).get(30), [sent[0]] * 3)
            makers[culprit] = lambda: 1 / 0
            with pytest.raises(ZeroDivisionError):
                running.execute(*makers).get(30)


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_participants_error_fails_its_execution_alone(actors, inp, culprit):
    nodes = [a.call.bind(fail_on, 2 if i == culprit else 0, inp) for i, a in enumerate(actors)]
    with compiled(dag.allreduce.bind(nodes)[2]) as running:
        refs = [running.execute(value) for value in (1, 2, 3)]
        with pytest.raises(ZeroDivisionError, match="no good: 2") as caught:
            refs[1].get()
        assert "in fail_on" in caught.value.__notes__[0]
        assert (refs[0].get(), refs[2].get()) == (3, 9)


def test_an_error_crosses_a_tensor_edge(actors, inp):
    sent = actors[0].call.bind(fail_on, 2, inp).with_tensor_transport()
    with compiled(actors[1].echo.bind(sent)) as running:
        with pytest.raises(ZeroDivisionError):
            running.execute(2).get()
        assert running.execute(3).get() == 3


class Counted(comm.Communicator):
    """A user's backend that notes its life in a file, and leaves the work to a built-in one."""

    def __init__(self, path, rank, world_size, store):
        super().__init__(rank, world_size)
        self.path, self.inner = path, comm.init(rank=rank, world_size=world_size, store=store)
        self.allreduce, self.send, self.recv = (
            self.inner.allreduce,
            self.inner.send,
            self.inner.recv,
        )
        self.note("init")

    def destroy(self):
        self.inner.destroy()
        self.note("destroy")

    def note(self, event):
        with open(self.path, "a") as log:
            print(f"{event}-{self.rank}", file=log)


def test_a_users_group_is_made_once_and_destroyed_once(actors, inp, tmp_path):
    a, b, _ = actors
    log = tmp_path / "log"
    group = dag.Group([a, b], lambda *args: Counted(log, *args))
    sums = dag.allreduce.bind([a.fill.bind(inp), b.fill.bind(inp)], transport=group)
    with compiled(b.add.bind(sums[0].with_tensor_transport(group), sums[1])) as running:
        assert running.execute(1).get().tolist() == [4] * 4
        assert sorted(log.read_text().split()) == ["init-0", "init-1"]
    running.teardown()
    assert sorted(log.read_text().split()) == ["destroy-0", "destroy-1", "init-0", "init-1"]


def test_communication_overlaps_independent_compute(actors, inp, tmp_path):
    """b's second method waits for a to have the sum, which needs b to be sending meanwhile."""
    a, b, _ = actors
    b_computes, a_has_sum = tmp_path / "b", tmp_path / "a"
    late = a.call.bind(lambda x: eventually(b_computes.exists) and x, inp)
    sums = dag.allreduce.bind([late, b.echo.bind(inp)])
    told = a.call.bind(lambda _: a_has_sum.touch(), sums[0])
    waited = b.call.bind(lambda _: b_computes.touch() or eventually(a_has_sum.exists), inp)
    assert result([told, waited, sums[1]], torch.ones(1)) == [None, True, 2]


@settings(max_examples=12)
@given(recipe=recipes(actors=3))
def test_random_graphs_match_plain_evaluation(actors, recipe):
    inputs = [torch.arange(size) for size in (3, 100_000, 0)]
    with dag.compile(build(recipe, actors)) as running:
        refs = [running.execute(each) for each in inputs]
        assert_close([ref.get(30) for ref in refs], [evaluate(recipe, each) for each in inputs])


def test_many_executions_are_submitted_and_then_read_in_reverse(actors, inp):
    with compiled(actors[1].add.bind(actors[0].echo.bind(inp), 1)) as running:
        refs = [running.execute(np.full(20_000, index)) for index in range(100)]
        assert [ref.get()[-1] for ref in reversed(refs)] == list(range(100, 0, -1))


@pytest.mark.parametrize("index", [0, 1])
def test_submitting_more_than_the_channels_hold_drains_them(actors, inp, index):
    with compiled(actors[index].echo.bind(inp)) as running:
        values = [
            bytes([number % 256]) * (100_000 if number % 10 == 0 else 1) for number in range(5000)
        ]
        refs = [running.execute(value) for value in values]
        assert [ref.get(30) for ref in refs] == values


def test_past_the_limit_on_unread_bytes_execute_raises(actors, inp):
    def submit():
        for _ in range(1000):
            refs.append(running.execute(bytes(100_000)))

    refs = []
    with compiled(actors[0].echo.bind(inp), max_unread_bytes=1_000_000) as running:
        with pytest.raises(comm.RankwiseError, match=r"limit of 1,000,000.*max_unread_bytes"):
            submit()
        assert {len(ref.get()) for ref in refs} == {100_000}
        assert running.execute(1).get() == 1


def test_small_huge_and_small_values_reach_two_readers(actors, inp):
    made = actors[0].call.bind(bytes, inp)
    with compiled([actor.call.bind(len, made) for actor in actors[1:]]) as running:
        refs = [running.execute(size) for size in (10, 20_000_000, 10)]
        assert [ref.get() for ref in refs] == [[10] * 2, [20_000_000] * 2, [10] * 2]


@pytest.mark.parametrize("transport", ["shm", "auto"])
@pytest.mark.parametrize("other", [1, 2])
def test_two_actors_swap_large_tensors(actors, inp, transport, other):
    pair = [actors[0], actors[other]]
    made = [a.fill.bind(inp[i], (2_000_000,)) for i, a in enumerate(pair)]
    made = [node.with_tensor_transport(transport) for node in reversed(made)]
    with compiled([a.call.bind(torch.max, n) for a, n in zip(pair, made, strict=True)]) as running:
        refs = [running.execute(index, -index) for index in range(3)]
        assert [ref.get(30) for ref in refs] == [[0, 0], [-1, 1], [-2, 2]]


def test_received_arrays_can_be_kept(actors, inp):
    ask(actors[0], lambda box: box.log.clear())
    with compiled(actors[0].record.bind(inp)) as running:
        kept = [running.execute(np.full(30_000, index)).get() for index in range(50)]
    for arrays in (kept, ask(actors[0], lambda box: box.log)):
        assert [np.unique(array).tolist() for array in arrays] == [[index] for index in range(50)]


def test_get_can_time_out_and_be_called_again(actors, inp):
    with compiled(actors[1].nap.bind(inp)) as running:
        ref = running.execute(1)
        with pytest.raises(TimeoutError, match=r"call get\(\) again"):
            ref.get(timeout=0.1)
        assert ref.get() == 1


def test_the_compile_timeout_does_not_bound_a_step(on_mp, on_ray):
    """Compiling must fit the timeout, and torch's TCPStore may take 5 s to connect."""

    def check(actors):
        inp = dag.InputNode()
        slow = actors[0].call.bind(lambda x: time.sleep(12.5) or x, inp)
        sums = dag.allreduce.bind([slow, actors[1].echo.bind(inp)])
        with compiled(sums, timeout=12) as running:
            assert running.execute(torch.ones(1)).get() == [2, 2]

    # Both run at once, to share the wait, but not until Ray has started its actors.
    assert [ask(actor, Box.echo, 1) for actor in on_ray] == [1] * 3
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(check, [on_mp, on_ray]))


def test_results_can_be_read_twice_dropped_or_cancelled(actors, inp):
    async def cancel_one():
        tasks = [asyncio.ensure_future(running.execute(seconds)) for seconds in (0.1, 0.01, 0.02)]
        asyncio.get_running_loop().call_later(0.02, tasks[1].cancel)
        return await asyncio.gather(*tasks, return_exceptions=True)

    with compiled(actors[0].nap.bind(inp)) as running:
        running.execute(0.01)
        ref = running.execute(0.02)
        assert (ref.get(), ref.get()) == (0.02, 0.02)
        first, cancelled, last = asyncio.run(cancel_one())
        assert (first, type(cancelled), last) == (0.1, asyncio.CancelledError, 0.02)
        assert running.execute(0).get() == 0


def test_a_failure_that_nobody_reads_is_logged(actors, inp, caplog):
    with compiled(actors[0].call.bind(fail_on, 2, inp)) as running:
        running.execute(2)
        running.execute(1).get()
    assert "no good: 2" in caplog.text


def test_several_threads_execute(actors, inp):
    def work(start):
        refs = [running.execute(np.full(5000, start + index)) for index in range(50)]
        return [ref.get(30)[0] - start for ref in refs] + [running.execute(50).get(30)]

    with compiled(actors[1].echo.bind(actors[0].echo.bind(inp))) as running:
        with ThreadPoolExecutor(4) as threads:
            answers = list(threads.map(work, range(0, 4000, 1000)))
        assert answers == [list(range(51))] * 4


def test_two_graphs_and_ordinary_calls_share_an_actor(actors):
    def alone(box, value):
        box.inside += 1
        time.sleep(0.001)
        box.inside -= 1
        return value, box.inside

    a = actors[0]
    ask(a, setattr, "inside", 0)
    graphs = [a.with_self.bind(alone, dag.InputNode()) for _ in range(2)]
    with compiled(graphs[0]) as first, compiled(graphs[1]) as second:
        refs = [(first, second)[index % 2].execute(index) for index in range(100)]
        assert ask(a, Box.echo, "ordinary") == "ordinary"
        assert [ref.get() for ref in refs] == [(index, 0) for index in range(100)]


def test_compiling_again_and_again_leaks_nothing(actors):
    def cycle():
        inp = dag.InputNode()
        counted = a.with_self.bind(lambda box, x: box.log.append(0) or x, inp)
        result(dag.allreduce.bind([counted, b.echo.bind(inp)]), torch.ones(1_000_000))

    def measure():
        return np.array([resource_usage(), ask(a, resource_usage), ask(b, resource_usage)])

    a, b, _ = actors
    ask(a, lambda box: box.log.clear())
    for _ in range(3):
        cycle()
    before = measure()
    for _ in range(20):
        cycle()
    # Less than one of the tensors.
    eventually(lambda: (measure() - before <= [0, 0, 0, 3_000_000]).all(), 10)
    assert ask(a, lambda box: len(box.log)) == 23


def test_teardown_in_mid_write_stops_every_loop(actors, inp):
    made = [actor.fill.bind(inp, (3_000_000,)) for actor in actors]
    with compiled([*dag.allreduce.bind(made), actors[1].echo.bind(made[0])]) as running:
        refs = [running.execute(index) for index in range(10)]
        refs[0].get()
    with pytest.raises(comm.ClosedError, match="torn down"):
        refs[-1].get()
    eventually(lambda: not any(ask(actor, loops) for actor in actors), 5)


def test_a_graph_that_is_dropped_stops_its_loops(actors, inp):
    assert compiled(actors[0].echo.bind(inp)).execute(1).get() == 1
    gc.collect()
    eventually(lambda: not ask(actors[0], loops), 5)


def picture_of(actors, inp, **options):
    a, b, _ = actors
    sums = dag.allreduce.bind([a.fill.bind(inp["<a & b>"]), b.fill.bind(1)])
    with compiled(b.add.bind(sums[0].with_tensor_transport(), sums[1])) as running:
        return running.visualize(**options)


def test_visualize_as_text(actors, inp):
    text = picture_of(actors, inp)
    for part in ("Box (pid", "via ['<a & b>'] shm", "via in-process", "via communicator, group 0"):
        assert part in text
    assert text.splitlines()[-1].startswith("group 0 (auto): ")


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_visualize_as_svg(actors, inp, tmp_path):
    picture_of(actors, inp, filename=tmp_path / "graph.svg")
    text = " ".join(ElementTree.parse(tmp_path / "graph.svg").getroot().itertext())
    for part in ("Box (pid", "['<a & b>'] shm", "communicator, group 0", "group 0 (auto)"):
        assert part in text


def test_the_trace_shows_each_actors_spans(actors, inp, tmp_path):
    graph = actors[1].echo.bind(actors[0].nap.bind(inp))
    with compiled(graph, trace=tmp_path / "trace.json") as running:
        running.execute(0.05).get()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = {(e["pid"], e["name"]): e for e in events if e["ph"] == "X"}
    assert [name for _, name in spans] == [
        *("read", "compute nap", "write"),
        *("read", "compute echo", "write"),
    ]
    assert spans[0, "compute nap"]["dur"] >= 50_000
    assert spans[1, "compute echo"]["ts"] >= spans[0, "compute nap"]["ts"] + 50_000
