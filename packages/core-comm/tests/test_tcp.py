"""What is particular to `tcp`: its algorithms, its few connections, and who may make one."""

import contextlib
import ctypes
import hashlib
import itertools
import os
import signal
import socket
import struct
import threading
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from rankwise import comm
from rankwise.comm import ReduceOp
from rankwise.comm._collectives import connect
from rankwise.comm._collectives.backends.native.engine import Lane
from rankwise.comm._collectives.backends.tcp import transport
from rankwise.comm._collectives.backends.tcp.notices import Position, judge_roll_call, neighbours
from rankwise.comm.runtime.rendezvous import Rendezvous
from testkit.processes import eventually
from testkit.ranks import on_ranks, start_ranks

NATIVE = ["shm", "tcp", "hierarchical"]
# On 8 ranks, these have no link to rank 0 until they need one.
FAR_FROM_0 = (3, 5)


@pytest.fixture(scope="module")
def everyone():
    with comm.WorkerGroup(8 + 4) as group:
        yield group.workers


@pytest.fixture(scope="module")
def workers(everyone):
    return everyone[:8]


@pytest.fixture(scope="module")
def victims(everyone):
    return iter(everyone[8:])


def noise(rank, count, dtype=torch.float32):
    return torch.randn(count, generator=torch.Generator().manual_seed(rank)).to(dtype)


def failure_of(operation, *args):
    with pytest.raises(comm.RankwiseError) as caught:
        operation(*args)
    return caught.value


@pytest.mark.parametrize("size", [2, 3, 5, 8])
def test_every_algorithm_gives_the_bits_of_shared_memory(workers, size):
    def work(c):
        digests = []
        # Whole tensors, parts in logarithmic rounds, parts sent directly, and several pieces.
        cases = [(n, torch.float32, ReduceOp.SUM) for n in (3, 1000, 30_001, 700_001)]
        cases += [(n, torch.bfloat16, ReduceOp.AVG) for n in (1000, 60_001, 140_001)]
        for count, dtype, op in [*cases, (40_001, torch.float64, ReduceOp.PRODUCT)]:
            total, at_root = noise(c.rank, count, dtype), noise(c.rank, count, dtype)
            part = torch.empty(count // size, dtype=dtype)
            c.reducescatter(total[: len(part) * size], part, op)
            c.allreduce(total, op=op)
            c.reduce(at_root, 1, op)
            for result in (total, at_root, part):
                digests.append(hashlib.sha1(result.view(torch.uint8).numpy()).hexdigest())
        return digests

    assert on_ranks(workers[:size], "tcp", work) == on_ranks(workers[:size], "shm", work)


@pytest.mark.parametrize("nodes", ["abcdefg", "aaabbcd", "abbbbbb"])
def test_large_tensors_on_uneven_nodes(workers, nodes):
    def work(c):
        size, count = c.world_size, 160_003
        rows = torch.stack([noise(rank, count).round() for rank in range(size)])
        c.allgather(rows[c.rank], gathered := torch.empty_like(rows))
        assert gathered.equal(rows)
        for root in range(size):
            c.broadcast(copy := rows + c.rank, root)
            assert copy.equal(rows + root)
        c.alltoall(rows + c.rank, gathered)
        assert gathered.equal(rows[c.rank] + torch.arange(size)[:, None])
        c.reduce(total := rows.repeat(2, 1), size - 1)
        assert total.equal(rows.repeat(2, 1) * (size if c.rank == size - 1 else 1))

    backend = "tcp" if len(set(nodes)) == len(nodes) else "hierarchical"
    on_ranks(workers[:7], backend, work, nodes=nodes)


def traffic(c):
    """The kernel's counts for this rank's data links: segments of data, and bytes, sent."""
    links = c._transport._service._data_links
    infos = [link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 232) for link in links]
    # `tcpi_data_segs_out`, `tcpi_bytes_sent` and `tcpi_bytes_retrans`
    counts = torch.tensor([struct.unpack_from("156xI40x2Q", info) for info in infos]).sum(0)
    return torch.stack([counts[0], counts[1] - counts[2]])


def test_a_small_call_takes_logarithmic_rounds_on_few_links(workers):
    def work(c):
        before = traffic(c)
        for _ in range(100):
            c.allreduce(torch.ones(256))
        return (traffic(c) - before)[0].item() // 100, len(c._transport._service._data_links)

    assert on_ranks(workers, "tcp", work) == [(3, 5)] * 8


@pytest.mark.parametrize("size", [3, 8])
def test_the_bytes_that_a_rank_sends_do_not_grow_with_the_ranks(workers, size):
    def work(c):
        values, sent = torch.ones(size << 17), []
        for operation in (c.allreduce, lambda x: c.broadcast(x, 0), lambda x: c.reduce(x, 0)):
            before = traffic(c)
            operation(values)
            c.barrier()
            sent.append((traffic(c) - before)[1].item() / values.nbytes)
        return sent

    for allreduce, broadcast, reduce in on_ranks(workers[:size], "tcp", work):
        assert 1 < allreduce < 2
        assert broadcast < 2
        assert reduce < 1.01


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize("counts", [(8, 20_000), (20_000, 8), (20_000, 900_000), (900_000, 8)])
def test_calls_that_would_take_different_algorithms_are_a_mismatch(workers, backend, counts):
    def work(c):
        values = torch.ones(counts[c.rank == 5])
        return failure_of(c.allreduce, values), values.unique().tolist()

    for error, values in on_ranks(workers[:7], backend, work):
        assert type(error) is comm.CollectiveMismatchError
        assert f"ranks 0, 1, 2, 3, 4, 6 called allreduce({counts[0]} x" in str(error)
        assert f"rank 5 called allreduce({counts[1]} x" in str(error)
        assert values == [1]


@pytest.mark.parametrize("counts", [(8, 3_000_000), (3_000_000, 2_000_000), (0, 100_000)])
def test_two_ranks_that_stream_different_tensors_are_a_mismatch(workers, counts):
    def work(c):
        values = torch.ones(counts[c.rank])
        return failure_of(c.allreduce, values), values.eq(1).all()

    for error, is_unchanged in on_ranks(workers[:2], "tcp", work):
        assert f"rank 1 called allreduce({counts[1]} x" in str(error)
        assert is_unchanged


def test_a_large_collective_makes_one_control_link_for_each_peer(workers):
    def work(c):
        c.allreduce(torch.ones(1_000_000))
        links = c._transport._service.gossip.links
        eventually(lambda: len(links) >= 7)
        count = len(links)
        c.barrier()
        return count

    assert on_ranks(workers, "tcp", work) == [7] * 8


@pytest.mark.parametrize("backend", ["tcp", "hierarchical"])
def test_a_death_is_known_beyond_the_neighbours_while_they_compute(
    workers, victims, backend, tmp_path
):
    def work(c):
        if c.rank == 0:
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGKILL]).start()
        if c.rank != FAR_FROM_0[0]:
            return eventually((tmp_path / "known").exists)
        error = failure_of(c.barrier)
        (tmp_path / "known").touch()
        return error

    futures = start_ranks([next(victims), *workers[1:]], backend, work)
    error = [future.result() for future in futures[1:]][FAR_FROM_0[0] - 1]
    assert (type(error), error.rank) == (comm.PeerLostError, 0)


@pytest.mark.parametrize("backend", ["tcp", "hierarchical"])
def test_a_timeout_blames_the_late_rank_and_not_those_that_it_holds_up(workers, backend, tmp_path):
    def work(c):
        if c.rank == 0:
            return eventually(lambda: len(list(tmp_path.iterdir())) == 7)
        error = failure_of(c.barrier)
        (tmp_path / str(c.rank)).touch()
        return error.missing_ranks

    assert on_ranks(workers, backend, work, timeout=2)[1:] == [[0]] * 7


def test_ranks_that_held_the_gil_meanwhile_blame_the_one_that_died(workers, victims):
    def work(c):
        if c.rank == 3:
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGKILL]).start()
        ctypes.PyDLL(None).sleep(5) if c.rank < 3 else time.sleep(60)
        return failure_of(c.barrier).rank

    futures = start_ranks([*workers[:3], next(victims)], "tcp", work)
    assert [future.result() for future in futures[:3]] == [3] * 3


@pytest.mark.parametrize("backend", NATIVE)
def test_a_rank_stuck_in_a_signal_handler_inside_a_collective_is_late(workers, backend, tmp_path):
    def work(c):
        def reduce_for_ever(values):
            while True:
                c.allreduce(values)

        def block(*_):
            eventually(lambda: len(list(tmp_path.iterdir())) == 3)

        before = signal.signal(signal.SIGALRM, block)
        if c.rank == 1:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        error = failure_of(reduce_for_ever, torch.zeros(3_000_000))
        signal.signal(signal.SIGALRM, before)
        (tmp_path / str(c.rank)).touch()
        return error

    for error in on_ranks(workers[:4], backend, work, timeout=2)[::2]:
        assert (type(error), error.missing_ranks) == (comm.CollectiveTimeoutError, [1])


def test_threads_that_want_one_link_at_once_call_once(workers):
    def work(c):
        service, far = c._transport._service, FAR_FROM_0[0]
        if c.rank == 0:
            for _ in range(2):
                service._wanted.clear()  # as the second thread finds it
                service.want(Lane.OUTGOING, far)
            c.send(torch.ones(1), far)
        elif c.rank == far:
            c.recv((1,), torch.float32, 0)
        c.allreduce(torch.ones(1_000_000))
        return service.unreachable

    assert on_ranks(workers, "tcp", work) == [{}] * 8


def test_a_forked_child_does_not_hide_its_parents_death(workers, victims):
    def work(c):
        if c.rank == 0:
            return failure_of(c.barrier)
        reading, writing = os.pipe()
        if not os.fork():
            os.setsid()  # so that it outlives the worker
            os.write(writing, str(failure_of(c.barrier)).encode())
            time.sleep(5)
            os._exit(0)
        assert b"child of rank 1" in os.read(reading, 1000)
        return os.kill(os.getpid(), signal.SIGKILL)

    futures = start_ranks([workers[0], next(victims)], "tcp", work, timeout=3)
    assert (type(futures[0].result()), futures[0].result().rank) == (comm.PeerLostError, 1)
    assert "signal 9" in str(futures[1].exception())


@pytest.mark.parametrize("backend", NATIVE)
def test_messages_outlive_their_sender(workers, backend, tmp_path):
    def work(c):
        if c.rank == 0:
            for peer in FAR_FROM_0:
                c.send(torch.arange(100), peer)
            c.destroy()
            (tmp_path / "left").touch()
        eventually((tmp_path / "left").exists)
        if c.rank in FAR_FROM_0:
            assert c.recv((100,), torch.int64, 0).equal(torch.arange(100))
            return failure_of(c.recv, (1,), torch.int64, 0).rank
        return 0

    assert on_ranks(workers, backend, work) == [0] * 8


@pytest.mark.parametrize("backend", NATIVE)
def test_messages_from_two_threads_stay_whole(workers, backend):
    def work(c):
        count = 400_000
        if c.rank == 1:
            received = [c.recv((count,), torch.float32, 0).unique().item() for _ in range(8)]
            return sorted(received)

        def send(value):
            for _ in range(4):
                c.send(torch.full((count,), value), 1)

        (other := threading.Thread(target=send, args=[1.0])).start()
        send(2.0)
        return other.join()

    assert on_ranks(workers[:2], backend, work)[1] == [1.0] * 4 + [2.0] * 4


def test_a_short_link_keeps_the_systems_congestion_control_unless_that_is_bbr(workers):
    def work(c):
        (link,) = c._transport._service._data_links
        return link.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0").decode()

    default = Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip()
    expected = "reno" if default.startswith("bbr") else default
    assert on_ranks(workers[:2], "tcp", work) == [expected] * 2


def test_only_members_can_connect(workers):
    def work(c):
        own = c._transport._endpoints[c.rank]

        def answer_to(greeting):
            with socket.create_connection((own.ip, own.port), 30) as stranger:
                stranger.sendall(greeting)
                with contextlib.suppress(ConnectionResetError):
                    return stranger.recv(100)
            return b""

        unused, used = (struct.pack("<IB", 0, lane) for lane in (Lane.INCOMING, Lane.COLLECTIVES))
        if c.rank == 1:
            others = c._transport._endpoints[0]
            assert answer_to(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n" * 2) == b""
            assert answer_to(unused + others.sign(b"call", unused)) == b""
            assert answer_to(used + own.sign(b"call", used)) == b""  # as if overheard
        with contextlib.ExitStack() as silent:
            before = psutil.Process().num_fds()
            for _ in range(300 * c.rank):
                silent.enter_context(socket.create_connection((own.ip, own.port), 30))
            c.barrier()
            if c.rank == 0:
                return c.send(torch.ones(3), 1)
            received = c.recv((3,), torch.float32, 0).tolist()
            eventually(lambda: psutil.Process().num_fds() - before < 300 + 100)
            return received

    assert on_ranks(workers[:2], "tcp", work)[1] == [1, 1, 1]


def test_a_rank_that_cannot_be_reached_is_named_with_its_address(workers):
    def work(c):
        def listen_elsewhere(ip):
            listener, endpoint = listen(ip)
            return listener, type(endpoint)(ip, closed.getsockname()[1], endpoint.secret)

        listen = transport.listen
        with socket.socket() as closed, pytest.MonkeyPatch.context() as patch:
            closed.bind(("127.0.0.1", 0))
            if c.rank == 1:
                patch.setattr(transport, "listen", listen_elsewhere)
            return failure_of(c.split, 0)

    for error in on_ranks(workers[:2], "tcp", work):
        assert (type(error), error.rank) == (comm.PeerLostError, 1)
        assert "rank 0 can't reach rank 1 at 127.0.0.1" in str(error)
        assert "firewall" in str(error)


def assert_rank_2_is_blamed_alone(workers, work, backend="tcp"):
    def work_with_short_timeout(c):
        def connect_subgroup(backend, rank, size, store, _timeout, *rest):
            return connect_group(backend, rank, size, store, 2, *rest)

        connect_group = connect._connect
        with mock.patch.object(connect, "_connect", connect_subgroup):
            return work(c)

    futures = start_ranks(workers[:4], backend, work_with_short_timeout, timeout=2)
    try:
        errors = [futures[rank].result(20) for rank in (0, 1, 3)]
    finally:
        os.kill(workers[2].metadata.pid, signal.SIGCONT)
        futures[2].exception(60)
    assert {type(error) for error in errors} == {comm.CollectiveTimeoutError}, errors
    assert [error.missing_ranks for error in errors] == [[2]] * 3, errors


@pytest.mark.parametrize("delay", [0.3, 1.7], ids=["others time out first", "rank 0 does"])
@pytest.mark.parametrize(
    "colors", [(0, 0, 1, 0), pytest.param((0, 0, 0, 0), marks=pytest.mark.heavy)]
)
def test_a_rank_that_freezes_inside_a_split_is_blamed_alone(workers, colors, delay):
    """Ranks 1 and 3 learn all the colours. Rank 0 needs a second message from rank 2 for that."""
    pid = workers[2].metadata.pid

    def work(c):
        if c.rank == 2:
            engine = c._transport.engine

            def freeze():
                eventually(lambda: (engine.position()[1] or 0) > 0.1)
                os.kill(os.getpid(), signal.SIGSTOP)

            threading.Thread(target=freeze).start()
        elif c.rank == 3:
            eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
            time.sleep(delay)
        try:
            return c.split(colors[c.rank]) and None
        except comm.RankwiseError as error:
            return error

    assert_rank_2_is_blamed_alone(workers, work)


@pytest.mark.parametrize(
    ("backend", "step"),
    [
        pytest.param(
            backend, step, marks=() if (backend, step) == ("tcp", 1) else pytest.mark.heavy
        )
        for backend, steps in (("tcp", 3), ("hierarchical", 5))
        for step in range(steps)
    ],
)
def test_so_is_one_that_freezes_at_any_step_while_a_group_forms(workers, backend, step):
    def work(c):
        def gather_and_freeze(*args, **kwargs):
            rows = gather(*args, **kwargs)
            if c.rank == 2 and next(steps) == step:
                os.kill(os.getpid(), signal.SIGSTOP)
            return rows

        gather, steps = Rendezvous.gather, itertools.count()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Rendezvous, "gather", gather_and_freeze)
            return failure_of(lambda: c.split(0).barrier())

    assert_rank_2_is_blamed_alone(workers, work, backend)


def test_neighbours_are_few_and_mutual():
    assert neighbours(0, 1) == set()
    assert neighbours(0, 8) == set(range(1, 8)) - set(FAR_FROM_0)
    assert len(neighbours(7, 1024)) == 19
    assert all(rank in neighbours(peer, 13) for rank in range(13) for peer in neighbours(rank, 13))


@pytest.mark.parametrize(
    ("answers", "verdict"),
    [
        ({1: (4, None), 2: (4, 10.0), 3: None}, ([1, 3], None)),
        ({1: (3, 10.0), 2: None}, ([2], None)),  # rank 1 is held up in the one before
        ({1: (5, None), 2: (4, 10.0)}, ([], None)),  # rank 1 has finished
        ({1: (4, 0.5), 2: None}, ([], 0.5)),
        ({1: (4, 0.5), 2: (4, None)}, ([2], None)),
    ],
)
def test_a_roll_call_blames_those_that_are_late_or_frozen(answers, verdict):
    positions = {rank: at and Position(0, False, *at) for rank, at in answers.items()}
    assert judge_roll_call(4, positions, 10.0) == verdict
