"""Collectives on links that are slow, lossy or cut one way, and on IPv6."""

import os
import signal
import threading
import time

import pytest
import torch

from rankwise import comm
from rankwise.comm.runtime.channels import NetworkReader, Peer, open_writer
from testkit.networks import NOTICED_SECONDS, network, timed_failure

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]
# Each rank's host. In both, some ranks exchange no data with the last one.
LAYOUTS = {"tcp": (0, 1, 2, 3), "hierarchical": (0, 0, 1, 2, 2)}
each_backend = pytest.mark.parametrize("backend", LAYOUTS)


def hosts_for(backend, **options):
    return network(max(LAYOUTS[backend]) + 1, **options)


def in_step(ranks):
    """Takes every rank to its next `yield`."""
    return [rank.answer() for rank in [rank.resume() for rank in ranks]]


def start_ranks(net, backend, work, timeout=300, **variables):
    """Forms a group with `auto`, and returns a driver of the generator `work` for each rank."""
    layout = LAYOUTS[backend]
    variables = {"MASTER_ADDR": net.hosts[0].ip, "MASTER_PORT": "29500"} | variables

    def run(rank):
        os.environ.update(variables)
        torch.set_num_threads(1)
        with comm.init(rank=rank, world_size=len(layout)) as c:
            c.watch.timeout = timeout
            yield c.backend
            yield from work(c)

    ranks = [net.hosts[host].drive(run, rank) for rank, host in enumerate(layout)]
    assert in_step(ranks) == [backend] * len(layout)
    return ranks


def draw(c, count):
    """Every rank's input, and their sum in rank order: inside each host, and then over hosts."""
    inputs = torch.randn(c.world_size, count, generator=torch.Generator().manual_seed(count))
    by_host = inputs.split(torch.tensor(LAYOUTS[c.backend]).bincount().tolist())
    return inputs, sum(map(sum, by_host))


def check_allreduce(c, count):
    inputs, total = draw(c, count)
    c.allreduce(got := inputs[c.rank].clone())
    assert got.equal(total)


def check_broadcast(c, count):
    inputs, _ = draw(c, count)
    c.broadcast(got := inputs[c.rank].clone(), c.world_size - 1)
    assert got.equal(inputs[-1])


def check_allgather(c, count):
    inputs, _ = draw(c, count // (c.world_size - 2))
    c.allgather(inputs[c.rank], got := torch.empty_like(inputs))
    assert got.equal(inputs)


def check_alltoall(c, count):
    inputs, _ = draw(c, 2 * count // c.world_size * c.world_size)
    c.alltoall(inputs[c.rank], got := torch.empty_like(inputs[0]))
    assert got.equal(inputs.chunk(c.world_size, 1)[c.rank].flatten())


def check_ring(c, count):
    inputs, _ = draw(c, count)
    sending = c.send(inputs[c.rank], (c.rank + 1) % c.world_size, async_op=True)
    assert c.recv((count,), inputs.dtype, (c.rank - 1) % c.world_size).equal(inputs[c.rank - 1])
    sending.wait()


CHECKS = [check_allreduce, check_broadcast, check_allgather, check_alltoall, check_ring]


def check_all(c):
    for count in (5, 1000, 500_000):
        for check in CHECKS:
            check(c, count)
    c.barrier()
    yield True


@each_backend
@pytest.mark.parametrize("check", CHECKS)
def test_a_slow_link_is_neither_late_nor_cut(backend, check):
    """Some host must receive 6 MB, which takes twice the timeout, and longer than a cut does."""

    def work(c):
        start = time.monotonic()
        check(c, 1_500_000)
        yield time.monotonic() - start

    with hosts_for(backend) as net:
        ranks = start_ranks(net, backend, work, timeout=3)
        net.shape(delay=0.01, rate=8e6)
        assert max(in_step(ranks)) > 5.9


@each_backend
def test_a_lossy_link_changes_no_bit_and_fails_nobody(backend):
    with hosts_for(backend) as net:
        net.shape(delay=0.001, loss=0.02)
        assert all(in_step(start_ranks(net, backend, check_all)))


@each_backend
@pytest.mark.parametrize("direction", ["in", "out"])
@pytest.mark.parametrize(("victim", "count"), [(-1, 1), (0, 1_000_000)], ids=["small", "large"])
def test_a_cut_one_way_fails_every_rank_and_the_healthy_blame_that_host(
    backend, direction, victim, count
):
    def reduce_for_ever(c):
        while True:
            c.allreduce(torch.zeros(count))
            time.sleep(0.01)

    def work(c):
        yield c.allreduce(torch.zeros(count))
        yield timed_failure(reduce_for_ever, c)

    with hosts_for(backend) as net:
        in_step(ranks := start_ranks(net, backend, work))
        for rank in ranks:
            rank.resume()
        cut_at = net.cut(net.hosts[victim], direction)
        endings = [rank.answer() for rank in ranks]
    is_cut = [host == LAYOUTS[backend][victim] for host in LAYOUTS[backend]]
    for rank, (error, failed_at) in enumerate(endings):
        assert isinstance(error, comm.PeerLostError), error
        assert is_cut[error.rank] != is_cut[rank], f"rank {rank}: {error}"
        assert failed_at - cut_at < NOTICED_SECONDS


def test_ctrl_c_ends_a_long_collective_in_which_no_wait_is_long():
    """Rank 1 only shares memory with its leader, and the signal reaches another of its threads."""

    def work(c):
        def interrupt():
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)

        values = torch.zeros(400 << 20, dtype=torch.uint8)
        c.barrier()
        if c.rank == 1:
            threading.Timer(0.3, interrupt).start()
        with pytest.raises((KeyboardInterrupt, comm.PeerLostError)) as caught:
            c.broadcast(values, 0)
        yield caught.type

    with hosts_for("hierarchical") as net:
        ranks = start_ranks(net, "hierarchical", work)
        net.shape(rate=8e8)
        assert in_step(ranks) == [comm.PeerLostError, KeyboardInterrupt, *[comm.PeerLostError] * 3]


def test_a_receiver_learns_that_a_host_has_gone_with_a_message_undelivered():
    def work(c):
        if c.rank == 0:
            c.send(torch.ones(1), 1)
        elif c.rank == 1:
            c.recv((1,), torch.float32, 0)
        yield
        if c.rank == 0:
            c.send(torch.ones(5000), 1)  # the kernel takes it at once
            c.destroy()
        yield
        yield timed_failure(c.recv, (5000,), torch.float32, 0)

    with hosts_for("tcp") as net:
        in_step(ranks := start_ranks(net, "tcp", work))
        # Rank 0's notice that it has left is small enough to pass, and its message is not.
        net.drop_large_frames(net.hosts[1])
        in_step(ranks)
        cut_at = net.cut(net.hosts[0])
        error, failed_at = next(ranks[1])
    assert (type(error), error.rank) == (comm.PeerLostError, 0)
    assert failed_at - cut_at < NOTICED_SECONDS


def test_a_channels_reader_notices_a_cut_just_after_the_handshake():
    def read(ip):
        reader = NetworkReader(Peer(1, "the writer"), ip)
        yield reader.address
        yield timed_failure(reader.recv, 2 * NOTICED_SECONDS)

    def write(address):
        yield bool(writer := open_writer(Peer(0, "the reader"), address))
        writer.close()

    with network(2) as net:
        net.shape(delay=0.4)  # so the cut comes before the writer's last acknowledgement
        reader = net.hosts[0].drive(read, net.hosts[0].ip)
        assert next(net.hosts[1].drive(write, next(reader)))
        cut_at = net.cut(net.hosts[0])
        error, failed_at = next(reader)
    assert type(error) is comm.PeerLostError
    assert failed_at - cut_at < NOTICED_SECONDS


@pytest.mark.parametrize(
    ("backend", "master", "interface"),
    [
        ("tcp", "fd77::1", ""),
        ("tcp", "[fd77::1]", "eth0"),
        ("hierarchical", "head", ""),
        ("hierarchical", "both", "eth0"),
    ],
)
def test_ranks_meet_over_ipv6_by_address_or_by_name(backend, master, interface, tmp_path):
    """The name "both" also has an IPv4 address, which these hosts can't use."""
    (names := tmp_path / "hosts").write_text("fd77::1 head both\n10.77.0.1 both\n")
    with hosts_for(backend, ipv6=True) as net:
        for host in net.hosts:
            host.run("mount", "--bind", names, "/etc/hosts")
        ranks = start_ranks(
            net, backend, check_all, MASTER_ADDR=master, GLOO_SOCKET_IFNAME=interface
        )
        assert all(in_step(ranks))
