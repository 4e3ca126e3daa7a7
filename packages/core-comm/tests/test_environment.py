"""Unusual processes, odd values and exceptions, and addresses that a peer made up."""

import contextlib
import dataclasses
import errno
import os
import resource
import subprocess
import sys
import threading

import pytest
import torch

from rankwise import comm
from rankwise.comm.runtime.channels.base import Peer
from rankwise.comm.runtime.channels.factory import open_writer
from rankwise.comm.runtime.channels.network import NetworkAddress
from rankwise.comm.runtime.platform.shared_memory import Segment, SegmentAddress, _memfd_create
from rankwise.comm.runtime.workers.ray.ray_runtime import private_cluster
from testkit import processes
from testkit.ranks import BACKENDS, on_ranks, start_ranks


@pytest.fixture(scope="module")
def group():
    with comm.WorkerGroup(2, launcher="mp") as group:
        yield group


def test_a_job_runs_without_streams_and_with_few_descriptors(tmp_path):
    script = processes.python(f"""
        import ctypes, resource, torch
        resource.setrlimit(resource.RLIMIT_NOFILE, (16, 2048))
        from rankwise import comm

        def work(c):
            for _ in range(20):
                for stream in (1, 2):
                    ctypes.CDLL(None).dprintf(stream, b"a native library logs a line")
                c.allreduce(x := torch.ones(1))
            return x.item(), resource.getrlimit(resource.RLIMIT_NOFILE)[0]

        results = comm.spawn(work, 2, backend="gloo")
        open({str(tmp_path / "results")!r}, "w").write(repr(results))
    """)
    subprocess.run(["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", *script], timeout=150)
    assert (tmp_path / "results").read_text() == repr([(2.0, 2048)] * 2)


def test_a_deleted_working_directory_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    with pytest.raises(comm.RankwiseError, match="working directory that was deleted"):
        comm.WorkerGroup(1, launcher="mp")


@contextlib.contextmanager
def descriptors_left(count):
    """Under a hard limit too, without lowering it for good."""
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as taken:
        before = resource.getrlimit(resource.RLIMIT_NOFILE)
        patch.setattr("rankwise.comm.runtime.platform.limits._WANTED_DESCRIPTORS", 0)
        taken.callback(resource.setrlimit, resource.RLIMIT_NOFILE, before)
        limit = max(map(int, os.listdir("/proc/self/fd"))) + 1 + count
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
        files = []
        with contextlib.suppress(OSError):
            while True:
                files.append(taken.enter_context(open(os.devnull)))
        for file in files[:count]:
            file.close()
        yield


@pytest.mark.parametrize("left", [0, 1, 3])
def test_a_group_names_a_lack_of_descriptors(left):
    with descriptors_left(left), pytest.raises(comm.RankwiseError, match="ulimit -n") as caught:
        comm.WorkerGroup(4, launcher="mp")
    assert caught.value.errno == errno.EMFILE


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_communicator_names_a_lack_of_descriptors_on_every_rank(group, backend):
    def work(c):
        with (
            descriptors_left(1) if c.rank == 0 else contextlib.nullcontext(),
            pytest.raises(comm.RankwiseError) as caught,
        ):
            c.split(0)
        return str(caught.value)

    for said in on_ranks(group.workers, backend, work):
        assert "ulimit -n" in said


class Unprintable(Exception):
    def __str__(self):
        sys.exit("no words")


class Empty(Exception):
    def __len__(self):
        return 0


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


class Unpicklable(Exception):
    def __reduce__(self):
        raise SystemExit


class Impostor(Exception):
    def __reduce__(self):
        return str, (str(self),)


class Secretive(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


class Beyond(BaseException):
    pass


def with_odd_notes():
    error = ValueError("noted")
    error.__notes__ = 7
    return error


@pytest.mark.parametrize(
    ("make", "kind", "text"),
    [
        (Unprintable, Unprintable, "Unprintable"),
        (lambda: Empty("false"), comm.RankwiseError, "Empty: false"),
        (lambda: Frozen(3), Frozen, "Frozen"),
        (lambda: Unpicklable("kept"), Unpicklable, "kept"),
        (lambda: Impostor("kept"), Impostor, "kept"),
        (lambda: Secretive("kept"), Secretive, "kept"),
        (lambda: Beyond("kept"), comm.RankwiseError, "Beyond: kept"),
        (KeyboardInterrupt, comm.RankwiseError, "KeyboardInterrupt"),
        (with_odd_notes, comm.RankwiseError, "noted"),
        (lambda: ValueError("\udc80"), ValueError, "udc80"),
        (lambda: ValueError(10**5000), ValueError, "ValueError"),
        (lambda: ValueError(threading.Lock()), ValueError, "lock"),
        (lambda: StopIteration(1), StopIteration, "StopIteration"),
        (lambda: ExceptionGroup("both", [Unprintable(), Empty()]), ExceptionGroup, "both"),
    ],
)
def test_no_exception_ends_a_worker_or_is_lost(group, make, kind, text):
    def fail():
        raise make()

    for call in (group.execute, group.workers[1].execute):
        try:
            call(fail)
        except kind as error:
            notes = vars(error)["__notes__"]
        else:
            pytest.fail("nothing was raised")
        assert "Raised on rank" in notes[-1]
        assert text in notes[-1]
    assert group.execute(int) == [0, 0]


def test_a_result_that_cannot_be_unpickled_fails_its_call_alone(group):
    class Exits:
        def __reduce__(self):
            return sys.exit, (3,)

    with pytest.raises(comm.RankwiseError, match="SystemExit") as caught:
        group.workers[1].execute(Exits)
    assert "The result from rank 1" in caught.value.__notes__[-1]
    with pytest.raises(comm.RankwiseError, match="SystemExit"):
        group.execute(id, Exits())
    assert group.execute(int) == [0, 0]


@pytest.mark.parametrize("error", [Unprintable, lambda: ValueError("\udc80")])
def test_an_odd_exception_inside_a_collective_reaches_the_peers(group, error):
    def fail(*_):
        raise error()

    def work(c):
        if c.rank == 1:
            c._transport.collective = fail
        c.broadcast(torch.ones(2, 2).T, 0)  # not contiguous, so it reaches the transport

    peer, failed = (future.exception() for future in start_ranks(group.workers, "shm", work))
    assert type(failed) is type(error())
    assert f"rank 1 gave up after {type(failed).__name__}" in str(peer)


def test_only_an_exact_segment_is_mapped(tmp_path):
    with contextlib.ExitStack() as opened:
        segment = opened.enter_context(contextlib.closing(Segment.create(4096)))
        pid, number, name = os.getpid(), segment.address.descriptor, segment.address.name
        file = opened.enter_context(open(tmp_path / name, "w")).fileno()
        opened.callback(os.close, foreign := _memfd_create("other"))
        wrong = [(number, ""), (number, name[:-1]), (number, "rankwise"), (foreign, "other")]
        for descriptor, named in [*wrong, (file, ""), (file, name), (foreign, name)]:
            with pytest.raises(FileNotFoundError):
                Segment.attach(SegmentAddress(pid, descriptor, named))
        segment.map()[:2] = b"ok"
        with contextlib.closing(Segment.attach(segment.address)) as attached:
            assert attached.map()[:2] == b"ok"


def test_a_channel_connects_to_nothing_but_an_address_and_a_port(tmp_path):
    with pytest.raises(comm.PeerLostError, match="no channel's address"):
        open_writer(Peer(1, "rank 1"), NetworkAddress(f"ipc://{tmp_path}/socket", bytes(40)))


@pytest.mark.parametrize(
    "name",
    [
        "ray._private.ray_constants.ENABLE_RAY_CLUSTER",
        "ray._private.ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR",
        "ray._private.node.Node.start_api_server",
    ],
)
def test_a_private_cluster_refuses_a_ray_that_has_renamed_its_switches(monkeypatch, name):
    """No cluster is started."""
    monkeypatch.delattr(name)
    with pytest.raises(comm.RankwiseError, match=name.rpartition(".")[2]), private_cluster():
        pytest.fail("the block was entered")
