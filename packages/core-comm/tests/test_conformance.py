"""One suite for every backend, against plain torch arithmetic."""

import functools
import itertools

import pytest
import torch
from torch.testing import assert_close

from rankwise import comm
from rankwise.comm import ReduceOp
from rankwise.comm._collectives import calls
from testkit.ranks import ON_GPUS, WITH_NCCL, on_ranks, real_gpu_workers

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
DTYPES = [*FLOATS, *INTEGERS, *UNSIGNED, torch.bool]
# The last is larger than a shared-memory slot and a point-to-point ring.
SHAPES = [(0,), (), (1,), (7, 3), (5001,), (150_001,)]


@pytest.fixture(scope="module")
def workers():
    with comm.WorkerGroup(8) as group:
        yield group.workers


@pytest.fixture(scope="module")
def gpu_workers():
    with real_gpu_workers(8) as group:
        yield group.workers


@pytest.fixture(params=[*WITH_NCCL, ON_GPUS])
def run(request):
    workers = request.getfixturevalue("workers" if request.param in WITH_NCCL else "gpu_workers")
    return lambda function, *args, size=3: on_ranks(workers[:size], request.param, function, *args)


def data(rank, shape, dtype=torch.float32):
    """Small whole numbers, so that every order of summing gives the same result."""
    generator = torch.Generator().manual_seed(rank)
    low, high = (-3, 4) if dtype.is_signed else (0, 2 if dtype is torch.bool else 4)
    values = torch.randint(low, high, shape, generator=generator, device="cpu")
    return values.to(torch.get_default_device(), dtype)


def everyones(c, shape, dtype=torch.float32):
    return torch.stack([data(rank, shape, dtype) for rank in range(c.world_size)])


def reduced(rows, op=ReduceOp.SUM):
    wide = rows.double() if rows.is_floating_point() else rows.long()
    reducers = [torch.sum, torch.prod, torch.amin, torch.amax, torch.mean]
    return reducers[op](wide, 0).to(rows.dtype)


def same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def check_reductions(c, shape, dtype=torch.float32, op=ReduceOp.SUM, place=torch.clone):
    """`place` puts values into a tensor of the layout under test."""
    mine, expected = data(c.rank, shape, dtype), reduced(everyones(c, shape, dtype), op)
    send, recv = place(mine), place(torch.zeros_like(mine))
    c.allreduce(send, recv, op)
    same(recv, expected)
    same(send, mine)
    c.allreduce(send, op=op)
    same(send, expected)

    buffer, root = place(mine), c.world_size - 1
    c.reduce(buffer, root, op)
    same(buffer, expected if c.rank == root else mine)

    stacked = (c.world_size, *shape)
    c.reducescatter(place(data(c.rank, stacked, dtype)), recv, op)
    same(recv, reduced(everyones(c, stacked, dtype), op)[c.rank])


def check_movement(c, shape, dtype=torch.float32, place=torch.clone):
    mine, rows = data(c.rank, shape, dtype), everyones(c, shape, dtype)
    recv = place(torch.zeros_like(rows))
    c.allgather(place(mine), recv)
    same(recv, rows)

    for root in {0, c.world_size - 1}:
        buffer = place(mine)
        c.broadcast(buffer, root)
        same(buffer, rows[root])

    c.alltoall(place(data(c.rank, rows.shape, dtype)), recv)
    same(recv, everyones(c, rows.shape, dtype)[:, c.rank])

    for sender, receiver in itertools.permutations({0, c.world_size // 2, c.world_size - 1}, 2):
        if c.rank == sender:
            c.send(place(mine), receiver)
        elif c.rank == receiver:
            same(c.recv(shape, dtype, sender, lambda *_: place(mine)), rows[sender])
    c.barrier()


def test_every_dtype_with_every_reduction(run):
    def work(c):
        for dtype, op in itertools.product(DTYPES, ReduceOp):
            if op is not ReduceOp.AVG or dtype in FLOATS:
                check_reductions(c, (531,), dtype, op)

    run(work, size=2)
    run(work, size=4)


def test_every_dtype_moves(run):
    run(lambda c: [check_movement(c, (33,), dtype) for dtype in [*DTYPES, torch.complex64]])


@pytest.mark.parametrize("size", range(1, 9))
def test_every_shape_at_every_world_size(run, size):
    def work(c):
        for shape in SHAPES if size <= 4 else SHAPES[:-1]:
            check_reductions(c, shape)
            check_movement(c, shape)
        return c.rank, c.world_size

    assert run(work, size=size) == [(rank, size) for rank in range(size)]


def test_tensors_larger_than_a_network_piece(run):
    run(lambda c: (check_reductions(c, (1_100_003,)), check_movement(c, (1_100_003,))))


def test_tensors_that_are_not_contiguous(run):
    def strided(values):
        return torch.zeros(*values.shape, 2)[..., 1].copy_(values)

    def transposed(values):
        return values.mT.contiguous().mT

    def work(c):
        for place in (strided, transposed):
            check_reductions(c, (6, 5), place=place)
            check_movement(c, (6, 5), place=place)

    run(work)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_are_summed_in_float32(run, dtype):
    def work(c):
        # Added one at a time in the half type, each 1 would be lost.
        values = torch.full((20_000,), 1.0 if c.rank else 2 / torch.finfo(dtype).eps, dtype=dtype)
        c.allreduce(values)
        return values.unique().tolist()

    assert run(work, size=5) == [[2 / torch.finfo(dtype).eps + 4]] * 5


def test_every_rank_gets_the_same_bits(run):
    def noise(rank):
        return torch.randn(70_001, generator=torch.Generator().manual_seed(rank), device="cpu")

    def work(c):
        c.allreduce(values := noise(c.rank).to(torch.get_default_device()))
        return values.cpu()

    first, *others = run(work, size=5)
    assert all(torch.equal(first, other) for other in others)
    assert_close(first, functools.reduce(torch.add, map(noise, range(5))))


def test_nan_and_infinity_spread_as_in_torch(run):
    rows = torch.tensor([[1, torch.nan, torch.inf], [torch.nan, 2, 0], [3, 4, -torch.inf]])

    def work(c):
        for dtype, op in itertools.product(FLOATS, ReduceOp):
            c.allreduce(values := torch.tensor(rows[c.rank].tolist(), dtype=dtype), op=op)
            same(values.cpu(), reduced(rows.to(dtype), op))

    run(work)


def test_alltoall_with_uneven_splits(run):
    def part(sender, receiver):
        return torch.full(((sender + 2 * receiver) % 3 * 30_000, 2), 10.0 * sender + receiver)

    def work(c):
        outgoing = [part(c.rank, peer) for peer in range(c.world_size)]
        incoming = [part(peer, c.rank) for peer in range(c.world_size)]
        recv = torch.empty_like(torch.cat(incoming))
        c.alltoall(torch.cat(outgoing), recv, list(map(len, outgoing)), list(map(len, incoming)))
        same(recv, torch.cat(incoming))

    run(work)


def test_an_equal_alltoall_may_be_asked_for_in_different_ways(run):
    def work(c):
        shape = (c.world_size, 5)
        send, recv = data(c.rank, shape), torch.zeros(shape)
        forms = [
            lambda: c.alltoall(send, recv),
            lambda: c.alltoall(send, recv, [1] * c.world_size, [1] * c.world_size),
            lambda: c.alltoall(send.mT.contiguous().mT, recv),
            lambda: c.alltoall(send, recv, async_op=True).wait(),
        ]
        for choices in itertools.product(forms, repeat=2):
            recv.zero_()
            choices[min(c.rank, 1)]()
            same(recv, everyones(c, shape)[:, c.rank])

    run(work)


def test_a_lazily_negated_tensor_gives_its_values(run):
    def work(c):
        c.allreduce(data(c.rank, (9,))._neg_view(), total := torch.empty(9))
        same(total, -reduced(everyones(c, (9,))))

    run(work)


def test_a_collective_with_digests_runs_only_if_they_agree(run):
    def work(c):
        size = c.world_size
        values, rows = torch.ones(6), torch.zeros(size, 6)
        if c.rank == 1:
            assert not c.if_agreed(8, calls.BARRIER)
        else:
            assert not c.if_agreed(7, calls.ALLREDUCE, values, values)
        assert not c.if_agreed(7 + c.rank, calls.ALLGATHER, values, rows)
        assert (values.tolist(), rows.any().item()) == ([1] * 6, False)

        assert c.if_agreed(7, calls.BARRIER)
        pending = c.barrier(async_op=c.rank == 0)
        assert c.if_agreed(7, calls.BARRIER)
        assert pending is None or pending.is_completed()
        assert c.if_agreed(7, calls.ALLREDUCE, values, values)
        strided = torch.full((6, 2), float(size))[:, 0]
        assert c.if_agreed(7, calls.ALLGATHER, strided if c.rank else values, rows)
        same(rows, torch.full_like(rows, size))

    run(work)


def test_buffers_that_overlap(run):
    def work(c):
        shape = (c.world_size, 50_000)
        for part in (c.rank, (c.rank + 1) % c.world_size):
            whole = torch.zeros(shape)
            c.allgather(whole[part].copy_(data(c.rank, shape[1:])), whole)
            same(whole, everyones(c, shape[1:]))
            whole = data(c.rank, shape)
            c.reducescatter(whole, whole[part])
            same(whole[part], reduced(everyones(c, shape))[c.rank])
        whole = data(c.rank, shape)
        c.alltoall(whole, whole)
        same(whole, everyones(c, shape)[:, c.rank])

    run(work)


def test_parameters_and_inference_tensors(run):
    def work(c):
        with torch.inference_mode():
            frozen = torch.ones(2, 3)
        for tensor in (torch.nn.Parameter(torch.ones(2, 3)), frozen):
            c.allreduce(tensor)
            c.allreduce(tensor.T)
            same(tensor.detach(), torch.full((2, 3), 9.0))

    run(work)


def test_async_operations_keep_their_order(run):
    def work(c):
        values, gathered = torch.ones(100_000), torch.empty(c.world_size, 100_000)
        works = [c.allreduce(values, async_op=True) for _ in range(3)]
        c.allgather(values, gathered)
        assert all(work.is_completed() for work in works)
        same(gathered, torch.full_like(gathered, 27))

        # Around a ring, and too large for any buffer: sends that blocked would deadlock.
        left, shape = (c.rank - 1) % c.world_size, (500_000,)
        sending = c.send(data(c.rank, shape), (c.rank + 1) % c.world_size, async_op=True)
        same(c.recv(shape, torch.float32, left, async_op=True).wait(), data(left, shape))
        sending.wait()

    run(work)


def test_split(run):
    def work(c):
        with c.split(0) as everyone:
            assert (everyone.rank, everyone.world_size) == (c.rank, 5)
        part = c.split(None if c.rank == 4 else c.rank % 2, key=-c.rank)
        if part is None:
            return None
        with part:
            part.allgather(torch.tensor(c.rank), members := torch.empty(2, dtype=torch.int64))
            return part.rank, members.tolist()

    assert run(work, size=5) == [(1, [2, 0]), (1, [3, 1]), (0, [2, 0]), (0, [3, 1]), None]


def test_bad_arguments_are_refused_and_break_nothing(run):
    def work(c):
        x = torch.ones(4)
        for call, error, text in [
            (lambda: c.allreduce([1.0]), TypeError, "torch.Tensor"),
            (lambda: c.allreduce(x, op="sum"), TypeError, "ReduceOp"),
            (lambda: c.allreduce(x, op=0), TypeError, "ReduceOp"),
            (lambda: c.allreduce(x.to_sparse()), TypeError, "dense"),
            (lambda: c.allreduce(x.to("meta")), TypeError, "dense"),
            (lambda: c.allreduce(x.long(), op=ReduceOp.AVG), ValueError, "AVG"),
            (lambda: c.allreduce(x, x.double()), ValueError, "float64"),
            (lambda: c.allreduce(x, torch.ones(5)), ValueError, "recv_buf of 4"),
            (lambda: c.allreduce(torch.ones(1).expand(4)), ValueError, "expand"),
            (lambda: c.allgather(x, x), ValueError, "recv_buf of 12"),
            (lambda: c.reducescatter(x, x), ValueError, "share equally"),
            (lambda: c.broadcast(x, 3), ValueError, "root must be from 0 to 2"),
            (lambda: c.alltoall(x, x, [1, 1, 1], [2, 1, 1]), ValueError, "add up"),
            (lambda: c.send(x, c.rank), ValueError, "own peer"),
        ]:
            with pytest.raises(error, match=text):
                call()
        c.allreduce(x)
        c.destroy()
        c.destroy()
        with pytest.raises(comm.ClosedError, match="destroyed"):
            c.allreduce(x)
        assert len({c.send_stream, c.recv_stream} - {None}) == (2 if c.backend == "nccl" else 0)
        return x.tolist()

    assert run(work) == [[3.0] * 4] * 3


@pytest.mark.parametrize(
    ("nodes", "backend"), [("aaa", "shm"), ("abc", "tcp"), ("aba", "hierarchical")]
)
def test_auto_picks_from_the_layout(workers, nodes, backend):
    assert on_ranks(workers[:3], "auto", lambda c: c.backend, nodes=nodes) == [backend] * 3


def test_shm_across_hosts_is_refused(workers):
    with pytest.raises(ValueError, match="one host"):
        on_ranks(workers[:2], "shm", print, nodes="ab")


class SumsThroughTheStore(comm.Communicator):
    def __init__(self, rank, world_size, store):
        super().__init__(rank, world_size)
        self.store, self.calls = store, itertools.count()

    def allreduce(self, send_buf, recv_buf, op):
        call = next(self.calls)
        self.store.set(f"{call}/{self.rank}", str(send_buf.item()))
        recv_buf.fill_(sum(float(self.store.get(f"{call}/{r}")) for r in range(self.world_size)))


def test_a_users_backend_implements_only_what_it_needs(workers):
    def work(c):
        with pytest.raises(NotImplementedError, match=r"SumsThroughTheStore .* broadcast"):
            c.broadcast(torch.ones(1), 0)
        c.barrier()
        c.allreduce(value := torch.tensor(c.rank + 1.0), async_op=True).wait()
        with pytest.raises(comm.CollectiveMismatchError):
            c.allreduce(torch.ones(1 + c.rank))
        return value.item()

    assert on_ranks(workers[:3], SumsThroughTheStore, work) == [6.0] * 3
