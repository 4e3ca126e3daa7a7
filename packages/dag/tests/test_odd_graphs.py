"""Odd values and exceptions, low limits, and bound work that would not be done."""

import functools
import threading
import warnings

import numpy as np
import pytest
import torch

from rankwise import comm, dag
from testkit import processes
from testkit.actors import Box, ask, local_actors, loops
from testkit.processes import eventually
from testkit.values import (
    Quit,
    Touchy,
    Unloadable,
    Unpicklable,
    assert_identical,
    freed,
    nested,
    odd_tensors,
    throw,
)

KINDS = [ValueError, StopIteration, SystemExit, KeyboardInterrupt, GeneratorExit, Quit]


def logged(method):
    @functools.wraps(method)
    def wrapper(*args):
        return method(*args)

    return wrapper


class OddBox(Box):
    async def call_later(self, function, *args):
        return function(*args)

    @logged
    async def decorated(self, value):
        self.log.append(value)

    def stream(self, value):
        yield value


@pytest.fixture(scope="module")
def actors():
    with local_actors(2, OddBox) as actors:
        yield actors


@pytest.fixture
def inp():
    return dag.InputNode()


def fails_alone(running, *args, match="on purpose"):
    with pytest.raises(Exception, match=match):
        running.execute(*args).get(30)
    assert running.execute(*[lambda: torch.ones(1)] * len(args)).get(30) is not None


@pytest.mark.parametrize("way", ["to the driver", "channel", "communicator"])
def test_a_value_that_cannot_travel_fails_one_execution(actors, inp, way):
    node = actors[0].call.bind(inp)
    if way != "to the driver":
        node = actors[1].echo.bind(node if way == "channel" else node.with_tensor_transport())
    with dag.compile(node) as running:
        for kind in KINDS:
            for cls in (Unpicklable, Unloadable):
                fails_alone(running, functools.partial(cls, kind))
                fails_alone(running, cls(kind))  # as the argument
        fails_alone(running, threading.Lock, match="pickle")
        fails_alone(running, lambda: nested(100_000), match="recursion")
        fails_alone(running, lambda: freed(torch.ones(100_000)[50_000:]), match="freed")
        fails_alone(running, lambda: [freed(torch.ones(300, 300).T)], match="freed")


@pytest.mark.filterwarnings("ignore:.*(beta state|deprecated|invariant)")
@pytest.mark.parametrize("transport", ["shm", "auto"])
def test_odd_values_arrive_as_they_were(actors, inp, transport):
    sent = actors[0].echo.bind(inp).with_tensor_transport(transport)
    arrays = [
        np.array([{}, None], dtype=object),
        np.array(["2020-01-01"], dtype="datetime64[D]"),
        np.ones(2, dtype=[("a", ">i4"), ("b", "U2")]),
        np.broadcast_to(np.ones(1), (2, 3)),
        np.empty((0, 2)),
    ]
    with dag.compile(actors[1].echo.bind(sent)) as running:
        for value in [*odd_tensors(), *arrays, 10**5000, nested(100)]:
            assert_identical(running.execute(value).get(30), value)
        assert type(running.execute(Touchy()).get(30)).__name__ == "Touchy"
        assert type(running.execute(StopIteration(1)).get(30)) is StopIteration


@pytest.mark.parametrize("method", ["call", "call_later"])
def test_any_exception_fails_one_execution(actors, inp, method):
    def raise_odd(name, kind):
        raise type("Odd", (Exception,), {name: lambda *_: throw(kind)})("odd")

    with dag.compile(actors[1].echo.bind(getattr(actors[0], method).bind(inp))) as running:
        for kind in KINDS:
            fails_alone(running, functools.partial(throw, kind), match="on purpose|StopIteration")
            for name in ("__str__", "__reduce__", "__bool__", "__eq__"):
                ref = running.execute(functools.partial(raise_odd, name, kind))
                with pytest.raises(BaseException) as caught:  # noqa: PT011 (`match` calls `str`)
                    ref.get(30)
                assert isinstance(caught.value, Exception)
                assert "Odd" in caught.value.__notes__[0]
        with pytest.raises(KeyError) as caught:
            running.execute(lambda: {}["\udc80", 10**5000]).get(30)
        assert caught.value.args == (("\udc80", 10**5000),)


def test_several_returns_of_an_odd_kind_fail_one_execution(actors, inp):
    class Odd(list):
        def __iter__(self):
            throw(SystemExit)

    first, _ = actors[0].call.options(num_returns=2).bind(inp)
    with dag.compile(first) as running:
        with pytest.raises(comm.RankwiseError, match="on purpose"):
            running.execute(Odd).get(30)
        assert running.execute(lambda: (1, 2)).get(30) == 1


def test_an_odd_tensor_on_one_rank_of_a_collective_fails_one_execution(actors, inp):
    class Stubborn(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            throw(SystemExit)

    sums = dag.allreduce.bind([actor.call.bind(inp[i]) for i, actor in enumerate(actors)])
    with dag.compile(dag.MultiOutputNode(sums)) as running:
        for make, text in [
            (lambda: torch.ones(1).to_sparse(), "dense"),
            (lambda: torch.ones(1, device="meta"), "dense"),
            (lambda: torch.nested.nested_tensor([torch.ones(1)]), "nested"),
            (lambda: freed(torch.ones(1)), "freed"),
            (lambda: torch.ones(1).as_subclass(Stubborn), "on purpose"),
            (Touchy, "needs tensors"),
        ]:
            fails_alone(running, make, lambda: torch.ones(1), match=text)


def test_odd_constants(actors, inp):
    circular = []
    circular.append(circular)
    with dag.compile(actors[0].call.bind(lambda x, c: c[0] is c, inp, circular)) as running:
        assert running.execute(0).get(30)
    for constant, text in [
        (nested(100_000), "recursion"),
        (Unpicklable(SystemExit), "on purpose"),
        (Unloadable(SystemExit), "on purpose"),
    ]:
        with pytest.raises(Exception, match=text):
            dag.compile(actors[1].add.bind(actors[0].echo.bind(dag.InputNode()), constant))
    eventually(lambda: not any(ask(actor, loops) for actor in actors), 10)
    with pytest.raises(ValueError, match="contains itself"):
        actors[0].echo.bind(circular.append(inp) or circular)


def test_a_value_for_which_there_is_no_shared_memory_fails_one_execution(actors, inp):
    with dag.compile(actors[0].call.bind(inp)) as running:
        ask(actors[0], lambda _: processes.limit_file_size(10**6))
        try:
            fails_alone(running, lambda: bytes(10**7), match="shared memory")
        finally:
            ask(actors[0], lambda _: processes.limit_file_size())


@pytest.mark.parametrize("large", [0, 1])
def test_an_input_for_which_there_is_no_shared_memory_keeps_the_actors_in_step(actors, inp, large):
    graph = dag.MultiOutputNode([actor.echo.bind(inp[i]) for i, actor in enumerate(actors)])
    with dag.compile(graph) as running:
        processes.limit_file_size(10**7)
        try:
            with pytest.raises(comm.RankwiseError, match="shared memory"):
                running.execute(*[bytes(2 * 10**7 * (i == large)) for i in range(2)])
            assert running.execute(1, 2).get(30) == [1, 2]
        finally:
            processes.limit_file_size()


@pytest.mark.heavy
@pytest.mark.parametrize("is_remote", [False, True])
def test_large_graphs_under_a_low_soft_and_then_a_low_hard_limit(is_remote):
    script = processes.python(f"""
        import os, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 16_000))
        from rankwise import comm, dag
        from testkit.actors import ask, local_actors, loops
        from testkit.processes import eventually

        def deep(count):
            node = dag.InputNode()
            for index in range(count):
                node = actors[index % 2].add.bind(node, 1)
            return node

        def wide(count):
            inp = dag.InputNode()
            return dag.MultiOutputNode([actors[1].add.bind(inp, 1) for _ in range(count)])

        def run(graph):
            with dag.compile(graph) as running:
                return running.execute(0).get(60)

        def lower(*_):
            resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))

        with local_actors(2) as actors:
            if {is_remote}:
                os.environ["RANKWISE_NODE_ID"] = "near"
                ask(actors[0], lambda _: os.environ.update(RANKWISE_NODE_ID="near"))
                ask(actors[1], lambda _: os.environ.update(RANKWISE_NODE_ID="far"))
            assert run(deep(1200)) == 1200
            assert run(wide(600)) == [1] * 600
            for who, lower_limit in ("rank 1", lambda: ask(actors[1], lower)), ("driver", lower):
                lower_limit()
                try:
                    run(wide(600))
                except comm.RankwiseError as error:
                    assert who in str(error) and "ulimit -n" in str(error), error
                    print("refused")
                eventually(lambda: not any(ask(actor, loops) for actor in actors))
                assert run(deep(4)) == 4
    """)
    ran = processes.run(script)
    assert (ran.returncode, ran.stdout) == (0, "refused\n" * 2), ran.stderr


def test_calls_that_nothing_connects_to_the_graph_are_named(actors):
    a, b = actors
    a.nap.bind(0)
    with dag.InputNode() as inp:
        graph = a.add.bind(inp, a.echo.bind(1))
        dag.allreduce.bind([a.fill.bind(1), b.fill.bind(2)])
    b.record.bind("last")
    for _ in range(2):
        with pytest.warns(UserWarning, match="5 bound call.* never run") as caught:
            dag.plan(graph)
    assert caught[0].filename == __file__
    for name in ("nap on <object on rank 0", "fill on", "allreduce on", "record on"):
        assert name in str(caught[0].message)


def test_the_calls_of_other_graphs_cause_no_warning(actors):
    a, b = actors
    graphs = [b.add.bind(a.echo.bind(1), dag.InputNode()) for _ in range(2)]
    graphs.append(dag.MultiOutputNode([a.echo.bind(2)]))
    with warnings.catch_warnings(action="error"):
        for graph in graphs:
            dag.plan(graph)
        for graph in [a.echo.bind(3), b.echo.bind(a.echo.bind(4))]:
            dag.plan(graph)


def test_a_generator_that_nothing_iterates_is_named(actors, inp):
    actors[0].stream.bind(inp)
    with pytest.warns(UserWarning, match="body of stream on rank 0.* will never run"):
        dag.plan(actors[0].echo.bind(inp))


def test_a_decorated_async_method_is_awaited(actors, inp):
    actors[0].decorated.bind(inp)
    with dag.compile(actors[0].with_self.bind(lambda box, _: box.log[-1:], inp)) as running:
        assert running.execute("ran").get(30) == ["ran"]


def test_teardown_logs_what_it_abandons_and_the_failures_that_nobody_read(
    actors, inp, caplog, tmp_path
):
    def linger():
        (tmp_path / "begun").touch()
        eventually(lambda: not (tmp_path / "begun").exists())

    running = dag.compile(actors[0].call.bind(inp))
    running.execute(lambda: throw(ValueError))
    running.execute(linger)
    running.execute(int)
    eventually((tmp_path / "begun").exists)
    with pytest.warns(UserWarning, match="did not stop"):
        running.teardown(0)
    (tmp_path / "begun").unlink()
    assert "2 execution(s) under way" in caplog.text
    assert "ValueError: on purpose" in caplog.text


def test_a_failure_that_is_dropped_after_teardown_is_logged(actors, inp, caplog):
    with dag.compile(actors[0].call.bind(inp)) as running:
        ref = running.execute(lambda: throw(KeyError))
        running.execute(int).get(30)
    assert "KeyError" not in caplog.text
    del running, ref
    eventually(lambda: "KeyError" in caplog.text)
    assert "under way" not in caplog.text
