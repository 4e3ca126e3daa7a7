"""Results that pile up between nodes, and processes that run out of memory."""

import contextlib
import os
import resource

import psutil
import pytest
import torch

from rankwise import dag
from testkit.actors import actors_on_two_nodes, ask
from testkit.processes import eventually

MIB = 2**20


@pytest.fixture(scope="module")
def actors():
    with actors_on_two_nodes(3) as actors:
        yield actors


@contextlib.contextmanager
def room_for(pid, size):
    """The process may map only this much more."""
    before = resource.prlimit(pid, resource.RLIMIT_AS)
    limit = psutil.Process(pid).memory_info().vms + size
    resource.prlimit(pid, resource.RLIMIT_AS, (limit, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_AS, before)


def ends_after(collective, actors):
    """Each actor fills a tensor from its own argument, and returns its result's two ends."""

    def fill(count_and_value):
        return torch.empty(count_and_value[0]).fill_(count_and_value[1])

    def ends(tensor):
        return tensor[0].item(), tensor[-1].item()

    with dag.InputNode() as inp:
        results = collective([actor.call.bind(fill, inp[i]) for i, actor in enumerate(actors)])
        pairs = zip(actors, results, strict=True)
        return dag.compile(dag.MultiOutputNode([actor.call.bind(ends, x) for actor, x in pairs]))


def test_a_rank_with_no_room_to_reorder_an_allgather_stays_in_step(actors):
    group, pid = dag.Group(actors[:2], "shm"), ask(actors[1], lambda _: os.getpid())

    def reversed_allgather(nodes):
        return dag.allgather.bind(nodes[::-1], transport=group)[::-1]

    with ends_after(reversed_allgather, actors[:2]) as running:
        running.execute((MIB, 0), (MIB, 0)).get(30)
        # For its 128 MiB and the 256 gathered, but not for a copy of those.
        with room_for(pid, 512 * MIB), pytest.raises(RuntimeError, match="allocate"):
            running.execute((32 * MIB, 0), (32 * MIB, 0)).get(30)
        for n in range(4):
            assert running.execute((2, n), (2, -n)).get(30) == [(-n, n)] * 2


def test_a_broadcast_too_large_for_a_receiver_fails_alone(actors):
    pid = ask(actors[1], lambda _: os.getpid())
    with ends_after(dag.broadcast.bind, actors[:2]) as running:
        assert running.execute((2, 1), (1, 0)).get(30) == [(1, 1)] * 2
        with room_for(pid, 128 * MIB):
            with pytest.raises(RuntimeError, match="allocate"):
                running.execute((64 * MIB, 2), (1, 0)).get(30)
            assert running.execute((2, 3), (1, 0)).get(30) == [(3, 3)] * 2


def test_a_far_actor_goes_on_while_its_results_are_unread(actors):
    def produce(box, number):
        box.log.append(number)
        return bytes(MIB)

    with dag.compile(actors[2].with_self.bind(produce, dag.InputNode())) as running:
        refs = [running.execute(number) for number in range(100)]
        eventually(lambda: ask(actors[2], lambda box: len(box.log)) == 100)
        assert [len(ref.get(30)) for ref in refs] == [MIB] * 100


def test_a_far_result_survives_a_memory_error_in_the_driver(actors):
    def produce(count):
        return torch.ones(3), torch.ones(count)

    with dag.compile(actors[2].call.bind(produce, dag.InputNode())) as running:
        running.execute(1).get(30)
        ref, (reader,) = running.execute(64 * MIB), running._monitor.readers
        assert reader._socket.poll(60_000)  # ZeroMQ would abort if it ran out of memory itself
        with room_for(os.getpid(), 128 * MIB), pytest.raises(MemoryError):
            ref.get(30)
        assert [len(tensor) for tensor in ref.get(30)] == [3, 64 * MIB]
        assert len(running.execute(5).get(30)[1]) == 5
