"""The process group under Ctrl-C and suspension, and at exit."""

import contextlib
import itertools
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

from rankwise import comm
from testkit import processes
from testkit.interrupts import interrupt_at
from testkit.process_groups import meet, on_ranks, three_workers

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def workers():
    with three_workers() as workers:
        yield workers


def all_reduce(group, value):
    dist.all_reduce(tensor := torch.tensor([value]), group=group)
    return tensor.item() / 2


def bitwise(group, value):
    dist.all_reduce(tensor := torch.tensor([value]), dist.ReduceOp.BOR, group)
    return tensor.item()


def queued(group, value):
    started = dist.all_reduce(tensor := torch.tensor([value]), group=group, async_op=True)
    started.wait()
    return tensor.item() / 2


def chained(group, value):
    future = dist.barrier(group, async_op=True).get_future()
    return future.then(lambda _: all_reduce(group, value)).wait()


def exchange(group, value):
    sent = dist.isend(torch.tensor([value]), group=group, group_dst=1 - group.rank())
    dist.recv(tensor := torch.tensor([0]), group=group)
    sent.wait()
    return tensor.item()


def monitored(group, value):
    dist.monitored_barrier(group)
    return value


@contextlib.contextmanager
def two_ranks():
    """Both in this process, so that each of the many groups is quick to make."""
    world, create = dist.distributed_c10d._world, dist.Backend._plugins["RANKWISE"].creator_fn
    store, timeout = dist.HashStore(), timedelta(seconds=60)
    members = {dist.get_rank(): 0, 3: 1}  # for torch's functions, which look the group up
    with ThreadPoolExecutor(2) as pool:
        groups = list(pool.map(lambda rank: create(store, rank, 2, timeout), range(2)))
        for group in groups:
            world.pg_group_ranks[group], world.pg_map[group] = members, ("rankwise", store)
        try:
            yield *groups, pool
        finally:
            for group in groups:
                group.abort()
    for group in groups:
        group.shutdown()
        del world.pg_group_ranks[group], world.pg_map[group]


def survives_interrupt(call, step):
    """False once `step` is past the end of the call."""

    def attempt(group):
        with contextlib.suppress(comm.RankwiseError):
            assert call(group, 1) == 1

    with two_ranks() as (mine, theirs, pool):
        peer = pool.submit(attempt, theirs)
        if not interrupt_at(step, lambda: attempt(mine)):
            return False
        if mine._executor.comm.watch.broken:
            with pytest.raises(comm.ClosedError, match="KeyboardInterrupt"):
                all_reduce(mine, 2)
        else:
            # Whatever was begun goes on, and another kind of call on the group is right.
            other = all_reduce if call is exchange else exchange
            answer = pool.submit(other, theirs, 2)
            assert other(mine, 2) == answer.result() == 2
            mine.abort()
        peer.result(30)
    return True


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("call", "stride"),
    [(all_reduce, 1), (queued, 1), (chained, 1), (exchange, 7), (bitwise, 7), (monitored, 7)],
)
def test_after_ctrl_c_at_any_bytecode_a_group_works_or_refuses_by_name(workers, call, stride):
    """The longer calls are tried at every seventh bytecode, to save minutes."""

    def work(rank):
        def sweep(_):
            return next(step for step in steps if not survives_interrupt(call, step))

        steps = itertools.count(rank * stride, 3 * stride)
        with ThreadPoolExecutor(4) as pool:  # each spends most of its time asleep
            return min(pool.map(sweep, range(4)))

    assert min(on_ranks(workers, work)) > 100


@pytest.mark.parametrize("wait", ["work", "future", "recv", "monitored_barrier"])
def test_ctrl_c_ends_a_wait(workers, wait):
    def work(rank):
        if rank == 0:
            started = dist.barrier(async_op=True)
            waits = {
                "work": started.wait,
                "future": started.get_future().then(id).wait,
                "recv": lambda: dist.recv(torch.empty(1)),
                "monitored_barrier": dist.monitored_barrier,
            }
            before = signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            with pytest.raises(KeyboardInterrupt):
                waits[wait]()
            signal.signal(signal.SIGALRM, before)
            if wait == "recv":
                with pytest.raises(comm.ClosedError, match="broken by KeyboardInterrupt"):
                    dist.recv(torch.empty(1))
            dist.group.WORLD.abort()
        meet("done")

    on_ranks(workers, work)


@pytest.mark.parametrize("layout", ["shm", "hierarchical"])
def test_time_for_which_every_rank_was_suspended_counts_against_none(workers, tmp_path, layout):
    def work(rank):
        dist.barrier()
        dist.group.WORLD.set_timeout(limit := timedelta(seconds=3))
        if rank == 2:
            (tmp_path / "waiting").touch()
            while not (tmp_path / "resumed").exists():
                time.sleep(0.01)
            dist.send(torch.ones(1), 1)
        started = dist.all_reduce(total := torch.ones(1), async_op=True)
        if rank == 1:
            dist.recv(torch.empty(1))
        dist.monitored_barrier(timeout=limit)
        started.wait(limit)
        return total.item()

    def suspend():
        processes.eventually((tmp_path / "waiting").exists)
        time.sleep(0.2)
        for rank in ranks:
            rank.suspend()
        time.sleep(4)
        for rank in ranks:
            rank.resume()
        time.sleep(0.3)
        (tmp_path / "resumed").touch()

    ranks = [psutil.Process(worker.execute_async(os.getpid).result()) for worker in workers]
    (thread := threading.Thread(target=suspend)).start()
    assert on_ranks(workers, work, layout=layout) == [3] * 3
    thread.join()


def test_a_program_that_ends_amid_receives_and_callbacks_exits_cleanly(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"""
import sys, torch, torch.distributed as dist, rankwise.comm
rank = int(sys.argv[1])
dist.init_process_group("rankwise", "file://{tmp_path}/store", rank=rank, world_size=2)
listening = dist.irecv(torch.empty(1))
dist.barrier(async_op=True).get_future().then(lambda _: dist.barrier()).wait()
dist.barrier(async_op=True).get_future().then(lambda _: dist.all_reduce(torch.ones(1)))
"""
    )
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(processes.started([sys.executable, script, r])) for r in "01"]
        for rank in ranks:
            assert (rank.communicate()[1], rank.returncode) == ("", 0)
