"""Ctrl-C between any two bytecodes: it arrives, and the object then works or refuses by name."""

import functools
import itertools
import os
import random
import signal
import time

import pytest
import torch

from rankwise import comm
from rankwise.comm.runtime.channels.base import Peer
from rankwise.comm.runtime.channels.factory import open_writer
from rankwise.comm.runtime.channels.network import NetworkReader
from rankwise.comm.runtime.workers import rpc
from testkit import processes
from testkit.interrupts import interrupt_at
from testkit.ranks import BACKENDS, on_ranks

# Until a method's first statement, an interrupt is the same as one just ahead of the call.
PROLOGUE = 10


@pytest.fixture(scope="module")
def group():
    with comm.WorkerGroup(2, launcher="mp") as group:
        yield group


def add(c, values, **options):
    values.fill_(c.rank + 1)
    return functools.partial(c.allreduce, values, **options)


def gather(c, values):
    own = torch.full((len(values) // 2,), 3.0)
    return functools.partial(c.allgather, own, values)


def add_later(c, values):
    start = add(c, values, async_op=True)
    return lambda: start().wait()


def receive(c, values):
    if c.rank == 1:
        return functools.partial(c.send, values.fill_(3), 0)
    return functools.partial(c.recv, values.shape, values.dtype, 1, lambda *_: values)


def split(c, values):
    values.fill_(3)
    return functools.partial(c.split, 0)


def destroy(c, values):
    values.fill_(3)
    return c.destroy


def sweep(c, prepare, stride):
    """Rank 0 is interrupted at one bytecode after another, each time on a new communicator."""
    for step in itertools.count(PROLOGUE, stride):
        values, was_hit = torch.zeros(40_000), torch.zeros(1)
        with c.split(0) as each:
            c.barrier()  # or rank 1 may learn of the interrupt while it is still in `split`
            each.watch.timeout = 60
            call = prepare(each, values)
            try:
                if c.rank == 0:
                    was_hit += interrupt_at(step, call)
                else:
                    call()
                each.allreduce(later := torch.full_like(values, 10.0 * (c.rank + 1)))
                assert later.eq(30).all(), step
                assert values.eq(3).all(), step
            except (comm.ClosedError, comm.PeerLostError):
                pass
        c.broadcast(was_hit, 0)
        if not was_hit:
            break
    return step


@pytest.mark.parametrize("prepare", [add, gather, add_later, receive, destroy])
def test_a_communicator_works_or_refuses(group, prepare):
    assert min(on_ranks(group.workers, "shm", sweep, prepare, 11)) > 30


@pytest.mark.heavy
@pytest.mark.timeout(900)
@pytest.mark.parametrize("prepare", [add, gather, add_later, receive, split, destroy])
@pytest.mark.parametrize("backend", BACKENDS)
def test_so_it_does_at_more_bytecodes_and_on_every_backend(group, backend, prepare):
    stride = (1 if backend == "shm" else 23) * (37 if prepare is split else 1)
    assert min(on_ranks(group.workers, backend, sweep, prepare, stride)) > 30


def test_a_second_interrupt_leaves_no_half_done_operation_unmarked(group):
    def work(c):
        def interrupt(*_):
            if is_armed:
                raise KeyboardInterrupt

        before, moments = signal.signal(signal.SIGALRM, interrupt), random.Random(0)
        for _ in range(30):
            with c.split(0) as each:
                is_armed = False
                if c.rank == 0:
                    values = torch.ones(200_000)
                    signal.setitimer(signal.ITIMER_REAL, 0.002, moments.uniform(20e-6, 200e-6))
                    while not each.watch.closed_reason:
                        try:
                            is_armed = True
                            each.allreduce(values)  # rank 1 never comes
                        except BaseException:
                            is_armed = False
                    signal.setitimer(signal.ITIMER_REAL, 0)
                    with pytest.raises(comm.ClosedError):
                        each.allreduce(values)
                c.barrier()
                with pytest.raises((comm.ClosedError, comm.PeerLostError)):
                    each.barrier()
        signal.signal(signal.SIGALRM, before)

    on_ranks(group.workers, "shm", work)


def test_a_call_reaches_every_worker_or_none(group):
    lists = group.create(list)
    for step in itertools.count(0, 3):
        call = functools.partial(group.execute, rpc.apply, lists[0]._key, list.append, step)
        was_hit = interrupt_at(step, call)
        assert group.execute(abs, -step) == [step, step]
        if not was_hit:
            break
    first, second = (each.execute(list.copy) for each in lists)
    assert first == second
    assert 1 < len(first) < step / 3


def test_a_call_says_when_it_waits_for_one_that_was_interrupted(group, caplog, monkeypatch):
    monkeypatch.setattr("rankwise.comm.runtime.workers.group._QUIET_SECONDS", 0.1)
    second = group.workers[1].metadata.pid

    def interrupt_and_stay(driver):
        if os.getpid() == second:
            time.sleep(0.5)
            os.kill(driver, signal.SIGINT)
            signal.sigtimedwait([], 2)

    with pytest.raises(KeyboardInterrupt):
        group.execute(interrupt_and_stay, os.getpid())
    assert group.execute(int) == [0, 0]
    assert "waits for rank 1 to finish the one that Ctrl-C left running" in caplog.text


def test_network_ends_that_were_never_closed_hold_no_other_up(group):
    def work():
        peer = Peer(0, "the peer")
        for _ in range(20):
            reader = NetworkReader(peer, "127.0.0.1")
            writer = open_writer(peer, reader.address)
            writer.send("word")
            assert reader.recv(30) == "word"

    group.workers[0].execute(work)


def test_an_interrupted_shutdown_still_ends_the_workers(group):
    """The last to use the group."""
    pids = [worker.metadata.pid for worker in group.workers]
    busy = group.execute_async(time.sleep, 999)
    for step in itertools.count():
        if not interrupt_at(step, group.shutdown):
            break
    assert not any(map(processes.is_running, pids))
    assert all(isinstance(future.exception(0), comm.ClosedError) for future in busy)
