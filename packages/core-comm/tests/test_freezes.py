"""Processes that freeze or die where no collective is waiting for them."""

import os
import signal
import subprocess
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from rankwise import comm
from rankwise.comm.runtime.rendezvous import stores
from rankwise.comm.runtime.workers import fork_supervisor
from testkit import processes
from testkit.clusters import ray_cluster
from testkit.ranks import start_ranks


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def is_supervisor(process):
    return "supervisor" in str(processes.command_line(process))


def check_that_only_the_frozen_are_killed(launcher):
    with comm.WorkerGroup(2, launcher=launcher, timeout=0.5) as group:
        slow, frozen = group.workers
        long_call = slow.execute_async(time.sleep, 10)
        with pytest.raises(comm.PeerLostError, match=r"rank 1 \(pid.* was frozen for over 0.5 s"):
            frozen.execute(freeze)
        processes.await_end([frozen.metadata.pid], 60)
        assert long_call.result() is None


def test_a_frozen_worker_is_killed_and_a_slow_one_is_not():
    check_that_only_the_frozen_are_killed("mp")


@pytest.mark.heavy
def test_so_it_is_under_ray():
    with ray_cluster({"num_cpus": 2}):
        check_that_only_the_frozen_are_killed("ray")


@pytest.mark.heavy
def test_spawn_names_a_rank_that_freezes_after_its_last_collective():
    with pytest.raises(comm.PeerLostError, match="was frozen") as caught:
        comm.spawn(lambda c: c.rank and freeze(), 2, launcher="mp", timeout=10)
    assert caught.value.rank == 1


def test_a_frozen_supervisor_holds_nothing_up():
    """It is stopped while it imports torch, before a worker's death, and before the driver's."""
    script = processes.python("""
        import os, sys
        from rankwise import comm

        group = comm.WorkerGroup(2, launcher="mp")
        print(flush=True)
        sys.stdin.readline()
        print(group.workers[0].execute_async(os._exit, 7).exception(), flush=True)
        sys.stdin.readline()
    """)

    def stop_supervisor():
        supervisor.suspend()
        processes.eventually(lambda: is_stopped(supervisor.pid))

    with processes.started(script) as driver:
        (supervisor,) = processes.eventually(
            lambda: list(filter(is_supervisor, driver.children())), 120
        )
        time.sleep(0.3)  # past the orders, which wake it too
        supervisor.suspend()
        driver.stdout.readline()
        stop_supervisor()
        print(file=driver.stdin, flush=True)
        assert "exited with status 7" in driver.stdout.readline()
        stop_supervisor()
        family = driver.children(recursive=True)
        driver.kill()
        processes.await_end(family, 60)


@pytest.fixture(scope="module")
def group():
    with comm.WorkerGroup(2, launcher="mp") as group:
        yield group


def test_a_store_whose_host_is_frozen_is_given_up(group):
    def host():
        os.kept = stores.host_store("127.0.0.1", 60)
        return os.kept.port

    worker = group.workers[0]
    store = dist.TCPStore("127.0.0.1", worker.execute(host))
    os.kill(worker.metadata.pid, signal.SIGSTOP)
    try:
        threads = psutil.Process(worker.metadata.pid).threads()
        processes.eventually(lambda: all(is_stopped(thread.id) for thread in threads))
        with pytest.raises(comm.CollectiveTimeoutError, match="the store did not answer"):
            comm.init(rank=1, world_size=2, store=store, timeout=1)
    finally:
        os.kill(worker.metadata.pid, signal.SIGCONT)


def test_a_broken_communicator_leaves_no_thread_in_gloo(group):
    """Such a thread crashes its process if it wakes while Python exits."""

    def work(c):
        if c.rank == 1:
            c._transport.backend.collective = lambda *_: freeze()
        else:
            threading.Thread(target=abort_once_frozen, args=(c,)).start()
        c.allreduce(torch.ones(1))

    def abort_once_frozen(c):
        processes.eventually(lambda: is_stopped(victim) and c._transport._executors.busy, 60)
        c.abort()

    def has_none():
        return "rankwise-collectives" not in [thread.name for thread in threading.enumerate()]

    victim = group.workers[1].metadata.pid
    ranks = start_ranks(group.workers, "gloo", work, nodes=[0, 0])
    try:
        assert isinstance(ranks[0].exception(), comm.ClosedError)
        processes.eventually(lambda: group.workers[0].execute(has_none))
    finally:
        os.kill(victim, signal.SIGCONT)


def test_a_worker_may_fork_its_own_supervisor():
    def start():
        os.forked_from = os.getpid()
        fork_supervisor(30)
        os.inner = comm.WorkerGroup(2, launcher="mp", timeout=30)
        return os.inner.execute(lambda: (os.forked_from, os.getppid(), os.getpid()))

    with comm.WorkerGroup(1, launcher="mp") as outer:
        (worker,) = outer.workers
        origins, supervisors, inner = zip(*worker.execute(start), strict=True)
        assert origins == (worker.metadata.pid,) * 2
        # Stopped, the supervisor would keep open whatever it had inherited.
        os.kill(supervisors[0], signal.SIGSTOP)
        with pytest.raises(comm.WorkerDiedError, match="signal 9"):
            worker.execute(lambda: os.kill(os.getpid(), signal.SIGKILL))
        processes.await_end([supervisors[0], *inner], 60)


def test_workers_children_go_with_a_killed_supervisor(group):
    """The last to use the group."""
    children = group.execute(lambda: subprocess.Popen(["sleep", "999"]).pid)
    psutil.Process(group.workers[0].metadata.pid).parent().kill()
    processes.await_end(children, 60)
