"""What happens to a graph when an actor, a node or the driver goes."""

import os
import signal
import sys
import time

import pytest
import torch

from rankwise import comm, dag
from testkit import processes
from testkit.actors import Box, ask, local_actors, loops, pid_of, ray_actors
from testkit.clusters import add_node, ray_cluster

NAMES = ["first", "second"]


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster({"resources": {"near": 9}}, by_value=sys.modules[__name__]) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def survivors(cluster):
    """They have names, so that another driver can use them."""
    return [ray_actors(1, name=n, namespace="test", resources={"near": 1})[0] for n in NAMES]


def check_death(survivor, victim, kill, seconds):
    """The victim dies in a method, while the survivor waits for it in a collective."""
    pid = pid_of(victim)
    with dag.InputNode() as inp:
        slow = victim.call.bind(lambda x: time.sleep(x) or torch.ones(1), inp)
        graph = dag.allreduce.bind([survivor.fill.bind(inp), slow])[0]
    with dag.compile(graph) as running:
        pending = [running.execute(60), running.execute(60)]
        time.sleep(0.2)
        start = time.monotonic()
        kill(pid)
        for ref in [*pending, running.execute(0)]:
            with pytest.raises(comm.PeerLostError, match=rf"Box \(pid {pid} .* died"):
                ref.get(30)
        assert time.monotonic() - start < seconds
    with dag.compile(survivor.echo.bind(dag.InputNode())) as running:
        assert running.execute(1).get() == ask(survivor, Box.echo, 1) == 1


def sigkill(pid):
    os.kill(pid, signal.SIGKILL)


def test_a_dead_local_worker_is_named():
    with local_actors(2) as actors:
        check_death(*actors, sigkill, 2)


def test_a_dead_ray_actor_is_named(survivors):
    check_death(survivors[0], ray_actors(1, resources={"near": 1})[0], sigkill, 2)


def check_freeze(survivor, victim, how, **options):
    """The survivor waits for it in a collective, after a method that is only slow."""
    pid = pid_of(victim)
    with dag.InputNode() as inp:
        slow = victim.call.bind(lambda x: time.sleep(x) or torch.ones(4), inp)
        graph = dag.allreduce.bind([survivor.fill.bind(inp), slow])[0]
    with dag.compile(graph, **options) as running:
        assert running.execute(2).get(60).tolist() == [3] * 4
        os.kill(pid, signal.SIGSTOP)
        with pytest.raises(comm.PeerLostError, match=rf"Box \(pid {pid} .* {how}") as caught:
            running.execute(0).get(90)
        assert f" {caught.value.rank}, Box (pid {pid} " in str(caught.value)
    with dag.compile(survivor.echo.bind(dag.InputNode())) as running:
        assert running.execute(1).get(60) == 1
    return pid


def test_a_frozen_ray_worker_is_killed_and_named(cluster):
    with comm.WorkerGroup(2, launcher="ray", timeout=0.5) as group:
        pid = check_freeze(*map(dag.actor, group.create(Box)), "died")
        processes.await_end([pid], 60)


@pytest.mark.heavy
@pytest.mark.parametrize("node", ["near", "distant"])
def test_a_users_frozen_ray_actor_is_named_and_left_alive(cluster, survivors, node):
    if node == "distant":
        add_node(cluster, resources={node: 1})
    (victim,) = ray_actors(1, resources={node: 1})
    with pytest.warns(UserWarning, match="did not stop"):
        pid = check_freeze(survivors[0], victim, "frozen for over 10 s", timeout=10)
    os.kill(pid, signal.SIGCONT)
    processes.eventually(lambda: not (ask(victim, loops) or ask(survivors[0], loops)), 60)


@pytest.mark.heavy
def test_a_ray_actor_that_is_only_busy_is_waited_for(survivors):
    """Its own call holds up the graph's pings."""
    with dag.compile(survivors[0].call.bind(time.sleep, dag.InputNode()), timeout=3) as running:
        busy = survivors[0]._handle.call.remote(time.sleep, 15)
        assert running.execute(16).get(90) is None
    assert busy.future().result(60) is None


def test_a_dead_nodes_actor_is_named(cluster, survivors):
    node = add_node(cluster, resources={"far": 1})
    (victim,) = ray_actors(1, resources={"far": 1})
    check_death(survivors[0], victim, lambda _: cluster.remove_node(node, allow_graceful=False), 5)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_the_drivers_end_stops_the_loops_and_spares_the_actors(
    cluster, survivors, ending, tmp_path
):
    for actor in survivors:
        ask(actor, lambda box: box.log.clear())
    script = processes.python(f"""
        import ray
        from rankwise import dag

        ray.init({cluster.address!r}, namespace="test")
        actors = [dag.actor(ray.get_actor(name)) for name in {NAMES}]
        with dag.InputNode() as inp:
            made = [actor.fill.bind(actor.record.bind(inp), (500_000,)) for actor in actors]
        with dag.compile(dag.MultiOutputNode(dag.allreduce.bind(made))) as running:
            running.execute(7).get()
            open({str(tmp_path / "running")!r}, "w").close()  # Ray writes to stdout too
            while True:
                running.execute(1).get()
    """)
    with processes.started(script) as driver:
        processes.eventually((tmp_path / "running").exists, 120)
        driver.send_signal(ending)
        processes.await_end([driver])

    processes.eventually(lambda: not any(ask(actor, loops) for actor in survivors), 5)
    assert [ask(actor, lambda box: box.log[0]) for actor in survivors] == [7, 7]
