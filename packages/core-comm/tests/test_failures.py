"""Every way in which a rank can fail, on every backend, with real processes."""

import concurrent.futures
import itertools
import os
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from rankwise import comm
from rankwise.comm._collectives.backends.shm.memory import bytes_needed
from rankwise.comm._collectives.control.watch import PeerExit, by_blame
from rankwise.comm.runtime.failures.deadlines import Deadline
from rankwise.comm.runtime.failures.failure import Failure
from rankwise.comm.runtime.rendezvous import handshake
from rankwise.comm.runtime.threads import gather
from testkit import processes
from testkit.processes import eventually
from testkit.ranks import BACKENDS, WITH_NCCL, on_ranks, start_ranks

WITH_SHARED_MEMORY = [name for name in WITH_NCCL if name != "tcp"]


@pytest.fixture(scope="module")
def everyone():
    """Started together, because each start imports torch."""
    with comm.WorkerGroup(20 + 26) as group:
        yield group.workers


@pytest.fixture(scope="module")
def workers(everyone):
    return everyone[:4]


@pytest.fixture(scope="module")
def victims(everyone):
    """Workers to kill."""
    return iter(everyone[20:])


@pytest.fixture(params=WITH_NCCL)
def backend(request):
    return request.param


def outcome(operation, *args, **kwargs):
    """The error that the operation raises, and when."""
    with pytest.raises(BaseException) as caught:  # noqa: PT011 (callers look at its type)
        operation(*args, **kwargs)
    return caught.value, time.monotonic()


def still_works(c):
    c.allreduce(value := torch.ones(1))
    return value.item() == c.world_size


def signal_soon(number, moment=None, seconds=0.3):
    def send():
        if moment:
            moment.write_text(str(time.monotonic()))
        os.kill(os.getpid(), number)

    threading.Timer(seconds, send).start()


@pytest.mark.parametrize("elements", [1, 3_000_000])
def test_a_rank_killed_inside_a_collective_is_named(workers, victims, backend, elements, tmp_path):
    def work(c):
        def reduce_for_ever(values):
            while True:
                c.allreduce(values)

        if c.rank == 1:
            signal_soon(signal.SIGKILL, tmp_path / "killed")
        ending = outcome(reduce_for_ever, torch.zeros(elements))
        with pytest.raises(comm.ClosedError):
            c.barrier()
        return ending

    futures = start_ranks([workers[0], next(victims), workers[1]], backend, work)
    for error, moment in (futures[0].result(), futures[2].result()):
        assert (type(error), error.rank) == (comm.PeerLostError, 1)
        assert "rank 1" in str(error)
        assert moment - float((tmp_path / "killed").read_text()) < 2


def test_a_peer_that_is_lost_with_its_last_bytes_undelivered_is_named(workers, victims):
    """As when a cut comes between a rank's word that it has finished and the end of its data."""

    def work(c):
        if c.rank == 1:
            c._transport.backend.collective = lambda *_: None  # Gloo sends nothing
            c.allreduce(torch.ones(1))
            signal_soon(signal.SIGKILL)
            time.sleep(60)
        ended = threading.Event()
        c._transport.backend.collective = lambda *_: ended.wait(60)  # nor learns of the loss
        try:
            return outcome(c.allreduce, torch.ones(1))[0]
        finally:
            ended.set()

    error = start_ranks([workers[0], next(victims)], "gloo", work, timeout=10)[0].result()
    assert (type(error), error.rank) == (comm.PeerLostError, 1)


def test_a_dead_peer_ends_a_recv_and_a_send(workers, victims, backend):
    def work(c):
        if c.rank == 2:
            signal_soon(signal.SIGKILL)
            time.sleep(60)
        if c.rank == 0:
            return outcome(c.recv, (1,), torch.float32, 2)[0]
        return outcome(c.send, torch.zeros(5_000_000), 2)[0]

    for future in start_ranks([*workers[:2], next(victims)], backend, work)[:2]:
        assert (type(future.result()), future.result().rank) == (comm.PeerLostError, 2)


def test_a_rank_that_leaves_early_is_named(workers, backend):
    errors = on_ranks(workers[:3], backend, lambda c: c.rank != 1 and outcome(c.barrier)[0])
    assert [(type(error), error.rank) for error in errors[::2]] == [(comm.PeerLostError, 1)] * 2


@pytest.mark.parametrize("how", ["leaves", "stalls"])
def test_a_split_that_fails_names_the_culprit_as_the_caller_knows_it(workers, how, tmp_path):
    """Rank 0 would be the new group's last. Rank 1 looks after rank 2 has given up and left."""

    def work(c):
        connect = c._subgroup

        def connect_in_turn(*arguments):
            (tmp_path / f"{c.rank} chose").touch()
            eventually(lambda: len(list(tmp_path.glob("* chose"))) == 3)
            if c.rank == 1 or (c.rank, how) == (0, "stalls"):
                eventually((tmp_path / f"{c.rank + 1} left").exists)
            if (c.rank, how) == (2, "stalls"):
                with mock.patch.object(handshake, "Deadline", return_value=Deadline(0.1)):
                    return connect(*arguments)
            return connect(*arguments) if c.rank else None

        c._subgroup = connect_in_turn
        error = outcome(c.split, 0, key=-c.rank)[0] if c.rank else c.split(0)
        c.destroy()
        (tmp_path / f"{c.rank} left").touch()
        return error

    for error in on_ranks(workers[:3], "shm", work)[1:]:
        if how == "leaves":
            assert (type(error), error.rank) == (comm.PeerLostError, 0)
            assert str(error).startswith("split() lost rank 0")
        else:
            assert (type(error), error.missing_ranks) == (comm.CollectiveTimeoutError, [0, 1])
            assert str(error).startswith("split() timed out on ranks 0, 1")


def test_a_rank_that_may_only_have_followed_another_is_blamed_last():
    followed, gave_up = (
        Failure.for_peers(error, 2) for error in (comm.PeerLostError("", 3), OSError())
    )
    assert by_blame({0: followed, 1: PeerExit.LEFT, 2: gave_up, 3: PeerExit.DIED}) == [3, 2, 1, 0]


def hold_up(how, seconds=2):
    if how == "late":
        time.sleep(seconds)
    else:
        me = os.getpid()
        subprocess.run(f"kill -STOP {me}; sleep {seconds}; kill -CONT {me}", shell=True)


def hold_up_until(how, *files):
    """For a minute at most."""
    exist = " && ".join(f"[ -e '{file}' ]" for file in files)
    wait = f"for _ in $(seq 1200); do {exist} && break; sleep 0.05; done"
    me = os.getpid()
    subprocess.run(
        wait if how == "late" else f"kill -STOP {me}; {wait}; kill -CONT {me}", shell=True
    )


@pytest.fixture(scope="module")
def results_after_delays(everyone):
    """By backend. All run at once, since they mostly sleep."""

    def work(c):
        if c.rank % 2:
            hold_up("late" if c.rank == 1 else "frozen")
        return still_works(c)

    futures = {
        backend: start_ranks(everyone[4 * index : 4 * index + 4], backend, work, timeout=10)
        for index, backend in enumerate(WITH_NCCL)
    }
    concurrent.futures.wait(itertools.chain(*futures.values()))
    return futures


def test_late_and_frozen_ranks_pass_within_the_timeout(results_after_delays, backend):
    assert gather(results_after_delays[backend]) == [True] * 4


def test_a_timeout_lists_exactly_the_missing_ranks(workers, backend, tmp_path):
    def work(c):
        if c.rank % 2:
            return hold_up_until(
                "late" if c.rank == 1 else "frozen", tmp_path / "0", tmp_path / "2"
            )
        error = outcome(still_works, c)[0]
        (tmp_path / str(c.rank)).touch()
        return error

    for error in on_ranks(workers, backend, work, timeout=1)[::2]:
        assert (type(error), error.missing_ranks) == (comm.CollectiveTimeoutError, [1, 3])
        assert "ranks 1, 3" in str(error)


def test_a_rank_frozen_in_mid_operation_is_the_one_missing(workers, backend, tmp_path):
    def work(c):
        def reduce_for_ever(values):
            while True:
                c.allreduce(values)

        if c.rank == 2:
            threading.Timer(0.3, hold_up_until, ["frozen", tmp_path / "0", tmp_path / "1"]).start()
        error = outcome(reduce_for_ever, torch.zeros(3_000_000))[0]
        (tmp_path / str(c.rank)).touch()
        return error

    for error in on_ranks(workers[:3], backend, work, timeout=1)[:2]:
        assert (type(error), error.missing_ranks) == (comm.CollectiveTimeoutError, [2])


def test_a_rank_that_is_ahead_blames_the_frozen_one_and_not_the_one_it_holds_up(workers, tmp_path):
    class StallsOnRanks1And2(comm.Communicator):
        def __init__(self, rank, world_size, store):
            super().__init__(rank, world_size)

        def broadcast(self, buf, root):
            if self.rank:
                hold_up_until("late" if self.rank == 1 else "frozen", tmp_path / "0")

    def work(c):
        if c.rank:
            c.watch.timeout = 60
        error = outcome(lambda: (c.broadcast(torch.ones(1), 0), c.barrier()))[0]
        (tmp_path / str(c.rank)).touch()
        return error

    error = on_ranks(workers[:3], StallsOnRanks1And2, work, timeout=2)[0]
    assert (type(error), error.missing_ranks) == (comm.CollectiveTimeoutError, [2])


@pytest.mark.parametrize(
    ("odd_call", "text"),
    [
        (lambda c, x: c.broadcast(x, 0), "broadcast(8 x float32, root=0)"),
        (lambda c, x: c.allreduce(x, op=comm.ReduceOp.MAX), "allreduce(8 x float32, op=MAX)"),
        (lambda c, x: c.allreduce(x[:0]), "allreduce(0 x float32, op=SUM)"),
        (lambda c, x: c.allreduce(x.repeat(10**5)), "allreduce(800000 x float32, op=SUM)"),
        (lambda c, x: c.allreduce(x.view(torch.int32)), "allreduce(8 x int32, op=SUM)"),
        (lambda c, x: c.barrier(), "barrier()"),
    ],
)
def test_ranks_that_disagree_all_see_both_calls(workers, backend, odd_call, text):
    def work(c):
        x = torch.ones(8)
        return outcome(odd_call if c.rank == 1 else lambda c, x: c.allreduce(x), c, x)[0], x

    for error, x in on_ranks(workers[:3], backend, work):
        assert type(error) is comm.CollectiveMismatchError
        assert "ranks 0, 2 called allreduce(8 x float32, op=SUM)" in str(error)
        assert f"rank 1 called {text}" in str(error)
        assert x.tolist() == [1] * 8


def test_a_recv_of_another_size_is_a_mismatch(workers, backend):
    def work(c):
        if c.rank == 0:
            return outcome(lambda: (c.send(torch.ones(4), 1), c.barrier()))[0]
        return outcome(c.recv, (5,), torch.float32, 0)[0]

    for error in on_ranks(workers[:2], backend, work):
        assert type(error) is comm.CollectiveMismatchError
        assert "send(4 x float32); rank 1 called recv(5 x float32)" in str(error)


def test_split_sizes_that_disagree_are_a_mismatch(workers, backend):
    def work(c):
        return outcome(c.alltoall, torch.ones(4), torch.ones(4), [1, 3], [2, 2])[0]

    errors = on_ranks(workers[:2], backend, work)
    assert [type(error) for error in errors] == [comm.CollectiveMismatchError] * 2


@pytest.mark.parametrize("backend", BACKENDS)
def test_spawn_raises_the_first_cause(backend):
    def work(c):
        if c.rank == 2:
            raise KeyError("the real cause")
        c.barrier()

    with pytest.raises(KeyError, match="the real cause") as caught:
        comm.spawn(work, 3, backend=backend)
    (note,) = caught.value.__notes__
    assert "rank 2" in note
    assert 'in work\n    raise KeyError("the real cause")' in note


@pytest.mark.parametrize("how", ["Ctrl-C", "abort"])
@pytest.mark.parametrize("wait", ["barrier", "recv"])
def test_ctrl_c_and_abort_end_a_wait(workers, backend, how, wait, tmp_path):
    def work(c):
        if c.rank == 1:
            eventually((tmp_path / "ended").exists)
            # Rank 0 did enter the first, so that may pass before its failure is reported.
            return outcome(lambda: (c.barrier(), c.barrier()))[0]
        start = time.monotonic() + 0.2
        if how == "abort":
            threading.Timer(0.2, c.abort).start()
        else:
            signal_soon(signal.SIGINT, seconds=0.2)
        error, end = outcome(c.barrier if wait == "barrier" else lambda: c.recv((), torch.int8, 1))
        (tmp_path / "ended").touch()
        return type(error), end - start

    (kind, seconds), peers_error = on_ranks(workers[:2], backend, work)
    assert kind is (comm.ClosedError if how == "abort" else KeyboardInterrupt)
    assert seconds < 1
    assert (type(peers_error), peers_error.rank) == (comm.PeerLostError, 0)


def segments(pid):
    maps = Path(f"/proc/{pid}/maps").read_text()
    return {word for word in maps.split() if "rankwise-" in word and "memfd" in word}


@pytest.mark.parametrize("backend", WITH_SHARED_MEMORY)
def test_killing_every_rank_leaves_no_shared_memory(workers, victims, backend):
    doomed = [next(victims), next(victims)]
    pids = [worker.metadata.pid for worker in doomed]
    futures = start_ranks(doomed, backend, lambda c: time.sleep(60), nodes="aa")
    names = eventually(lambda: segments(pids[1]))
    # The kernel frees memory that has no name once no process holds it.
    assert all(name.startswith("/memfd:") for name in names)
    assert not [name for name in os.listdir("/dev/shm") if "rankwise" in name]
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    assert all(isinstance(future.exception(), comm.RankwiseError) for future in futures)
    assert not names & segments(os.getpid())
    assert on_ranks(workers[:2], backend, still_works) == [True] * 2


def test_groups_leave_nothing_behind(workers, backend):
    def resources():
        me = psutil.Process()
        return me.num_fds(), me.num_threads(), len(segments(me.pid))

    on_ranks(workers[:3], backend, still_works)
    before = workers[0].execute(resources)
    for _ in range(5):
        on_ranks(workers[:3], backend, lambda c: c.barrier(async_op=True).wait())
    eventually(lambda: all(map(int.__le__, workers[0].execute(resources), before)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_group_abandoned_half_formed_does_not_spoil_the_next(workers, backend, tmp_path):
    def join(rank, timeout):
        store = dist.FileStore(str(tmp_path / "store"))
        with comm.init(backend, rank=rank, world_size=3, store=store, timeout=timeout) as c:
            return still_works(c)

    with pytest.raises(comm.CollectiveTimeoutError) as caught:
        workers[0].execute(join, 0, 0.3)
    assert caught.value.missing_ranks == [1, 2]
    futures = [workers[rank].execute_async(join, rank, 30) for rank in range(3)]
    assert [future.result() for future in futures] == [True] * 3


def test_two_groups_start_at_once(workers, backend):
    def work(c, value):
        c.allreduce(total := torch.tensor(value))
        return total.item()

    futures = start_ranks(workers[:2], backend, work, 1) + start_ranks(
        workers[2:], backend, work, 5
    )
    assert [future.result() for future in futures] == [2, 2, 10, 10]


@pytest.mark.parametrize("backend", WITH_SHARED_MEMORY)
def test_a_shortage_of_shared_memory_gives_the_size(workers, backend):
    workers[0].execute(processes.limit_file_size, 4096)
    try:
        futures = start_ranks(workers[:2], backend, still_works, nodes="aa")
        errors = [future.exception() for future in futures]
    finally:
        workers[0].execute(processes.limit_file_size)
    size = 32_768 if backend in ("gloo", "nccl") else bytes_needed(2)
    for error in errors:
        assert isinstance(error, comm.RankwiseError)
        assert f"{size:,} bytes of shared memory" in str(error)


def can_unshare():
    return processes.run(["unshare", "--map-root-user", "--uts", "--mount", "true"]).returncode == 0


@pytest.mark.skipif(not can_unshare(), reason="this machine allows no namespaces")
def test_a_bad_hostname_and_a_tiny_dev_shm_do_no_harm():
    script = processes.python(f"""
        import socket, torch
        socket.sethostname("no such host")
        from rankwise import comm
        from testkit.ranks import on_ranks

        def work(c):
            c.allreduce(values := torch.ones(5_000_000))
            return values.unique().item()

        with comm.WorkerGroup(3) as group:
            print([on_ranks(group.workers, backend, work) for backend in {BACKENDS}])
    """)
    shrink = ["sh", "-c", 'mount -t tmpfs -o size=64k none /dev/shm && exec "$@"', "-"]
    result = processes.run(["unshare", "--map-root-user", "--uts", "--mount", *shrink, *script])
    assert result.stdout == f"{[[3.0] * 3] * len(BACKENDS)}\n", result.stderr


def test_nothing_listens_beyond_loopback(workers, backend):
    def work(c):
        c.barrier()
        addresses = processes.listening_addresses([os.getpid(), driver])
        c.barrier()
        return addresses

    driver = os.getpid()
    assert on_ranks(workers[:3], backend, work) == [{"127.0.0.1"}] * 3


def test_init_from_torchruns_variables_listens_on_loopback(workers):
    def join(rank, port):
        variables = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, str(value))
            with comm.init() as c:
                return still_works(c), processes.listening_addresses([os.getpid()]) - {"127.0.0.1"}

    with socket.socket() as reserved:  # bound but not listening: only the ranks can share it
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        futures = [workers[rank].execute_async(join, rank, port) for rank in range(2)]
        assert [future.result() for future in futures] == [(True, set())] * 2


def test_ranks_that_ask_for_different_backends_are_told(workers, tmp_path):
    def join(rank):
        store = dist.FileStore(str(tmp_path / "store"))
        comm.init(BACKENDS[rank], rank=rank, world_size=2, store=store)

    for future in [workers[rank].execute_async(join, rank) for rank in range(2)]:
        with pytest.raises(comm.CollectiveMismatchError, match="same arguments"):
            future.result()
