"""Interrupts, at every bytecode in turn and from real signals, and a suspended job."""

import asyncio
import contextlib
import gc
import itertools
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from rankwise import comm, dag
from testkit import processes
from testkit.actors import actors_on_two_nodes, ask, loops
from testkit.interrupts import interrupt_at
from testkit.processes import eventually
from testkit.signals import alarm

# Elements of int64: too many for a ring, and too few for torch to start its threads.
LARGE = 32_767


@pytest.fixture(scope="module")
def actors():
    with actors_on_two_nodes(3) as actors:
        yield actors


@pytest.fixture(params=["shm", "zmq"])
def pair(request, actors):
    pair = [actors[0], actors[1 if request.param == "shm" else 2]]
    assert dag.plan(graph_of(pair))._edges[1].transport == request.param
    for actor in pair:
        ask(actor, lambda box: box.log.clear())
    return pair


def note(box, tensor):
    first = int(tensor[0])
    box.log.append(first if (tensor == first).all() else "torn")
    return tensor


def graph_of(pair):
    with dag.InputNode() as inp:
        noted = [actor.with_self.bind(note, inp[index]) for index, actor in enumerate(pair)]
        return dag.MultiOutputNode([*noted, pair[0].add.bind(*noted)])


def start(running, number, size=1):
    return running.execute(torch.full((size,), number), torch.full((size,), number))


def check(values, number, size=1):
    for value, expected in zip(values, [number, number, 2 * number], strict=True):
        assert torch.equal(value, torch.full((size,), expected))


@pytest.fixture(params=[29, pytest.param(1, marks=pytest.mark.heavy)])
def every_step(request):
    """Runs `attempt(step)` until the interrupt comes too late. Only the heavy run skips none."""

    def run(attempt):
        assert len(list(itertools.takewhile(attempt, itertools.count(0, request.param)))) > 3

    return run


def from_another_thread(function, *args):
    """It would wait for good for a lock that an interrupt left held."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result(60)


@pytest.mark.parametrize("size", [1, LARGE])
def test_an_interrupted_execute_runs_on_all_actors_or_on_none(pair, size, every_step):
    def attempt(step):
        given = torch.full((size,), -step)
        landed = interrupt_at(step, lambda: running.execute(given, given))
        given[-1] = 1  # which an input that is sent late must not show
        check(from_another_thread(start, running, step, size).get(30), step, size)
        (interrupted if landed else finished).append(step)
        return landed

    interrupted, finished = [], []
    with dag.compile(graph_of(pair)) as running:
        every_step(attempt)
        # Only the last few bytecodes come after the send, and a stride can skip them.
        all(map(attempt, range(interrupted[-1] + 1, finished[0])))
    first, second = (ask(actor, lambda box: box.log) for actor in pair)
    assert first == second
    assert len(set(first)) >= len(first) - 1  # 0 is also -0
    assert "torn" not in first
    assert len(finished) < sum(number < 0 for number in first) < max(first)


@pytest.mark.parametrize("size", [1, LARGE])
def test_an_interrupted_get_loses_no_result(pair, size, every_step):
    def attempt(step):
        refs = [start(running, 2 * step, size), start(running, 2 * step + 1)]
        # With the results there, each attempt takes the same steps.
        while ask(pair[0], lambda box: box.log[-1:]) != [2 * step + 1]:
            pass
        landed = interrupt_at(step, refs[1].get)
        check(from_another_thread(refs[1].get, 30), 2 * step + 1)
        check(refs[0].get(30), 2 * step, size)
        return landed

    with dag.compile(graph_of(pair)) as running:
        every_step(attempt)


def test_an_interrupt_while_the_channels_are_full_or_grow(actors, every_step):
    """Each message outgrows the spill ring, or finds the one before still in it."""

    def attempt(step):
        with dag.compile(actors[0].echo.bind(dag.InputNode())) as running:
            refs = [running.execute(b"a" * 300_000)]

            def go_on():
                refs.append(running.execute(b"b" * 300_000))
                refs.append(running.execute(b"c" * 400_000))
                refs[-1].get()

            landed = interrupt_at(step, go_on)
            assert running.execute(b"d" * 500_000).get(30) == b"d" * 500_000
            expected = [b"a" * 300_000, b"b" * 300_000, b"c" * 400_000]
            assert [ref.get(30) for ref in refs] == expected[: len(refs)]
        return landed

    every_step(attempt)


def test_an_interrupt_while_an_error_is_read_or_dropped(actors, every_step):
    def attempt(step):
        refs = [running.execute(0) for _ in range(2)]

        def read_one_and_drop_one():
            with contextlib.suppress(ZeroDivisionError):
                refs[-1].get()
            del refs[0]

        landed = interrupt_at(step, read_one_and_drop_one)
        with pytest.raises(ZeroDivisionError):
            refs[-1].get(30)
        assert running.execute(1).get(30) == 1
        return landed

    with dag.compile(actors[0].call.bind(lambda x: 1 / x, dag.InputNode())) as running:
        every_step(attempt)


def test_an_interrupted_await_loses_no_result(pair):
    async def attempt(step):
        ref = start(running, step)
        landed = interrupt_at(step, lambda: next(ref.__await__(), None))
        check(await asyncio.wait_for(ref, 30), step)
        return landed

    with dag.compile(graph_of(pair)) as running:
        # It is short, so none is skipped.
        assert next(step for step in itertools.count() if not asyncio.run(attempt(step))) > 50


def assert_nothing_is_left(actors):
    eventually(lambda: not loops(None) and not any(ask(actor, loops) for actor in actors), 10)


def test_an_interrupted_compile_leaves_nothing_running(pair, every_step):
    def attempt(step):
        landed = interrupt_at(step, lambda: dag.compile(graph))
        assert_nothing_is_left(pair)
        return landed

    graph = graph_of(pair)
    every_step(attempt)
    with dag.compile(graph) as running:
        check(start(running, 1).get(30), 1)


def test_an_interrupted_teardown_can_be_finished(pair, every_step, tmp_path):
    def attempt(step):
        trace = tmp_path / f"{step}.json"
        running = dag.compile(graph_of(pair), trace=trace)
        check(start(running, step).get(30), step)
        landed = interrupt_at(step, running.teardown)
        with contextlib.suppress(comm.ClosedError):
            check(start(running, step).get(30), step)
        running.teardown()
        assert "compute add" in trace.read_text()
        assert_nothing_is_left(pair)
        return landed

    every_step(attempt)


@pytest.mark.parametrize("is_torn_down", [False, True])
def test_no_finaliser_can_swallow_an_interrupt(pair, is_torn_down):
    def drop():
        held.clear()

    held = [dag.compile(graph_of(pair))]
    held += [start(held[0], number) for number in range(2)]
    held[-1].get(30)
    if is_torn_down:
        held[0].teardown()
    # Only the few bytecodes of `drop` itself run.
    assert not interrupt_at(15, drop)
    gc.collect()
    assert_nothing_is_left(pair)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError, SystemExit])
def test_real_signals_beside_another_thread(pair, kind):
    def throw(*_):
        raise kind("from the handler")

    def work():
        for number in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            check(start(running, number).get(30), number)

    def loop_until_interrupted():
        for number in numbers:
            size = moments.choice([1, 1, LARGE])
            refs[number, size] = start(running, number, size)
            refs[number, size].get()

    done, numbers, moments = threading.Event(), itertools.count(), random.Random(0)
    gc.collect()  # other tests' garbage may have finalisers
    with dag.compile(graph_of(pair)) as running, ThreadPoolExecutor(1) as thread:
        other = thread.submit(work)
        try:
            for _ in range(15):
                refs = {}
                with (
                    pytest.raises(kind, match="from the handler"),
                    alarm(moments.uniform(0.001, 0.02), throw),
                ):
                    loop_until_interrupted()
                for (number, size), ref in refs.items():
                    check(ref.get(30), number, size)
        finally:
            done.set()
        other.result(30)
    assert ask(pair[0], lambda box: box.log) == ask(pair[1], lambda box: box.log)


@pytest.mark.parametrize("is_bytes", [False, True])
def test_ctrl_c_in_a_blocked_execute_withdraws_it(pair, is_bytes, tmp_path):
    def fill_up():
        for number in itertools.count():
            tensor = torch.full((LARGE,), number)
            refs.append(running.execute(tensor.numpy().tobytes() if is_bytes else tensor))

    def hold(value):
        eventually(gate.exists)
        if isinstance(value, bytes):
            return torch.frombuffer(bytearray(value), dtype=torch.int64)
        return value

    refs, gate = [], tmp_path / "open"
    with dag.InputNode() as inp:
        held = pair[1].call.bind(hold, inp)
    with dag.compile(pair[1].with_self.bind(note, held)) as running:
        with pytest.raises(KeyboardInterrupt), alarm(1.0, signal.default_int_handler):
            fill_up()
        time.sleep(0.5)
        gate.touch()
        assert running.execute(torch.tensor([-1])).get(30) == -1
    assert ask(pair[1], lambda box: box.log) == [*range(len(refs)), -1]


def test_a_signal_handler_may_tear_the_graph_down(pair):
    running = dag.compile(pair[1].nap.bind(dag.InputNode()))
    ref = running.execute(1)
    with (
        pytest.raises(comm.ClosedError, match="torn down"),
        alarm(0.05, lambda *_: running.teardown()),
    ):
        ref.get(30)
    assert_nothing_is_left(pair)


def test_a_signal_handler_that_reads_inside_a_get_is_refused(pair):
    with dag.compile(pair[1].nap.bind(dag.InputNode())) as running:
        ref = running.execute(1)
        with (
            pytest.raises(comm.RankwiseError, match="signal handler"),
            alarm(0.05, lambda *_: ref.get()),
        ):
            ref.get()
        assert ref.get(30) == 1


@pytest.mark.heavy
def test_the_time_for_which_the_job_is_suspended_does_not_count():
    script = processes.python("""
        import sys, time, warnings
        from rankwise import comm, dag
        from testkit.actors import Box

        def work(*_):
            print("working", flush=True)
            for _ in range(100):
                time.sleep(0.01)
            return 7

        warnings.simplefilter("error")
        with comm.WorkerGroup(1) as group:
            (handle,) = group.create(Box)
            handle.execute_async(work)
            running = dag.compile(dag.actor(handle).call.bind(work, dag.InputNode()), timeout=4)
            assert running.execute(0).get(4) == 7
            running.execute(0)
            time.sleep(0.2)
            running.teardown(4)
    """)
    with processes.started(script) as driver:
        for _ in range(3):
            assert driver.stdout.readline() == "working\n", driver.stderr.read()
            time.sleep(0.4)
            job = [driver, *driver.children(True)]
            for act, seconds in ((psutil.Process.suspend, 4.5), (psutil.Process.resume, 0)):
                for process in job:
                    act(process)
                time.sleep(seconds)
        assert driver.wait(60) == 0, driver.stderr.read()
