"""What is particular to NCCL: streams, graphs, its watchdog and its refusals, on pretend GPUs.

The conformance and failure suites run on it too.
"""

import ast
import contextlib
import inspect
import logging
import os
import re
import signal
import sys
import threading
import time
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from rankwise import comm
from rankwise.comm._collectives.backends.nccl.reductions import reduction
from rankwise.comm.runtime.threads import gather
from testkit import pretend, processes
from testkit.pretend import cuda, nccl
from testkit.processes import eventually
from testkit.ranks import on_ranks, start_ranks


@pytest.fixture(scope="module")
def everyone():
    with comm.WorkerGroup(9) as group:
        yield group.workers


@pytest.fixture(scope="module")
def workers(everyone):
    return everyone[:3]


@pytest.fixture(scope="module")
def victims(everyone):
    return iter(everyone[3:])


@pytest.fixture
def joined(workers, tmp_path):
    """What `work(c)` gives or raises on each of two ranks, after `prepare(rank)`."""

    def join(rank, backend, prepare, work, options):
        with pretend.gpus(**options), warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            with pytest.MonkeyPatch.context() as patch:
                prepare(rank, patch)
                store = dist.FileStore(str(tmp_path / "store"))
                with comm.init(backend, rank=rank, world_size=2, store=store) as c:
                    return work(c), [str(each.message) for each in said]

    def run(backend, prepare, work=lambda c: c.backend, **options):
        futures = [
            workers[r].execute_async(join, r, backend, prepare, work, options) for r in (0, 1)
        ]
        return [future.exception() or future.result() for future in futures]

    return run


def own_gpu(rank, patch):
    torch.cuda.set_device(rank)


def hold_stream():
    """Stops the current stream, as a long kernel would, until the result is set."""
    gate = threading.Event()
    cuda.later(0, gate.wait)
    return gate


def fill_later(tensor, value):
    array = tensor.numpy()
    cuda.later(0.1, lambda: array.fill(value))
    return tensor


def test_operations_follow_the_current_stream_and_it_follows_them(workers):
    def work(c):
        peer, seen = 1 - c.rank, []
        for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
            with torch.cuda.stream(stream):
                c.allreduce(x := fill_later(torch.zeros(3), 1))
                c.allreduce(y := fill_later(torch.zeros(3), 2), async_op=True).wait()
                sending = c.send(fill_later(torch.zeros(3), 5 + c.rank), peer, async_op=True)
                seen.append([x.sum().item(), y.sum().item(), c.recv((3,), x.dtype, peer)[0].item()])
                sending.wait()
                if c.rank == 0:
                    c.send(fill_later(x, 7), 1)
                    x.zero_()
                else:
                    c.recv_stream.enqueue(lambda: time.sleep(0.2))
                    assert c.recv((3,), x.dtype, 0).tolist() == [7] * 3
        return seen

    assert on_ranks(workers[:2], "nccl", work) == [[[6, 12, 6]] * 2, [[6, 12, 5]] * 2]


def test_the_host_runs_ahead_and_tensors_live_until_their_operation_is_done(workers):
    def work(c):
        def transfer(tensor):
            c.send(tensor, 1) if c.rank == 0 else c.recv((3,), tensor.dtype, 0, lambda *_: tensor)

        transfer(torch.ones(3))
        tensors = [torch.ones(3) for _ in range(3)]
        references, gate = list(map(weakref.ref, tensors)), hold_stream()
        c.allreduce(tensors.pop())
        transfer(tensors.pop())
        work = c.broadcast(tensors.pop(), 0, async_op=True)
        time.sleep(0.3)
        assert not work.is_completed()
        assert all(reference() is not None for reference in references)
        gate.set()
        work.wait()
        eventually(lambda: all(reference() is None for reference in references))

    on_ranks(workers[:2], "nccl", work)


def test_a_send_under_way_holds_up_neither_compute_nor_collectives(workers):
    def work(c):
        for _ in range(2):  # the first also connects
            sending = c.send(torch.ones(3), 1, async_op=True) if c.rank == 0 else None
            c.allreduce(total := torch.ones(1))
            assert total.item() == 2
            assert c.rank == 1 or not sending.is_completed()
            c.send_stream.synchronize()  # as anything that synchronises the device does
            c.barrier()
            got = c.recv((3,), torch.float32, 0).tolist() if c.rank else sending.wait()
        return got

    assert on_ranks(workers[:2], "nccl", work) == [None, [1, 1, 1]]


def test_a_cuda_graph_replays_collectives_and_transfers(workers):
    def work(c):
        x, y, graph = torch.zeros(2), torch.zeros(2), torch.cuda.CUDAGraph()

        def step():
            c.allreduce(x)
            c.send(x, 1) if c.rank == 0 else c.recv((2,), y.dtype, 0, lambda *_: y)

        step()
        with torch.cuda.graph(graph):
            step()
            for refused in (c.barrier, lambda: c.allreduce(x, async_op=True)):
                with pytest.raises(RuntimeError, match="can't capture"):
                    refused()
        x.fill_(1)
        for _ in range(3):
            graph.replay()
        c.synchronize()
        return x.tolist(), y.tolist()

    assert on_ranks(workers[:2], "nccl", work) == [([8, 8], [0, 0]), ([8, 8], [8, 8])]


@pytest.mark.parametrize("how", ["queued", "replayed"])
def test_a_death_frees_a_stream_that_waits_and_the_next_call_tells(workers, victims, how):
    def work(c):
        x, graph = torch.ones(2), torch.cuda.CUDAGraph()
        if how == "replayed":
            with torch.cuda.graph(graph):
                c.allreduce(x)
        if c.rank == 1:
            hold_stream()
        graph.replay() if how == "replayed" else c.allreduce(x)
        c.gather_numbers(0, [])  # on the host: every rank has queued it
        if c.rank == 1:
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
        torch.cuda.current_stream().synchronize()
        with pytest.raises(comm.PeerLostError) as caught:
            c.barrier()
        with pytest.raises(comm.ClosedError, match="rank 1"):
            c.barrier()
        return caught.value.rank

    futures = start_ranks([workers[0], next(victims), workers[1]], "nccl", work)
    assert gather(futures[::2]) == [1, 1]


def test_a_rank_that_freezes_after_agreeing_is_named_when_the_communicator_ends(workers, victims):
    def work(c):
        if c.rank == 1:
            hold_stream()
        c.allreduce(torch.ones(2))
        if c.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)

    futures = start_ranks(
        [workers[0], victim := next(victims), workers[1]], "nccl", work, timeout=4
    )
    try:
        for error in (future.exception() for future in futures[::2]):
            assert (type(error), error.missing_ranks) == (comm.CollectiveTimeoutError, [1])
            assert "allreduce(2 x float32" in str(error)
    finally:
        os.kill(victim.metadata.pid, signal.SIGKILL)


@pytest.mark.parametrize("ending", ["wait", "destroy"])
def test_a_kernel_that_ends_on_an_aborted_peers_rubbish_is_not_trusted(workers, ending, tmp_path):
    def work(c):
        def end_with_the_peer(*_):
            cuda.later(0, lambda: eventually((tmp_path / "aborted").exists))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(nccl.NcclCommunicator, "allReduce", end_with_the_peer)
            work = c.allreduce(torch.ones(2), async_op=ending == "wait")
            time.sleep(0.3)
            if c.rank == 1:
                eventually((tmp_path / "queued").exists)
                c.abort()
                (tmp_path / "aborted").touch()
                return
            (tmp_path / "queued").touch()
            with pytest.raises(comm.PeerLostError, match="rank 1 aborted"):
                work.wait() if ending == "wait" else c.destroy()

    on_ranks(workers[:2], "nccl", work)


@contextlib.contextmanager
def allreduce_blocked(until):
    """As NCCL's does while it connects to a peer."""
    allreduce = nccl.NcclCommunicator.allReduce

    def blocked(self, *args):
        with self._call(args[-1]):
            until()
        allreduce(self, *args)

    with mock.patch.object(nccl.NcclCommunicator, "allReduce", blocked):
        yield


def test_an_abort_waits_for_a_call_that_is_inside_nccl(workers):
    def work(c):
        def abort_and_linger():
            c.abort()
            time.sleep(2)
            assert len(nccl.alive) == 1

        with allreduce_blocked(abort_and_linger) if c.rank == 0 else contextlib.nullcontext():
            c.allreduce(torch.ones(2))
        c.barrier()

    own, peers = (future.exception() for future in start_ranks(workers[:2], "nccl", work))
    assert (type(own), type(peers)) == (comm.ClosedError, comm.PeerLostError)
    assert on_ranks(workers[:2], "nccl", lambda c: c.rank) == [0, 1]


@pytest.mark.parametrize("call", ["allreduce", "first send"])
def test_a_worker_ends_if_its_call_never_leaves_nccl(workers, victims, call, tmp_path):
    def work(c):
        if c.rank == 1:
            # It agrees to the call, and then never makes its own.
            with mock.patch.object(nccl.NcclCommunicator, "_transfer"):
                if call == "first send":
                    c.recv((2,), torch.float32, 0)
                else:
                    c.allreduce(torch.ones(2))
                c.barrier()
        logging.getLogger("rankwise").addHandler(logging.FileHandler(tmp_path / "log"))
        nccl.NcclCommunicator.abort = note_abort
        with allreduce_blocked(threading.Event().wait), contextlib.suppress(comm.RankwiseError):
            c.send(torch.ones(2), 1) if call == "first send" else c.allreduce(torch.ones(2))
        threading.Event().wait()

    def note_abort(communicator):
        if communicator._calling.locked():
            (tmp_path / "aborted").touch()

    own, peers = start_ranks([next(victims), workers[0]], "nccl", work, timeout=2)
    with pytest.raises(comm.PeerLostError, match=f"exited with status {os.EX_SOFTWARE}"):
        own.result()
    assert isinstance(peers.exception(), comm.CollectiveTimeoutError)
    assert re.search(
        r"rank 0's communicator was broken by CollectiveTimeoutError .* this process ends",
        (tmp_path / "log").read_text(),
    )
    assert not (tmp_path / "aborted").exists()


def test_communicators_share_no_stream_and_pass_theirs_on(workers):
    def work(c):
        def streams_of(parts):
            return {s for each in parts for s in (each.send_stream, each.recv_stream)} | {
                each._side_stream for each in parts
            }

        parts = [c.split(0) for _ in range(12)]
        ours = streams_of([c, *parts])
        torchs = {torch.cuda.Stream(priority=each) for each in (0, -1) for _ in range(40)}
        assert (len(ours), len(torchs), ours & torchs) == (39, 64, set())
        for each in parts:
            each.destroy()
        with c.split(0) as later:
            assert streams_of([later]) <= streams_of(parts)

    on_ranks(workers[:2], "nccl", work)


@pytest.mark.parametrize("is_held", [True, False])
def test_a_tensor_of_another_stream_may_be_dropped_only_because_it_is_held(workers, is_held):
    """Without the hold it is a use after free, which the double must notice."""

    def work(c):
        tensors = [torch.ones(2)]
        with torch.cuda.stream(torch.cuda.Stream()):
            gate = hold_stream()
            with contextlib.nullcontext() if is_held else c.unchecked():
                c.allreduce(tensors.pop())
            gate.set()
            c.barrier()
        found = list(nccl.violations)
        nccl.violations.clear()
        return found

    expected = [] if is_held else ["a kernel used memory that was freed"]
    assert on_ranks(workers[:2], "nccl", work) == [expected] * 2


def test_collectives_that_go_on_do_not_put_off_a_sends_deadline(workers):
    def work(c):
        c.send(torch.ones(1), 1) if c.rank == 0 else c.recv((1,), torch.float32, 0)
        if c.rank == 0:
            with c.unchecked():
                c.send(torch.ones(1), 1, async_op=True)
                time.sleep(0.3)
        while True:
            c.allreduce(torch.ones(1))
            time.sleep(0.05)

    error = start_ranks(workers[:2], "nccl", work, timeout=3)[1].exception()
    assert (type(error), error.missing_ranks) == (comm.CollectiveTimeoutError, [1])
    assert "in send(" in str(error)


def test_a_communicator_that_is_dropped_first_finishes_its_calls(joined):
    def work(c):
        part, x = c.split(0), torch.full((2,), c.rank + 1.0)
        cuda.later(3 if c.rank == 0 else 0, int)
        part.broadcast(x, 0)
        del part
        return x.tolist()

    assert joined("nccl", own_gpu, work) == [([1, 1], [])] * 2


@pytest.mark.parametrize("error", [nccl.NcclError("NCCL_ERROR_SYSTEM_ERROR"), KeyError(8)])
def test_an_asynchronous_error_reaches_every_rank(workers, error):
    def work(c):
        if c.rank == 0:
            next(iter(nccl.alive)).error = error
        c.recv((1,), torch.float32, 1 - c.rank)

    own, peers = (future.exception() for future in start_ranks(workers[:2], "nccl", work))
    assert type(own) is comm.RankwiseError
    assert (type(peers), peers.rank) == (comm.PeerLostError, 0)
    for each in (own, peers):
        assert f"NCCL failed on rank 0 in the work queued on its GPU: {error!r}" in str(each)


def test_without_checks_calls_are_queued_before_the_peers_come(joined, tmp_path):
    def prepare(rank, patch):
        own_gpu(rank, patch)
        patch.setenv("RANKWISE_NCCL_CHECK_CALLS", "0")

    def work(c):
        if c.rank == 1:
            eventually((tmp_path / "queued").exists)
        c.allreduce(x := torch.ones(1))
        (tmp_path / "queued").touch()
        return x.item()

    assert joined("nccl", prepare, work) == [(2, [])] * 2


def test_ranks_must_agree_on_checks(joined):
    def prepare(rank, patch):
        own_gpu(rank, patch)
        patch.setenv("RANKWISE_NCCL_CHECK_CALLS", str(rank))

    assert [type(error) for error in joined("nccl", prepare)] == [comm.CollectiveMismatchError] * 2


def test_cupy_13_has_ids_of_another_type(joined):
    def work(c):
        return c.recv((), torch.int64, 0).item() if c.rank else c.send(torch.tensor(5), 1)

    assert joined("nccl", own_gpu, work, cupy="13.6.0") == [(None, []), (5, [])]


def test_auto_picks_nccl_once_each_rank_has_its_own_gpu_and_still_takes_host_tensors(joined):
    def work(c):
        c.allreduce(x := cuda.on_host(torch.ones(2)))
        return c.backend, x.tolist()

    assert joined("auto", own_gpu, work) == [(("nccl", [2, 2]), [])] * 2
    assert joined("auto", lambda *_: None) == [("shm", [])] * 2
    assert joined("host", own_gpu) == [("shm", [])] * 2


@pytest.mark.parametrize("backend", ["auto", "host"])
def test_auto_warns_once_of_gpu_tensors_that_go_through_host_memory(joined, backend):
    class OnGpu(torch.Tensor):
        is_cpu = False

    def work(c):
        for _ in range(2):
            c.allreduce(x := torch.ones(2).as_subclass(OnGpu))
        return c.backend, x.tolist()

    for result, said in joined(backend, lambda *_: None, work):
        assert result == ("shm", [2, 2])
        assert ["host memory" in each for each in said] == [True] * (backend == "auto")


@pytest.mark.parametrize("masks", [("1", "1"), ("GPU-1", "1,0"), ("MIG-1-a", "MIG-1-b")])
def test_ranks_on_one_gpu_are_refused_or_go_through_host_memory(joined, masks):
    def prepare(rank, patch):
        patch.setenv("CUDA_VISIBLE_DEVICES", masks[rank])
        torch.cuda.set_device(0)

    for error in joined("nccl", prepare):
        assert type(error) is ValueError
        assert "ranks 0 and 1 share the GPU at 0000:01:00" in str(error)
    (backend, (warning,)), other = joined("auto", prepare)
    assert (backend, other) == ("shm", ("shm", []))
    assert "share the GPU" in warning
    assert "host memory" in warning


def test_a_tensor_on_the_wrong_device_is_refused_and_breaks_nothing(workers):
    def work(c):
        x, wrong, peer = torch.ones(2), cuda.on_host(torch.ones(2)), 1 - c.rank
        for call in [
            lambda: c.allreduce(wrong),
            lambda: c.allreduce(x, wrong, async_op=True),
            lambda: c.alltoall(wrong, x),
            lambda: c.send(wrong, peer),
            lambda: c.recv((2,), x.dtype, peer, lambda *_: wrong),
        ]:
            with pytest.raises(ValueError, match=rf"on cpu; move it with .to\('cuda:{c.rank}'\)"):
                call()
        c.allreduce(x)
        return x.tolist()

    assert on_ranks(workers[:2], "nccl", work) == [[2, 2]] * 2


@pytest.mark.parametrize(
    ("spoil", "remedy"),
    [
        (lambda patch: patch.setitem(sys.modules, "cupy", None), "pip install cupy-cuda13x"),
        (lambda patch: patch.setattr(torch.version, "cuda", "12.8"), "pip install cupy-cuda12x"),
        (lambda patch: patch.setattr(nccl, "available", False), "pip install nvidia-nccl-cu13"),
        (lambda patch: patch.setattr(torch.version, "cuda", None), "found none on rank 1"),
    ],
)
def test_one_ranks_bad_install_is_explained_on_all(joined, spoil, remedy):
    for error in joined(
        "nccl", lambda rank, patch: own_gpu(rank, patch) or (rank and spoil(patch))
    ):
        assert isinstance(error, comm.RankwiseError | ValueError)
        assert remedy in str(error)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_spawn_without_gpus_is_refused_at_once():
    with pytest.raises(ValueError, match="1 GPU for each of 2 workers, since torch sees 0"):
        comm.spawn(print, 2, backend="nccl")


@given(
    st.lists(st.floats(width=16), min_size=1, max_size=5),
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    st.sampled_from([(comm.ReduceOp.MIN, torch.amin), (comm.ReduceOp.MAX, torch.amax)]),
)
def test_floats_as_integer_keys_keep_their_extremes(numbers, dtype, choice):
    values, (op, extreme) = torch.tensor(numbers, dtype=dtype), choice
    plan = reduction(dtype, op, len(numbers))
    found = plan.unpack(extreme(plan.pack(values))).to(dtype)
    torch.testing.assert_close(found, extreme(values), rtol=0, atol=0, equal_nan=True)


def test_the_double_has_the_installed_cupys_signatures_and_constants():
    result = processes.run(
        processes.python(r"""
        import re, torch, cupy
        from cupy.cuda import nccl

        def parameters(function):
            listed = re.search(r"\((.*)\)", function.__doc__.splitlines()[0])[1]
            return [p.split()[-1] for p in listed.split(",") if p and "=" not in p]

        functions = {**vars(nccl), **vars(nccl.NcclCommunicator)}
        print({
            **{name: value for name, value in vars(nccl).items() if name.startswith("NCCL_")},
            **{
                name: parameters(function)
                for name, function in functions.items()
                if callable(function) and re.match(rf"(\w+\.)?{name}\(", function.__doc__ or "")
            },
            "facts": (nccl.available, issubclass(nccl.NcclError, RuntimeError)),
            "CUDA": cupy.cuda.driver.get_build_version() // 1000,
        })
    """)
    )
    real = ast.literal_eval(result.stdout or f"{result.stderr!r}")
    doubled = {**vars(nccl), **vars(nccl.NcclCommunicator)}
    functions = {
        name: list(inspect.signature(value).parameters)
        for name, value in doubled.items()
        if (inspect.isfunction(value) or value is nccl.NcclCommunicator)
        and value.__module__ == nccl.__name__
        and name[0] != "_"
        and name != "installed"
    }
    constants = {name: value for name, value in doubled.items() if name.startswith("NCCL_")}
    assert (len(functions), len(constants)) == (15, 15)
    assert {name: real.get(name) for name in functions | constants} == functions | constants
    assert real["facts"] == (True, True)
    assert real["CUDA"] in (12, 13)
