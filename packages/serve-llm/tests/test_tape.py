"""A tape's all-reduces, on real ranks."""

from unittest import mock

import pytest
import torch

from rankwise import comm
from rankwise.serve._kernels import _native
from rankwise.serve._kernels.cpu.ops import NativeOps
from rankwise.serve._kernels.ops import Storage
from rankwise.serve._step import Chunk
from testkit.layers import randn
from testkit.ranks import on_ranks

WIDTH, INNER, VOCAB, LAYERS = 48, 128, 64, 3
TOKENS = [3, 63, 32, 31, 0]


@pytest.fixture(scope="module")
def workers():
    with comm.WorkerGroup(2, launcher="mp") as group:
        yield group.workers


def compiled(group):
    """An embedding, which is summed in float32, and MLPs, which are summed in float64."""
    rank, ranks = (group.rank, group.world_size) if group else (0, 1)
    ops = NativeOps(Storage(torch.float32, torch.float32, blocks=1), group, threads=1)
    table = ops.matrix(randn(VOCAB, WIDTH).chunk(ranks)[rank])
    up = ops.matrix(randn(INNER, WIDTH, seed=1).chunk(ranks)[rank] / 7)
    down = ops.matrix(randn(WIDTH, INNER, seed=2).chunk(ranks, dim=1)[rank] / 11)

    def forward(x):
        x = ops.embed(table, rank * VOCAB // ranks)
        for _ in range(LAYERS):
            x = ops.add_linear(x, ops.activated_linear(x, up), down, block=32)
        return x

    program = ops.compile(forward, WIDTH, max_rows=8)
    return lambda tokens: program([Chunk(tokens, 0, [0])], None).clone()


@pytest.mark.parametrize(("backend", "calls"), [("shm", 1), ("tcp", 1), ("gloo", LAYERS + 2)])
def test_a_pass_has_the_bits_of_one_rank_and_is_one_call_on_a_native_backend(
    workers, backend, calls
):
    def body(group):
        run = compiled(group)
        run(TOKENS[:2])
        with mock.patch.object(_native, "run", wraps=_native.run) as native:
            return run(TOKENS), native.call_count

    for rows, count in on_ranks(workers, backend, body):
        assert torch.equal(rows, compiled(None)(TOKENS))
        assert count == calls


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_a_pass_raises_the_groups_error_if_a_peer_gives_up(workers, backend):
    def body(group):
        run = compiled(group)
        run(TOKENS)
        if group.rank == 1:
            group.abort()
        with pytest.raises(comm.RankwiseError) as caught:
            run(TOKENS)
        return str(caught.value)

    waiting, aborted = on_ranks(workers, backend, body)
    assert "rank 1" in waiting
    assert "abort" in aborted


@pytest.mark.parametrize("backend", ["shm", "tcp"])
def test_ranks_that_were_given_different_steps_say_so(workers, backend):
    def body(group):
        with pytest.raises(comm.RankwiseError) as caught:
            compiled(group)(TOKENS[: 1 + group.rank])
        return type(caught.value)

    assert on_ranks(workers, backend, body) == [comm.CollectiveMismatchError] * 2
