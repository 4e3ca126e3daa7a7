"""Collectives and graphs between hosts that share only a network, and when that is cut."""

import os
import socket
import sys
import time

import cloudpickle
import psutil
import pytest
import torch

from rankwise import comm, dag
from rankwise.comm._collectives.connect import join
from rankwise.comm.runtime.rendezvous.server import RendezvousServer
from rankwise.comm.runtime.rendezvous.stores import host_store
from rankwise.comm.runtime.threads import gather
from testkit import processes
from testkit.networks import NOTICED_SECONDS, network, timed_failure

pytestmark = pytest.mark.timeout(600)
heavy = pytest.mark.heavy
LINKS = [{"delay": 0.01, "rate": 20e6}, {"delay": 0.001, "loss": 0.02}, {}]


def exercise(c):
    """Against sums that every rank works out for itself."""
    for size in (c.world_size, c.world_size * 500_000):
        draw = torch.Generator().manual_seed(size)
        inputs = torch.randint(1000, (c.world_size, size), generator=draw).float()
        own, before, after = inputs[c.rank], c.rank - 1, c.rank + 1
        c.allreduce(got := own.clone())
        assert got.equal(inputs.sum(0))
        c.allgather(own, got := torch.empty_like(inputs))
        assert got.equal(inputs)
        c.reducescatter(own, got := torch.empty(size // c.world_size))
        assert got.equal(inputs.sum(0).chunk(c.world_size)[c.rank])
        c.broadcast(got := own.clone(), c.world_size - 1)
        assert got.equal(inputs[-1])
        c.alltoall(own, got := torch.empty(size))
        assert got.equal(inputs.chunk(c.world_size, 1)[c.rank].flatten())
        sending = c.send(own, after % c.world_size, async_op=True)
        assert c.recv((size,), own.dtype, before % c.world_size).equal(inputs[before])
        sending.wait()


def reduce_for_ever(c):
    """With large tensors, so that a cut finds bytes on their way."""
    while True:
        c.allreduce(torch.zeros(1_000_000))
        time.sleep(0.02)


def test_collectives_work_across_ray_nodes_and_name_the_rank_that_is_cut_off(tmp_path):
    def work(info):
        exercise(c := join(info))
        c.barrier()
        (tmp_path / f"{c.rank} {c.backend} {os.uname().nodename}").touch()
        reduce_for_ever(c)

    def drive():
        hosts = [{"host": f"host-{n}"} for n in (0, 1, 0)]
        with comm.WorkerGroup(3, label_selector=hosts) as group:
            server = RendezvousServer([worker.place for worker in group.workers])
            ranks = zip(group.workers, server.new_group(3), strict=True)
            yield timed_failure(gather, [w.execute_async(work, info) for w, info in ranks])

    with network(2) as net:
        net.start_ray(1, 1)
        driver = net.hosts[0].drive(drive).resume()
        processes.eventually(lambda: len(os.listdir(tmp_path)) == 3 or driver.has_answered(), 300)
        cut_at = net.cut(net.hosts[1])
        error, failed_at = driver.answer()
    ranks = {int(rank): rest for rank, *rest in map(str.split, os.listdir(tmp_path))}
    assert isinstance(error, comm.PeerLostError), error
    assert ranks.pop(error.rank) == ["hierarchical", "host-1"]
    assert list(ranks.values()) == [["hierarchical", "host-0"]] * 2
    assert failed_at - cut_at < NOTICED_SECONDS


class Worker:
    def scale(self, x, factor):
        return x * factor

    def sign(self, x):
        return os.uname().nodename, x


@heavy
@pytest.mark.parametrize(("direction", "ipv6"), [("both", False), ("in", True), ("out", False)])
def test_a_graph_works_on_poor_links_and_names_the_actor_that_is_cut_off(direction, ipv6):
    def drive():
        import ray

        ray.init()
        remote = ray.remote(Worker)
        handles = [remote.options(label_selector={"host": f"host-{n}"}).remote() for n in (1, 2)]
        a, b = map(dag.actor, handles)
        with dag.InputNode() as x:
            sums = dag.allreduce.bind([a.scale.bind(x, 1), b.scale.bind(x, 2)])
            across = a.scale.bind(sums[0], 5).with_tensor_transport()
            graph = dag.MultiOutputNode([b.sign.bind(across), a.sign.bind(sums[1])])

        def check(compiled):
            x = torch.randint(1000, (300_000,))
            (second, scaled), (first, total) = compiled.execute(x).get()
            assert (first, second) == ("host-1", "host-2")
            assert total.equal(3 * x)
            assert scaled.equal(15 * x)

        with dag.compile(graph) as compiled:
            for _ in LINKS:
                yield
                for _ in range(2):
                    check(compiled)
            yield
            failure = timed_failure(check, compiled)
        yield failure
        with dag.InputNode() as x:
            graph = a.scale.bind(x, 7)
        with dag.compile(graph) as compiled:
            yield compiled.execute(6).get()

    with network(3, ipv6) as net:
        net.start_ray(0, 1, 1)
        next(driver := net.hosts[0].drive(drive))
        for link in LINKS:
            net.shape(**link)
            next(driver)
        cut_at = net.cut(net.hosts[2], direction)
        error, failed_at = next(driver)
        assert isinstance(error, comm.PeerLostError), error
        assert "on host-2) died or can't be reached" in str(error)
        assert failed_at - cut_at < NOTICED_SECONDS
        assert next(driver) == 42


@heavy
@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
@pytest.mark.parametrize(("asked", "chosen"), [("auto", "tcp"), ("gloo", "gloo")])
def test_both_sides_of_a_cut_name_the_other_under_torchrun(tmp_path, asked, chosen, ipv6):
    def work():
        c = comm.init(asked)
        exercise(c)
        c.barrier()
        (tmp_path / f"ready-{c.rank}").touch()
        error, failed_at = timed_failure(reduce_for_ever, c)
        (tmp_path / f"rank-{c.rank}").write_text(f"{c.backend} {error.rank} {failed_at}")

    (tmp_path / "work").write_bytes(cloudpickle.dumps(work))
    (tmp_path / "work.py").write_text(
        f"import pickle; pickle.load(open({str(tmp_path / 'work')!r}, 'rb'))()"
    )
    with network(2, ipv6) as net:
        for rank, host in enumerate(net.hosts):
            flags = f"--nnodes 2 --node-rank {rank} --master-addr {net.hosts[0].ip}"
            torchrun = [sys.executable, "-m", "torch.distributed.run", *flags.split()]
            host.start(*torchrun, tmp_path / "work.py")
        processes.eventually(lambda: len(list(tmp_path.glob("ready-*"))) == 2, 300)
        cut_at = net.cut(net.hosts[1])
        for rank in range(2):
            report = tmp_path / f"rank-{rank}"
            text = processes.eventually(lambda r=report: r.exists() and r.read_text(), 100)
            backend, blamed, failed_at = text.split()
            assert (backend, int(blamed)) == (chosen, 1 - rank)
            assert float(failed_at) - cut_at < NOTICED_SECONDS


@heavy
def test_a_cut_before_a_group_forms_names_the_peer():
    def drive():
        hosts = [{"host": f"host-{n}"} for n in range(2)]
        with comm.WorkerGroup(2, label_selector=hosts) as group:
            yield
            server = RendezvousServer([worker.place for worker in group.workers])
            info = server.new_group(2, timeout=5)[0]
            yield group.workers[0].execute_async(join, info).exception()
            yield group.workers[1].execute_async(os.getpid).exception()

    with network(2) as net:
        net.start_ray(1, 1)
        next(driver := net.hosts[0].drive(drive))
        net.cut(net.hosts[1])
        assert next(driver).missing_ranks == [1]
        death = next(driver)  # once Ray gives up on the node
    assert isinstance(death, comm.PeerLostError), death
    assert "on host-1) died" in str(death)


@heavy
def test_a_silent_name_server_is_named_and_a_longer_timeout_outlasts_it():
    def drive():
        store = host_store("127.0.0.1", 60)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port))
        # As under torchrun, in a process whose lookups have not failed yet.
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", RES_OPTIONS="timeout:4 attempts:2")
        source = "from rankwise import comm; comm.init(rank=0, world_size=1, timeout={}).barrier()"
        with socket.socket(type=socket.SOCK_DGRAM) as name_server:
            name_server.bind(("127.0.0.1", 53))
            yield [processes.run(processes.python(source.format(seconds))) for seconds in (1, 30)]

    with network(1) as net:
        hasty, patient = next(net.hosts[0].drive(drive))
    assert "Or no name server answers" in hasty.stderr
    assert patient.returncode == 0, patient.stderr


@heavy
def test_a_killed_test_leaves_no_host_behind():
    with network(1):
        pass  # which skips where it must
    script = processes.python("""
        import time
        from testkit.networks import network

        with network(2) as net:
            net.hosts[1].run("sh", "-c", "setsid sleep 999 >/dev/null 2>&1 &")
            print(flush=True)
            time.sleep(999)
    """)
    interfaces = psutil.net_if_addrs()
    with processes.started(script) as test:
        test.stdout.readline()
        family = test.children(recursive=True)
        assert "sleep" in [process.name() for process in family]
        assert psutil.net_if_addrs() == interfaces
        test.kill()
        processes.await_end(family, 60)
