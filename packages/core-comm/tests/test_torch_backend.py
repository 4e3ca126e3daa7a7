"""`init_process_group("rankwise")`, with Gloo as the reference."""

import itertools
import socket
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch._C import _distributed_c10d as c10d

from rankwise import comm
from testkit import processes
from testkit.process_groups import assert_as_gloo, meet, on_ranks, three_workers

Op = dist.ReduceOp
# torch 2.11 has only the older names.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
SOON, LONG = timedelta(seconds=0.2), timedelta(seconds=60)
EVERY_LAYOUT = pytest.mark.parametrize(
    "layout",
    ["shm", *(pytest.param(name, marks=pytest.mark.heavy) for name in ("hierarchical", "tcp"))],
)


def test_ddp_and_fsdp2_under_torchrun_train_to_gloos_weights(tmp_path):
    script = Path(__file__).with_name("torchrun_script.py")
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        address = ["--master-addr=127.0.0.1", f"--master-port={reserved.getsockname()[1]}"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
        result = processes.run([*torchrun, script, tmp_path, "rankwise", "gloo"])
        assert result.returncode == 0, result.stderr
    ours, gloos = torch.load(tmp_path / "rankwise"), torch.load(tmp_path / "gloo")
    assert not torch.equal(ours["ddp"]["0.weight"], ours["untrained"]["0.weight"])
    torch.testing.assert_close(ours, gloos, rtol=0, atol=0)


@pytest.fixture(scope="module")
def workers():
    with three_workers() as workers:
        yield workers


def test_torchs_functions_give_gloos_results(workers):
    def work(rank):
        results = {}

        def new(name, size=6):
            return results.setdefault(name, torch.arange(size) * (rank + 1.0))

        def several(name):
            return [new(f"{name} {index}") for index in range(3)]

        for op in ("SUM", "PRODUCT", "MIN", "MAX"):
            dist.all_reduce(new(op), getattr(dist.ReduceOp, op))
        dist.all_reduce(new("async"), async_op=True).wait()
        dist.all_reduce(new("future"), async_op=True).get_future().wait()
        dist.broadcast(new("broadcast"), 2)
        dist.reduce(total := new("input").clone(), 1)
        results["reduce"] = total if rank == 1 else None
        dist.all_gather(several("all_gather"), new("input"))
        all_gather_single(new("all_gather_single", 18), new("input"))
        dist.reduce_scatter(new("reduce_scatter"), several("inputs"))
        reduce_scatter_single(new("reduce_scatter_single", 2), new("input"))
        dist.all_to_all_single(new("all_to_all_single"), new("input"))
        dist.gather(new("input"), several("gather") if rank == 1 else None, 1)
        dist.scatter(new("scatter"), several("inputs") if rank == 2 else None, 2)
        dist.barrier()
        ring = [
            dist.P2POp(dist.isend, new("input"), (rank + 1) % 3),
            dist.P2POp(dist.irecv, new("ring"), (rank - 1) % 3),
        ]
        for started in dist.batch_isend_irecv(ring):
            started.wait()
        pair = dist.new_group([0, 2])
        if rank != 1:
            dist.all_reduce(new("subgroup"), group=pair)
        dist.all_gather_object(objects := [None] * 3, {"rank": "x" * rank})
        return results, objects

    ours, gloos = (on_ranks(workers, work, b) for b in ("rankwise", "gloo"))
    for (our_tensors, our_objects), (tensors, objects) in zip(ours, gloos, strict=True):
        torch.testing.assert_close(our_tensors, tensors, rtol=0, atol=0)
        assert our_objects == objects


def test_a_rank_that_leaves_ddp_is_named(workers):
    def work(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        if rank != 1:
            with pytest.raises(Exception, match="rank 1 destroyed its communicator"):
                model(torch.ones(2)).sum().backward()
        return dist.get_backend()

    assert on_ranks(workers, work) == ["rankwise"] * 3


def options(kind, **fields):
    made = kind()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


@EVERY_LAYOUT
def test_every_overload_gives_gloos_tensors_and_future(workers, layout):
    def work(rank):
        group, count = dist.group.WORLD, itertools.count()

        def new(size=3):
            return (torch.arange(size) * 7.0 + rank * 5 + next(count)) % 11

        def row(length=3, size=3):
            return [new(size) for _ in range(length)]

        def at_root(root):
            parts = row()
            return parts if rank == root else []

        maximum = options(dist.AllreduceOptions, reduceOp=Op.MAX)
        calls = [
            ("allreduce", [new()], {}),
            ("allreduce", [new(), Op.MAX], {}),
            ("allreduce", [[new()], Op.MIN, LONG], {}),
            ("allreduce", [], {"tensor": new(), "op": Op.PRODUCT, "timeout": LONG}),
            ("allreduce", [], {"tensors": [new()], "op": Op(Op.MAX)}),
            ("allreduce", [], {"tensors": [new()], "opts": maximum}),
            ("allreduce", [row()], {}),
            ("allreduce", [row(), maximum], {}),
            ("allreduce_coalesced", [[new(2), new(0), new(5)]], {}),
            (
                "allreduce_coalesced",
                [row(), options(c10d.AllreduceCoalescedOptions, reduceOp=Op.MIN)],
                {},
            ),
            ("broadcast", [[new()]], {}),
            ("broadcast", [new(), 2], {}),
            ("broadcast", [], {"tensor": new(), "root": 1, "timeout": LONG}),
            ("broadcast", [row(), options(dist.BroadcastOptions, rootRank=1, rootTensor=2)], {}),
            ("allgather", [row(), new()], {}),
            ("allgather", [], {"output_tensors": [row()], "input_tensors": [new()]}),
            ("allgather", [[row(6), row(6)], row(2)], {}),
            ("allgather_coalesced", [[row(2), row(2), row(2)], row(2)], {}),
            ("_allgather_base", [new(9), new()], {}),
            ("allgather_into_tensor_coalesced", [row(2, 9), row(2)], {}),
            ("gather", [at_root(1), new(), 1], {}),
            ("scatter", [new(), at_root(2)], {"root": 2}),
            ("reduce_scatter", [new(), row(), Op.MAX], {}),
            ("reduce_scatter", [[new()], [row()]], {}),
            ("_reduce_scatter_base", [new(), new(9)], {}),
            ("reduce_scatter_tensor_coalesced", [row(2), row(2, 9)], {}),
            ("alltoall_base", [new(), new(), [], []], {}),
            ("alltoall_base", [new(3 * rank), new(), [rank] * 3, [0, 1, 2], LONG], {}),
            ("barrier", [], {}),
            ("barrier", [LONG], {}),
            ("barrier", [], {"opts": dist.BarrierOptions()}),
        ]
        results = {}
        for index, (name, args, kwargs) in enumerate(calls):
            started = getattr(group, name)(*args, **kwargs)
            started.wait()
            if name in ("allreduce", "broadcast", "allgather", "allgather_coalesced", "scatter"):
                results[index, "future"] = started.get_future().value()
            leaves = torch.utils._pytree.tree_leaves([args, kwargs])
            results[index, name] = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        group.reduce(total := new(), 1, Op.MAX).wait()
        return results, total if rank == 1 else None

    assert_as_gloo(workers, work, layout)


def test_odd_dtypes_shapes_and_strides_give_gloos_results(workers):
    integers = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64]
    cases = [
        *itertools.product(integers, ["BAND", "BOR", "BXOR", "MIN", "MAX", "SUM", "PRODUCT"]),
        *itertools.product([torch.half, torch.bfloat16, torch.double], ["SUM", "MAX", "PRODUCT"]),
        (torch.complex64, "SUM"),
    ]

    def work(rank):
        results = {}
        for (dtype, name), shape in itertools.product(cases, [(), (0,), (2, 3)]):
            values = (torch.arange(torch.Size(shape).numel()) * (rank + 1) + rank) % 4
            tensor = values.view(shape).to(dtype)
            dist.all_reduce(total := tensor.clone(), getattr(Op, name))
            dist.all_gather(parts := [torch.empty_like(tensor) for _ in range(3)], tensor)
            results[str(dtype), name, shape] = total.bool() if dtype is torch.bool else total, parts
        dist.reduce(bits := torch.tensor([1 << rank]), 2, Op.BOR)
        reduce_scatter_single(part := torch.tensor([0]), torch.arange(3) << rank, Op.BXOR)
        dist.all_reduce(turned := torch.arange(6.0 * rank, 6 * rank + 6).view(2, 3).T)
        dist.broadcast(leaf := torch.full((2,), rank + 1.0, requires_grad=True), 1)
        return results, bits if rank == 2 else None, part, turned, leaf.detach()

    assert_as_gloo(workers, work)


def test_what_gloo_lacks_gives_the_plain_result(workers):
    def work(rank):
        parts = [torch.empty(size, 2) for size in range(3)]
        dist.all_gather(parts, torch.full((rank, 2), float(rank)))
        assert [part.tolist() for part in parts] == [[[size] * 2] * size for size in range(3)]
        dist.reduce_scatter(part := torch.empty(rank), [torch.ones(size) for size in range(3)])
        assert part.tolist() == [3] * rank
        whole = torch.arange(6.0)
        dist.all_reduce(whole[::2], Op.AVG, async_op=True).wait()
        dist.all_reduce(whole[1::2], dist._make_nccl_premul_sum(2.0))
        assert whole.tolist() == [0, 6, 2, 18, 4, 30]
        dist.broadcast(scale := torch.tensor([2.0**rank]).to(torch.float8_e8m0fnu), 2)
        assert scale.float().item() == 4
        dist.all_reduce(large := torch.full((300_000,), 1 << rank), Op.BOR)
        assert large.eq(7).all()

    on_ranks(workers, work)


@EVERY_LAYOUT
def test_sparse_tensors_sum_as_in_gloo(workers, layout):
    def work(rank):
        results = []
        for rows in ([], [rank, 4, rank], [1] * rank):
            indices = torch.tensor([rows], dtype=torch.int64)
            values = torch.arange(len(rows) * 2.0).view(-1, 2) + rank
            tensor = torch.sparse_coo_tensor(indices, values, (5, 2), check_invariants=True)
            (result,) = dist.all_reduce(tensor, async_op=True).get_future().wait()
            assert not tensor._values().is_inference()
            results.append([tensor.to_dense(), result.to_dense()])
        return results

    assert_as_gloo(workers, work, layout)


def test_functional_collectives_give_gloos_results(workers):
    def work(rank):
        group, tensor = dist.group.WORLD, torch.arange(6.0) * (rank + 1)
        results = [
            functional.all_reduce(tensor, "max", group),
            functional.broadcast(tensor, 1, group),
            functional.all_gather_tensor(tensor, 0, group),
            functional.reduce_scatter_tensor(tensor, "sum", 0, group),
            functional.all_to_all_single(tensor, None, None, group),
            *functional.all_reduce_coalesced([tensor, tensor[:2]], "min", group),
        ]
        # A result that is yet to come has no memory of its own.
        dist.all_reduce(pending := functional.all_reduce(tensor, "sum", group))
        with functional.allow_inflight_collective_as_graph_input_ctx():
            dist.all_reduce(inflight := tensor.clone(), async_op=True)
            assert c10d._get_work_registry_size()
            functional.wait_tensor(inflight)
        with dist._coalescing_manager():
            dist.all_reduce(first := tensor.clone(), Op.MAX)
            dist.all_reduce(second := tensor[:1].clone(), Op.MAX)
        return [each + 0 for each in (*results, pending, inflight, first, second)]

    assert_as_gloo(workers, work)


def test_bad_arguments_are_refused_at_the_call_and_break_nothing(workers):
    def work(rank):
        group, one = dist.group.WORLD, torch.ones(1)
        for message, call in {
            "BAND is not defined": lambda: group.allreduce(one, Op.BAND),
            "AVG is not defined": lambda: group.allreduce(one.long(), Op.AVG),
            "only be summed": lambda: group.allreduce(one.to_sparse(), Op.MAX),
            "unexpected keyword": lambda: group.allreduce(one, reduce_op=Op.MAX),
            "root must be": lambda: group.broadcast(one, 3),
            "list of 3 tensors": lambda: group.allgather([one], one),
            "one dtype": lambda: group.allgather([one.long()] * 3, one),
            "only the root": lambda: group.gather([one] * 2, one, 0),
            "split sizes": lambda: group.alltoall_base(one, one, [1, 1, 1], [1, 1, 1]),
            "its own peer": lambda: group.send([one], rank, 0),
            "peer_rank must be": lambda: group.recv([one], 7, 0),
        }.items():
            with pytest.raises((TypeError, ValueError), match=message):
                call()
        dist.all_reduce(one)
        return one.item()

    assert on_ranks(workers, work) == [3] * 3


@pytest.mark.parametrize("ops", [("BAND", "BOR"), ("BAND", "SUM"), ("MAX", "SUM")])
def test_ranks_that_differ_in_the_reduction_are_told(workers, ops):
    def work(rank):
        with pytest.raises(comm.CollectiveMismatchError, match="the ranks disagree"):
            dist.all_reduce(torch.tensor([1]), getattr(Op, ops[rank % 2]))

    on_ranks(workers, work)


@EVERY_LAYOUT
def test_messages_are_matched_by_tag_and_from_any_rank(workers, layout):
    def work(rank):
        sizes = {5: 3, 6: 400_000, 7: 0}
        if rank:
            messages = [
                (torch.full((size,), rank * 100.0 + tag * 10 + turn), tag)
                for turn in range(2)
                for tag, size in sizes.items()
            ]
            for started in [dist.isend(tensor, 0, tag=tag) for tensor, tag in messages]:
                started.wait()
            dist.send(torch.tensor([rank]), 0, tag=9)
            return None
        from_any = dist.irecv(first := torch.tensor([0]), tag=9)
        received = []
        for peer, tag, _ in itertools.product((2, 1), (7, 6, 5), range(2)):
            dist.recv(tensor := torch.empty(sizes[tag]), peer, tag=tag)
            received.append(tensor)
        from_any.wait()
        assert from_any._source_rank() == first
        assert dist.recv(second := torch.tensor([0]), tag=9) == second == 3 - first
        return received

    assert_as_gloo(workers, work, layout)


@EVERY_LAYOUT
def test_a_receive_from_any_rank_outlives_all_senders_but_the_last(workers, layout):
    def work(rank):
        if rank == 2:
            time.sleep(0.5)
            dist.send(torch.ones(1), 0)
        if rank == 0:
            assert dist.recv(torch.empty(1)) == 2
            with pytest.raises(comm.PeerLostError, match="destroyed its communicator"):
                dist.recv(torch.empty(1))

    on_ranks(workers, work, layout=layout)


def test_a_receive_has_no_deadline_until_it_is_awaited(workers):
    def work(rank):
        if rank == 0:
            dist.group.WORLD.set_timeout(SOON)
            listening = dist.irecv(torch.empty(1), 1)
            time.sleep(0.5)
            assert not listening.is_completed()
            with pytest.raises(RuntimeError, match=r"waited 0.2 s in recv.* for rank 1") as caught:
                listening.wait()
            assert caught.value.missing_ranks == [1]
        meet("done")

    on_ranks(workers, work)


def test_a_message_of_another_size_is_an_error(workers):
    def work(rank):
        if rank == 1:
            dist.send(torch.ones(2), 0)
        if rank == 0:
            with pytest.raises(comm.CollectiveMismatchError, match=r"send\(2 x float32"):
                dist.recv(torch.empty(3))

    on_ranks(workers, work)


def test_a_work_can_be_asked_and_awaited_again(workers):
    def work(rank):
        if rank:
            meet("asked")
        started = dist.all_reduce(tensor := torch.ones(1), async_op=True)
        future = started.get_future()
        if rank == 0:
            with pytest.raises(RuntimeError, match=r"goes on after 0\.2 s"):
                started.wait(SOON)
            assert (started.is_completed(), future.done()) == (False, False)
            meet("asked")
        assert started.wait()
        started.synchronize()
        assert (started.is_completed(), started.is_success()) == (True, True)
        assert started.exception() is None
        assert started.result()[0] is future.value()[0] is tensor
        assert started._get_op_type() == int(c10d.OpType.ALLREDUCE)
        return tensor.item(), dist.group.WORLD._get_sequence_number_for_group()

    assert on_ranks(workers, work) == [(3, 1)] * 3


def test_a_calls_own_timeout_names_the_late_rank(workers):
    def work(rank):
        if rank == 0:
            started = dist.group.WORLD.allreduce(torch.ones(1), Op.SUM, SOON)
            with pytest.raises(comm.CollectiveTimeoutError, match=r"0\.2 s .* ranks 1, 2"):
                started.wait()
            assert isinstance(started.exception(), RuntimeError)
            with pytest.raises(RuntimeError, match="ranks 1, 2"):
                torch.futures.wait_all([started.get_future().then(lambda done: done.value())])
        meet("done")

    on_ranks(workers, work)


@EVERY_LAYOUT
def test_a_monitored_barrier_names_the_rank_that_stays_away(workers, layout):
    def work(rank):
        dist.monitored_barrier()
        dist.monitored_barrier(timeout=LONG, wait_all_ranks=True)
        if rank != 1:
            with pytest.raises(RuntimeError, match="Rank 1 failed to pass monitoredBarrier"):
                dist.monitored_barrier(timeout=SOON)
        meet("done")

    on_ranks(workers, work, layout=layout)


def test_the_profiler_shows_each_call_until_it_is_done(workers):
    def work(rank):
        with torch.autograd.profiler.profile(record_shapes=True) as profile:
            dist.broadcast(torch.ones(2), 0)
            if rank:
                meet("started")
                time.sleep(0.1)
            started = dist.all_reduce(torch.ones(3), async_op=True)
            if rank == 0:
                meet("started")
            started.wait()
            sent = dist.isend(torch.ones(4), (rank + 1) % 3)
            dist.recv(torch.ones(4), (rank - 1) % 3)
            sent.wait()
        events = [e for e in profile.function_events if e.name.startswith("rankwise:")]
        return {event.name[9:]: (event.input_shapes, event.cpu_time_total) for event in events}

    events = on_ranks(workers, work)[0]
    shapes = {name: shapes for name, (shapes, _) in events.items()}
    assert shapes == {"broadcast": [[2]], "all_reduce": [[3]], "send": [[4]], "recv": [[4]]}
    assert events["all_reduce"][1] > 90_000


@EVERY_LAYOUT
def test_callbacks_collectives_keep_one_order_whichever_thread_runs_them(workers, layout):
    def work(rank):
        def total(size):
            return dist.all_reduce(torch.full((size,), float(size)), async_op=True).get_future()

        def more(size, pause):
            def callback(future):
                time.sleep(pause)
                nested = total(size + 50).then(
                    lambda done: done.value()[0][0] + total(99).wait()[0][0]
                )
                return [future.value()[0] + total(size).wait()[0][0] + nested.wait()]

            return callback

        chains = []
        for size in range(1, 7):
            future = total(size)
            if (size + rank) % 3 == 0:
                future.wait()  # so that on this rank alone the callback runs at once
            pause = 0.01 * ((size * (rank + 1)) % 3)
            chains.append(future.then(more(size + 10, pause)).then(more(size + 20, 0)))
            dist.barrier()
        return [result[0].item() for (result,) in torch.futures.wait_all(chains)]

    expected = [
        3 * (size + sum(2 * (size + n) + 50 + 99 for n in (10, 20))) for size in range(1, 7)
    ]
    assert on_ranks(workers, work, layout=layout) == [expected] * 3


def test_a_callback_that_blocks_holds_up_no_collective_and_no_other_callback(workers):
    def work(rank):
        released = threading.Event()
        if rank:
            meet("added")
        future = dist.barrier(async_op=True).get_future()
        if rank == 0:
            blocked = future.then(lambda _: released.wait(60))
            unseen = torch.futures.collect_all([future]).then(lambda _: released.wait(60))
            meet("added")
        assert dist.barrier(async_op=True).get_future().then(lambda _: 7).wait() == 7
        released.set()
        assert rank or (blocked.wait() and unseen.wait())
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            future.then(lambda _: 1 / 0).wait()

    on_ranks(workers, work)


@pytest.mark.parametrize("first", [None, "callback", "collective"])
def test_a_rank_that_leaves_before_a_callbacks_collective_is_named(workers, first, tmp_path):
    """Even if rank 0 finds out `first`, and has given up by the time that rank 2 looks."""

    def barrier(rank):
        (tmp_path / f"{rank} is through").touch()
        processes.eventually((tmp_path / f"{2 - rank} is through").exists)
        if first and rank == 2:
            processes.eventually((tmp_path / "0 gave up").exists)
        dist.barrier()

    def work(rank):
        future = dist.barrier(async_op=True).get_future()
        if (first, rank) == ("collective", 0):
            future.wait()
            with pytest.raises(comm.PeerLostError, match="rank 1 destroyed"):
                barrier(rank)
        elif rank != 1:
            with pytest.raises(comm.PeerLostError, match="rank 1 died or gave up"):
                future.then(lambda _: barrier(rank)).wait()
        (tmp_path / f"{rank} gave up").touch()

    on_ranks(workers, work)
