"""Each native kernel against the PyTorch op, on every instruction set that this machine has."""

import itertools
import math

import pytest
import torch

from rankwise.serve._kernels.cpu.ops import NativeOps, instruction_sets
from rankwise.serve._kernels.ops import Attention, Branch, Heads, Mixture, Norm, Storage
from rankwise.serve._kernels.reference import ReferenceOps
from rankwise.serve._models.rope import rotation_table
from rankwise.serve._step import Chunk
from testkit.layers import ADAPTED_CHUNKS, adapted_mlp, linear_layer, mixture_layer, randn
from testkit.models import one_thread

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
WIDTHS = [(1, 1), (7, 33), (64, 32), (131, 97), (300, 5)]


@pytest.fixture(autouse=True, scope="module")
def _torch_on_one_thread():
    with one_thread():
        yield


def backends(dtype, **more):
    """The reference, then each instruction set, on one thread and on three."""
    storage = Storage(dtype, dtype, blocks=16, **more)
    natives = itertools.product((1, 3), instruction_sets())
    return [ReferenceOps(storage, None), *(NativeOps(storage, None, *each) for each in natives)]


def assert_agreement(results, tolerance=2e-5):
    expected, first, *others = results
    torch.testing.assert_close(first, expected, atol=tolerance, rtol=tolerance)
    assert others
    assert all(torch.equal(other, first) for other in others)


def check(build, width, dtype):
    """`build` takes a backend and returns a forward function."""
    x, results = randn(61, width), []
    for ops in backends(dtype):
        program = ops.compile(build(ops), width, len(x))
        results.append(program((), x.clone()).clone())
        if isinstance(ops, NativeOps):
            for rows in range(1, 14):  # every height of a tile, alone and after a full one
                assert torch.equal(program((), x[-rows:].clone()), results[-1][-rows:])
    assert_agreement(results)


def test_the_portable_kernels_can_always_be_forced():
    assert instruction_sets()[-1] == "portable"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("inputs", "outputs"), WIDTHS)
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("op", ["linear", "activated_linear", "gated_linear"])
def test_linear_layers(op, has_bias, inputs, outputs, dtype):
    build = linear_layer(op, has_bias, inputs, outputs)
    check(build, inputs, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "inner"), WIDTHS)
@pytest.mark.parametrize("block", [10, 128])
def test_add_linear(block, width, inner, dtype):
    def build(ops):
        up = ops.matrix(randn(inner, width) / width**0.5)
        down = ops.matrix(randn(width, inner, seed=1) / inner**0.5, randn(width))
        return lambda x: ops.add_linear(x, ops.linear(x, up), down, block)

    check(build, width, dtype)


@pytest.mark.parametrize("activation", ["silu", "gelu"])
@pytest.mark.parametrize("op", ["activated_linear", "gated_linear"])
def test_an_activation_gives_the_same_bits_fused_or_not(op, activation):
    check(linear_layer(op, True, 131, 97, activation), 131, torch.float32)
    ops, is_gated = backends(torch.float32)[1], op == "gated_linear"
    gate, up = randn(97, 131), randn(97, 131, seed=1)
    fused = ops.gated_matrix(gate, up, None) if is_gated else ops.matrix(up)
    plain = ops.paired_matrix(gate, up, None) if is_gated else fused
    together, apart = (
        ops.compile(forward, 131, 9)((), randn(9, 131))
        for forward in (
            lambda x: getattr(ops, op)(x, fused, activation),
            lambda x: ops.activate(ops.linear(x, plain), activation, is_gated),
        )
    )
    assert torch.equal(together, apart)


@pytest.mark.parametrize("cap", [None, 0.3, 30.0])
def test_scaling_and_soft_caps(cap):
    check(lambda ops: lambda x: ops.scale(x, 7.0, cap), 77, torch.float32)


@pytest.mark.parametrize("has_norm", [False, True])
def test_a_branch_is_normed_and_multiplied_before_it_is_added(has_norm):
    branch = Branch(Norm(randn(45), None, 1e-6) if has_norm else None, 0.22)

    def build(ops):
        matrix = ops.matrix(randn(45, 45) / 7, randn(45, seed=1))
        return lambda x: ops.add_linear(x, ops.as_input(x), matrix, 10, branch)

    check(build, 45, torch.float32)


@pytest.mark.parametrize("first", [0, 2])
def test_norms_across_heads(first):
    heads = Heads(queries=4, kv=2, size=10, group=3, skipped=first, first=first, total=9)
    norms = Norm(randn(40), None, 1e-6), Norm(randn(20), None, 1e-6)
    check(lambda ops: lambda x: ops.norm_across_heads(x, heads, norms), 80, torch.float32)


@pytest.mark.parametrize(
    ("count", "per_token", "held", "gating", "dtype"),
    [
        (8, 2, range(8), "softmax_of_chosen", torch.float16),
        (40, 8, range(5, 23), "softmax", torch.bfloat16),
        (3, 3, range(2, 3), "softmax", torch.float32),
        (4, 1, range(0), "softmax_of_chosen", torch.float32),
    ],
)
def test_experts(count, per_token, held, gating, dtype):
    check(mixture_layer(70, 45, count, per_token, held, gating), 70, dtype)


def test_an_expert_with_more_rows_than_a_band_gives_each_what_it_gives_alone():
    ops, x = backends(torch.float16)[-1], randn(150, 70)
    program = ops.compile(mixture_layer(70, 45, 3, 2, range(3), "softmax")(ops), 70, len(x))
    together = program((), x).clone()
    assert torch.equal(torch.cat([program((), row[None]).clone() for row in x]), together)


def test_tied_experts_go_by_their_ids_and_the_others_are_not_read():
    def weights(expert):
        fill = math.nan if expert > 1 else 0.1
        return torch.full((8, 6), fill), torch.full((8, 6), fill), torch.full((6, 8), fill)

    def build(ops):
        mixture = Mixture(
            ops.matrix(torch.zeros(5, 6)), ops.expert_matrices(5, weights), range(5), 2, "softmax"
        )
        return lambda x: ops.add_experts(x, x, [mixture], "silu", 4)

    check(build, 6, torch.float32)


def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other():
    x = randn(4, 70)
    for ops in backends(torch.float32)[1:]:
        program = ops.compile(mixture_layer(70, 45, 8, 2, range(8), "softmax")(ops), 70, 4)
        clean = program((), x).clone()
        found = program((), x * torch.tensor([[1], [math.nan], [math.inf], [1]]))
        assert torch.equal(found[::3], clean[::3])
        assert not found[1:3].isfinite().any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_chunk_gets_its_own_adapter(dtype):
    sizes, results = [len(chunk.tokens) for chunk in ADAPTED_CHUNKS], []
    x = randn(sum(sizes), 50)
    for ops in backends(dtype, adapter_slots=3, adapter_rank=40):
        program = ops.compile(adapted_mlp(50, 600)(ops), 50, len(x))
        results.append(program(ADAPTED_CHUNKS, x.clone()).clone())
    assert_agreement(results)
    for chunk, rows, among_others in zip(
        ADAPTED_CHUNKS, x.split(sizes), results[-1].split(sizes), strict=True
    ):
        assert torch.equal(program([chunk], rows), among_others)
        is_plain = torch.equal(program([Chunk(chunk.tokens, 0, [0])], rows), among_others)
        assert is_plain == (chunk.adapter in (None, 2))
    with pytest.raises(ValueError, match="no adapter slot 3"):
        program([Chunk([0], 0, [0], adapter=3)], x[:1])


@pytest.mark.parametrize("width", [3, 32, 90, 577])
@pytest.mark.parametrize("has_bias", [False, True])
def test_norms(has_bias, width):
    norm = Norm(randn(width), randn(width, seed=1) if has_bias else None, 1e-5)
    check(lambda ops: lambda x: ops.norm(x, norm), width, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES)
def test_embedding_and_positions(dtype):
    chunks = [Chunk([0, 39, 40, 72, 109, 110], 0, [0]), Chunk([55, 41], 33, [1, 2])]

    def embed(ops):
        table, positions = ops.matrix(randn(70, 19)), ops.vector(randn(35, 19))
        program = ops.compile(lambda _: ops.add_positions(ops.embed(table, 40), positions), 19, 8)
        return program(chunks, None)

    assert_agreement([embed(ops) for ops in backends(dtype)], tolerance=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [1, 21, 64, 150])
@pytest.mark.parametrize(
    ("heads", "has_norms", "rotates"),
    [
        (Heads(queries=1, kv=1, size=2, group=1, skipped=0), False, True),
        (Heads(queries=9, kv=3, size=64, group=3, skipped=0), False, True),
        (Heads(queries=4, kv=2, size=38, group=3, skipped=2), True, True),
        (Heads(queries=3, kv=3, size=11, group=1, skipped=0), False, False),
        (Heads(queries=28, kv=1, size=16, group=28, skipped=0), False, True),
    ],
)
def test_attention(heads, has_norms, rotates, window, dtype):
    rope = {"rope_type": "default", "rope_theta": 100.0}
    norms = tuple(Norm(1 + randn(heads.size, seed=s) / 4, None, 1e-6) for s in (1, 2))
    rotations = rotation_table(rope, heads.size, 150) if rotates else None
    attention = Attention(heads, 150, window, rotations, norms if has_norms else None)
    qkv = randn(2, 150, (heads.queries + 2 * heads.kv) * heads.size)
    tables = [[7, 2, 11, 0, 5], [1, 15, 3, 9, 4]]

    def attend(ops, edges):
        """Two sequences side by side, in chunks."""
        cache = ops.cache(attention)
        program = ops.compile(lambda x: ops.attention(x, cache), qkv.shape[2], 300)
        parts = []
        for start, end in itertools.pairwise(edges):
            chunks = [Chunk([0] * (end - start), start, blocks) for blocks in tables]
            mixed = program(chunks, qkv[:, start:end].flatten(0, 1).clone())
            parts.append(mixed.unflatten(0, (2, -1)).clone())
        return torch.cat(parts, dim=1)

    results = [attend(ops, [0, 150]) for ops in backends(dtype)]
    results += [attend(ops, [0, 1, 31, 33, 97, 98, 99, 150]) for ops in backends(dtype)[1:]]
    # A key that differs in its last float32 bit may round to another 16-bit number.
    assert_agreement(results, max(2e-5, 2 * torch.finfo(dtype).eps))


def test_attention_with_a_cap_and_narrow_rotations_reads_no_block_outside_its_window():
    short, long = (randn(150, 6, seed=seed) for seed in (1, 2))
    attention = Attention(Heads(4, 2, 16, 2, 0), 150, 21, short, None, long, 0.7, 2.0)
    qkv, results = randn(2, 150, 128), []
    for ops in backends(torch.float32, window_blocks=11):
        cache, parts = ops.cache(attention), []
        cache.keys.fill_(math.nan), cache.values.fill_(math.nan)  # block 0 stays so
        program = ops.compile(lambda x, o=ops, c=cache: o.attention(x, c), 128, 300)
        for start, end in itertools.pairwise([0, 52, 53, 84, 150]):
            freed = max(0, start - 20) // 32
            tables = [[0] * freed + list(range(first + freed, first + 5)) for first in (1, 6)]
            chunks = [
                Chunk([0] * (end - start), start, [15] * 5, window_blocks=table, is_long=is_long)
                for table, is_long in zip(tables, (False, True), strict=True)
            ]
            parts.append(program(chunks, qkv[:, start:end].flatten(0, 1).clone()).clone())
        results.append(torch.cat(parts))
    assert_agreement(results, tolerance=1e-4)


def exact_sums(x, instruction_set):
    ops = NativeOps(Storage(torch.float32, torch.float32, 1), None, 1, instruction_set)
    same, total = ops.matrix(torch.eye(4)), ops.matrix(torch.ones(4, 4))
    program = ops.compile(lambda r: ops.add_linear(r, ops.linear(r, same), total, 1), 4, 1)
    return program((), torch.tensor([x]))[0, -1].item()


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_exact_sums_never_wrap_around(instruction_set):
    assert exact_sums([2.0**25, 2.0**-20, -(2.0**25), 0], instruction_set) == 2.0**-20
    for large in (1e9, -1e12, 3e18, -1e29):
        assert exact_sums([large, large, large, 0], instruction_set) == pytest.approx(3 * large)
    for broken in (1e38, math.inf, -math.inf, math.nan):
        assert not math.isfinite(exact_sums([broken, 1, 1, 0], instruction_set))


@pytest.mark.parametrize(
    "chunk",
    [Chunk([0], 0, [16]), Chunk([0], 32, [0]), Chunk([0], 64, [0, 1, 2]), Chunk([0] * 9, 0, [0])],
)
def test_a_batch_that_would_leave_the_buffers_is_refused(chunk):
    ops = backends(torch.float32)[1]
    cache, table = ops.cache(Attention(Heads(1, 1, 2, 1, 0), 64, 64)), ops.matrix(randn(3, 6))
    program = ops.compile(lambda _: ops.attention(ops.embed(table, 0), cache), 6, 8)
    with pytest.raises(ValueError, match=r"outside the KV cache|where 8 fit"):
        program([chunk], None)


def test_a_stack_of_several_dtypes_is_rewritten_whole_by_weights_of_one():
    old = [randn(32, 8, seed=seed).to(dtype) for seed, dtype in enumerate(DTYPES)]
    new = [randn(32, 8, seed=seed).half() for seed in (5, 6, 7)]
    for ops in backends(torch.float16):
        matrix = ops.stacked_matrix(old, None)
        program = ops.compile(lambda x, o=ops, m=matrix: o.linear(x, m), 8, 8)
        ops.rewrite(matrix, lambda o=ops: o.stacked_matrix(new, None))
        assert torch.equal(program((), torch.eye(8)), torch.cat(new).T.float())
