"""Each CUDA op against the PyTorch one, under Triton's interpreter and on a GPU."""

import itertools
from unittest import mock

import pytest
import torch

from rankwise.serve._adapter import LowRank
from rankwise.serve._kernels.cuda.batch import KernelLimits, most_numbers, pack
from rankwise.serve._kernels.cuda.program import GraphedProgram, graph_sizes
from rankwise.serve._kernels.ops import PLAIN, Attention, Branch, Heads, Mixture, Norm, Storage
from rankwise.serve._kernels.reference import ReferenceOps
from rankwise.serve._models.rope import rotation_table
from rankwise.serve._step import BLOCK_TOKENS, Chunk
from testkit.gpus import HEAVY_PLACES, PLACES, gpu_worker
from testkit.layers import linear_layer, randn

ROPE = {"rope_type": "default", "rope_theta": 100.0}


@pytest.fixture(scope="module", params=PLACES)
def run(request):
    with gpu_worker(request.param) as run:
        yield run


def dtypes(device):
    """The interpreter can't multiply bfloat16."""
    return [torch.float32, torch.float16] + [torch.bfloat16] * (device.type == "cuda")


def cuda_ops(device, dtype, processors=2, **storage):
    from rankwise.serve._kernels.cuda.ops import CudaOps

    return CudaOps(Storage(dtype, dtype, blocks=16, **storage), None, device, processors)


def compare(device, compute, dtype, **options):
    """`compute` takes a backend and returns a tensor."""
    ops = cuda_ops(device, dtype, **options)
    found, expected = compute(ops).float().cpu(), compute(ReferenceOps(ops.storage, None))
    tolerance = max(2e-5, 8 * torch.finfo(dtype).eps)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def compare_rows(device, build, width, rows=11):
    """`build` takes a backend and returns a forward function."""
    x = randn(rows, width)
    for dtype in dtypes(device):
        compare(device, lambda ops: ops.compile(build(ops), width, rows)((), x.clone()), dtype)


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (7, 33), (131, 0), (64, 1100)])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("op", ["linear", "activated_linear", "gated_linear"])
def test_linear_layers(run, op, has_bias, inputs, outputs):
    build = linear_layer(op, has_bias, inputs, outputs)
    run(compare_rows, build, inputs)


@pytest.mark.parametrize(
    ("op", "activation"), [("gated_linear", "gelu"), ("activated_linear", "silu")]
)
def test_the_other_activations(run, op, activation):
    run(compare_rows, linear_layer(op, True, 7, 33, activation), 7)


@pytest.mark.parametrize("width", [3, 577, 4100])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("steps", ["n", "a", "an", "aan", "ana"])
def test_norms_and_the_additions_that_they_take_on(run, steps, has_bias, width):
    def build(ops):
        bias = ops.vector(randn(width, seed=1)) if has_bias else None
        norm = Norm(ops.vector(randn(width)), bias, 1e-5)
        up = ops.matrix(randn(5, width) / width**0.5)
        down = ops.matrix(randn(width, 5, seed=1) / 5, randn(width) if has_bias else None)

        def forward(x):
            result = inner = x
            for step in steps:
                if step == "n":
                    result = inner = ops.norm(x, norm)
                else:
                    result = x = ops.add_linear(x, ops.linear(inner, up), down, 1)
            return result

        return forward

    run(compare_rows, build, width, 6)


@pytest.mark.parametrize("then", ["norm", "as_input", "addition", "end"])
@pytest.mark.parametrize(("has_norm", "multiplier"), [(True, 1), (False, 2**-17), (True, 0.22)])
def test_a_branch_may_pass_float16s_range_before_it_shrinks(run, has_norm, multiplier, then):
    def build(ops):
        norm, post_norm = (Norm(ops.vector(randn(77, seed=s)), None, 1e-5) for s in (1, 2))
        branch = Branch(post_norm if has_norm else None, multiplier)
        down = ops.matrix(randn(77, 77) * 8000, randn(77) * 8000)

        def forward(x):
            total = ops.add_linear(x, x, down, 1, branch)
            if then == "addition":
                return ops.add_linear(total, x, down, 1, branch)
            if then == "norm":
                return ops.norm(total, norm)
            return ops.as_input(total) if then == "as_input" else total

        return forward

    assert (randn(11, 77) @ randn(77, 77).T * 8000).max() > torch.finfo(torch.float16).max
    run(compare_rows, build, 77)


def test_logits_are_not_rounded_to_16_bits(run):
    def body(device):
        for dtype in dtypes(device):
            ops, x, weight = cuda_ops(device, dtype), randn(3, 64).to(dtype), randn(301, 64)
            found = ops.logits(x.to(device), ops.matrix(weight)).cpu()
            expected = x.float() @ weight.to(dtype).float().T
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)

    run(body)


def test_embedding_and_positions(run):
    chunks = [Chunk([0, 39, 40, 72, 109, 110], 0, [0]), Chunk([55, 41], 33, [1, 2])]

    def embed(ops):
        table, positions = ops.matrix(randn(70, 1900)), ops.vector(randn(35, 1900))
        program = ops.compile(lambda _: ops.add_positions(ops.embed(table, 40), positions), 1900, 8)
        return program(chunks, None)

    run(lambda device: [compare(device, embed, dtype) for dtype in dtypes(device)])


def attention_of(ops, heads, has_norms, rotates, window):
    norms = [Norm(ops.vector(1 + randn(heads.size, seed=s) / 4), None, 1e-6) for s in (1, 2)]
    rotations = rotation_table(ROPE, heads.size, 150) if rotates else None
    cache = ops.cache(Attention(heads, 150, window, rotations, norms if has_norms else None))
    width = (heads.queries + 2 * heads.kv) * heads.size
    return ops.compile(lambda x: ops.attention(x, cache), width, 300), width


def compare_attention(device, kinds, heads, *traits):
    tables = [[7, 2, 11, 0, 5], [1, 15, 3, 9, 4]]
    # Two sequences side by side, so that a step has prompts, decoded tokens, or both.
    edges = [[0, 1, 31, 33, 129, 130, 131], [0, 1, 2, 40, 41, 42, 70]]

    def attend(ops):
        program, width = attention_of(ops, heads, *traits)
        qkv, results = randn(2, 131, width).to(ops.storage.weights).float(), []
        for spans in zip(*map(itertools.pairwise, edges), strict=True):
            chunks = [
                Chunk([0] * (b - a), a, own) for (a, b), own in zip(spans, tables, strict=True)
            ]
            rows = torch.cat([own[a:b] for (a, b), own in zip(spans, qkv, strict=True)])
            results.append(program(chunks, rows))
        return torch.cat(results)

    for dtype in dtypes(device)[kinds]:
        compare(device, attend, dtype, processors=2 if device.type == "cpu" else 132)


HEADS = [
    (Heads(queries=1, kv=1, size=2, group=1, skipped=0), False, True),
    (Heads(queries=4, kv=2, size=38, group=3, skipped=2), True, True),
    (Heads(queries=2, kv=2, size=11, group=1, skipped=0), False, False),
    (Heads(queries=28, kv=1, size=16, group=28, skipped=0), False, True),
    (Heads(queries=8, kv=2, size=128, group=4, skipped=0), False, True),
    (Heads(queries=2, kv=1, size=256, group=2, skipped=0), True, True),
]


@pytest.mark.parametrize(("case", "window"), list(zip(HEADS, [1, 21, 64, 150], strict=False)))
def test_attention(run, case, window):
    run(compare_attention, slice(1, None), *case, window)


@pytest.mark.parametrize("run", HEAVY_PLACES, indirect=True, scope="module")
@pytest.mark.parametrize("window", [1, 21, 64, 150])
@pytest.mark.parametrize("case", HEADS)
def test_attention_with_every_window_and_dtype(run, case, window):
    run(compare_attention, slice(None), *case, window)


@pytest.mark.parametrize(
    ("rotated", "traits"),
    [(10, {"cap": 2.0, "multiplier": 0.6}), (38, {"cap": 1e5}), (2, {"multiplier": 0.05})],
)
def test_attention_with_a_scale_a_cap_and_two_narrow_rotation_tables(run, rotated, traits):
    heads = HEADS[1][0]
    width = (heads.queries + 2 * heads.kv) * heads.size
    short, long = (rotation_table(ROPE | {"rope_theta": x}, rotated, 150) for x in (100.0, 7.0))

    def attend(ops):
        norms = [Norm(ops.vector(1 + randn(heads.size, seed=s) / 4), None, 1e-6) for s in (1, 2)]
        cache = ops.cache(Attention(heads, 150, 150, short, norms, 1.1 * long, **traits))
        program, results = ops.compile(lambda x: ops.attention(x, cache), width, 18), []
        for start, count in [(0, 9), (9, 1)]:
            chunks = [Chunk([0] * count, start, [own], is_long=bool(own)) for own in (1, 0)]
            results.append(program(chunks, randn(2 * count, width)))
        return torch.cat(results)

    run(lambda device: [compare(device, attend, dtype) for dtype in dtypes(device)])


@pytest.mark.parametrize("window_blocks", [0, 20])
def test_blocks_that_have_left_the_window_are_not_read(run, window_blocks):
    heads, window, own, spare = Heads(2, 1, 8, 2, 0), 21, [7, 2, 11, 0], 5

    def attend(ops):
        cache = ops.cache(Attention(heads, 150, window))
        for each in (cache.keys, cache.values):
            each.fill_(torch.nan)
        program, results = ops.compile(lambda x: ops.attention(x, cache), 32, 60), []
        for start, end in itertools.pairwise([0, 52, 53, 60, 116, 117]):
            freed = max(start + 1 - window, 0) // BLOCK_TOKENS
            table = [spare] * freed + own[freed:]
            tables = ([spare] * 4, [x + 8 for x in table]) if window_blocks else (table, None)
            chunk = Chunk([0] * (end - start), start, tables[0], window_blocks=tables[1])
            results.append(program([chunk], randn(end - start, 32, seed=start)))
        return torch.cat(results)

    run(lambda device: compare(device, attend, torch.float16, window_blocks=window_blocks))


def expert_weights(expert, width=70, inner=37):
    gate, up = (randn(inner, width, seed=3 * expert + s) / width**0.5 for s in (1, 2))
    return gate, up, randn(width, inner, seed=3 * expert) / inner**0.5


def mixture_of(ops, router, held, per_token, gating, read=expert_weights):
    experts = ops.expert_matrices(len(held), lambda index: read(held[index]))
    return Mixture(ops.matrix(router), experts, held, per_token, gating)


def whole_numbers(*shape, seed=0):
    """Their products are exact in every dtype, so all backends route alike, and ties are common."""
    return (randn(*shape, seed=seed) * 0.7).round()


@pytest.mark.parametrize(
    ("rows", "count", "held", "per_token", "gating", "activation", "is_shared"),
    [
        (1, 5, range(5), 2, "softmax", "silu", False),
        (11, 7, range(2, 5), 3, "softmax_of_chosen", "gelu", True),
        (11, 4, range(4, 4), 2, "softmax", "silu", False),
        (11, 4, range(0), 2, "softmax", "silu", True),
        (70, 3, range(3), 3, "sigmoid", "silu", False),  # more than one tile for an expert
        (140, 40, range(38, 40), 8, "softmax_of_chosen", "silu", False),  # grouped in two rounds
    ],
)
def test_mixtures_of_experts(run, rows, count, held, per_token, gating, activation, is_shared):
    router = whole_numbers(count, 70, seed=1) / 8
    router[-1] = router[1]

    def mix(ops):
        mixtures, branch = [mixture_of(ops, router, held, per_token, gating)], PLAIN
        if is_shared:
            mixtures += [mixture_of(ops, router[:1], range(1), 1, "sigmoid")]
            branch = Branch(multiplier=0.7)

        def forward(x):
            return ops.add_experts(x, x, mixtures, activation, 1, branch)

        return ops.compile(forward, 70, rows)((), whole_numbers(rows, 70))

    run(lambda device: [compare(device, mix, dtype) for dtype in dtypes(device)])


def test_a_row_that_is_not_finite_spoils_only_itself(run):
    def body(device):
        ops, x = cuda_ops(device, torch.float32), randn(4, 70)
        mixtures = [mixture_of(ops, randn(5, 70), range(5), 2, "softmax_of_chosen")]
        program = ops.compile(
            lambda x: ops.add_experts(torch.zeros_like(x), x, mixtures, "silu", 1), 70, 4
        )
        clean = program((), x)
        x[1, 3], x[2, 5] = torch.nan, torch.inf
        spoilt = program((), x)
        assert torch.equal(spoilt[[0, 3]], clean[[0, 3]])
        assert spoilt[1:3].isnan().all()

    run(body)


@pytest.mark.parametrize("run", ["interpreter"], indirect=True, scope="module")
def test_only_routed_experts_are_read_and_padding_routes_to_none(run):
    def body(device):
        from triton.runtime.interpreter import InterpreterBuilder

        ops, load, addresses = (
            cuda_ops(device, torch.float32),
            InterpreterBuilder.create_masked_load,
            [],
        )
        mixture = mixture_of(ops, torch.eye(6, 70), range(6), 2, "softmax")
        eager = ops.compile(lambda x: ops.add_experts(x, x, [mixture], "silu", 1), 70, 4)
        graphed = GraphedProgram(eager, [4], wait=lambda: None)

        def noted(builder, pointers, mask, *others):
            addresses.append(torch.from_numpy(pointers.data[mask.data].astype("int64")))
            return load(builder, pointers, mask, *others)

        with mock.patch.object(InterpreterBuilder, "create_masked_load", noted):
            graphed([Chunk([0], 0, [0])], torch.eye(70)[[3]] + torch.eye(70)[[5]])
        for stacked in mixture.experts:
            experts = (torch.cat(addresses) - stacked.data_ptr()) // stacked[0].nbytes
            assert set(experts.tolist()) & set(range(6)) == {3, 5}

    run(body)


def test_experts_are_rewritten_in_place_with_no_second_copy(run):
    def body(device):
        ops, first = cuda_ops(device, torch.float32), [0]

        def load():
            return ops.expert_matrices(3, lambda index: expert_weights(first[0] + index))

        held, first[0] = load(), 5
        with mock.patch.object(torch, "empty", side_effect=AssertionError):
            ops.rewrite(held, load)
        for rewritten, fresh in zip(held, load(), strict=True):
            assert torch.equal(rewritten, fresh)
            assert rewritten.data_ptr() != fresh.data_ptr()

    run(body)


ADAPTERS = {"adapter_slots": 3, "adapter_rank": 20}


def low_ranks(inputs, outputs, ranks, seed=0):
    def part(size, rank, seed):
        a, b = randn(rank, inputs, seed=seed), randn(size, rank, seed=seed + 1)
        return LowRank(a / max(inputs, 1) ** 0.5, b / rank**0.5, 0.5 + seed / 16)

    parts = enumerate(zip(outputs, ranks, strict=False), seed)
    return [rank and part(size, rank, own) for own, (size, rank) in parts]


def chunks_with(*adapters_and_counts):
    return [Chunk([0] * count, 0, [0], adapter=slot) for slot, count in adapters_and_counts]


@pytest.mark.parametrize(("inputs", "outputs"), [(300, [140, 9, 9]), (7, [0, 0]), (0, [5])])
def test_adapters_of_different_ranks_share_a_batch(run, inputs, outputs):
    chunks = chunks_with((1, 2), (None, 3), (0, 1), (1, 17), (2, 1))
    given = randn(24, sum(outputs))

    def adapt(ops):
        slots = ops.adapter_slots(inputs, outputs)
        for seed, (slot, ranks) in enumerate([(0, [20] * 3), (0, [3, None, 1]), (1, [8, 20, 17])]):
            ops.write_adapter(slots, slot, low_ranks(inputs, outputs, ranks, seed))
        program = ops.compile(
            lambda x: ops.add_adapters(given.to(x, copy=True), x, slots), inputs, 24
        )
        result = program(chunks, randn(24, inputs))
        assert torch.equal(result[[2, 3, 4, 23]].cpu(), given[[2, 3, 4, 23]])
        return result

    run(lambda device: [compare(device, adapt, dtype, **ADAPTERS) for dtype in dtypes(device)])


@pytest.mark.parametrize("has_norm", [False, True])
def test_an_adapter_adds_to_a_branch_before_its_norm(run, has_norm):
    def adapt(ops):
        slots, down = ops.adapter_slots(33, [33]), ops.matrix(randn(33, 33) / 6, randn(33))
        ops.write_adapter(slots, 2, low_ranks(33, [33], [4]))
        branch = Branch(Norm(ops.vector(randn(33)), None, 1e-5)) if has_norm else PLAIN
        program = ops.compile(lambda x: ops.add_linear(x, x, down, 1, branch, slots), 33, 5)
        return program(chunks_with((2, 3), (None, 2)), randn(5, 33))

    run(lambda device: [compare(device, adapt, dtype, **ADAPTERS) for dtype in dtypes(device)])


def test_a_graph_follows_new_routes_adapters_and_window_blocks(run):
    def replay(ops):
        heads, slots = Heads(3, 1, 14, 3, 0), ops.adapter_slots(70, [42, 14, 14])
        short, long = (rotation_table(ROPE | {"rope_theta": x}, 14, 150) for x in (100.0, 7.0))
        cache = ops.cache(Attention(heads, 150, 21, short, long_rotations=long))
        mixtures = [mixture_of(ops, randn(4, 70), range(1, 4), 2, "softmax")]
        out = ops.matrix(randn(70, 42) / 7)

        def forward(x):
            mixed = ops.attention(ops.add_adapters(x.clone(), x, slots), cache)
            x = ops.add_linear(x, mixed, out, 1)
            return ops.add_experts(x, ops.as_input(x), mixtures, "silu", 1)

        program, results = ops.compile(forward, 70, 4), []
        if not isinstance(ops, ReferenceOps):
            program = GraphedProgram(program, [4], wait=lambda: None)
        for step, adapters in enumerate([[0, None, 1], [1, 1]]):
            ops.write_adapter(slots, step, low_ranks(70, [42, 14, 14], [5, 2, 18], step))
            chunks = [
                Chunk([0], step, [0], window_blocks=[17 + row], adapter=slot, is_long=row == 1)
                for row, slot in enumerate(adapters)
            ]
            results.append(program(chunks, randn(len(chunks), 70, seed=step)).clone())
        return torch.cat(results)

    run(lambda device: compare(device, replay, torch.float32, window_blocks=20, **ADAPTERS))


def test_a_graph_replays_other_batches_and_its_padding_touches_nothing(run):
    def body(device):
        heads = HEADS[1][0]
        width = (heads.queries + 2 * heads.kv) * heads.size
        ops = cuda_ops(device, torch.float32, processors=1)
        attention = Attention(heads, 150, 150, rotation_table(ROPE, heads.size, 150))
        table, caches = ops.matrix(randn(50, width)), [ops.cache(attention) for _ in range(2)]
        for cache in caches:
            cache.keys.copy_(randn(*cache.keys.shape))
            cache.values.copy_(randn(*cache.keys.shape, seed=1))
        passes = []

        def program_on(cache):
            def forward(x):
                passes.append(cache)
                return ops.attention(x + ops.embed(table, 0), cache)

            return ops.compile(forward, width, 8)

        eager = program_on(caches[0])
        graphed = GraphedProgram(program_on(caches[1]), [1, 4], wait=lambda: None)
        tables = [[0, 1, 2, 3, 4], [15], [9, 7], [5], [6]]
        steps = [([140, 3, 32, 0], 0), ([2, 4, 33], 0), ([149], 0), ([7, 5], 0), ([1] * 5, 1)]
        for seed, (positions, eager_passes) in enumerate(steps):
            chunks = [Chunk([(p + seed) % 50], p, tables[i]) for i, p in enumerate(positions)]
            rows = randn(len(chunks), width, seed=seed)
            expected = eager(chunks, rows)
            passes.clear()
            torch.testing.assert_close(graphed(chunks, rows), expected)
            assert len(passes) == eager_passes
            assert torch.equal(caches[0].keys, caches[1].keys)
            assert torch.equal(caches[0].values, caches[1].values)

    run(body)


@pytest.mark.parametrize("most", [1, 3, 8, 100, 256, 4096])
def test_graph_sizes_cover_every_batch_with_little_padding(most):
    sizes = graph_sizes(most)
    assert sizes == sorted(set(sizes))
    assert sizes[-1] == min(most, 512)
    assert all(b <= max(8, 1.5 * (a + 1)) for a, b in itertools.pairwise(sizes))


@pytest.mark.parametrize("window_blocks", [0, 1])
@pytest.mark.parametrize("size", [1, 2, 3, 12])
def test_a_padded_batch_keeps_its_layout_and_fits_its_buffer(size, window_blocks):
    limits = KernelLimits(150, cache_blocks=16, tile_tokens=4, window_blocks=window_blocks)
    longest = Chunk([0], 149, [1, 2, 3, 4, 5, 6], window_blocks=[0] * 6)
    for count in range(size + 1):
        packed = pack([longest] * count, limits, padding=size - count)
        assert packed.sections == pack((), limits, padding=size).sections
        assert all(section.start % 4 == 0 for section in packed.sections)
        assert len(packed.numbers) <= most_numbers(size, limits)


@pytest.mark.parametrize(
    "chunk",
    [Chunk([0], 0, [16]), Chunk([0], 0, [-1]), Chunk([0], 32, [0]), Chunk([0], 64, [0, 1, 2])],
)
def test_a_batch_that_would_leave_the_cache_is_refused(chunk):
    with pytest.raises(ValueError, match="outside the KV cache"):
        pack([chunk], KernelLimits(positions=64, cache_blocks=16, tile_tokens=4))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"window_blocks": [2]}, "outside the KV cache"),
        ({"window_blocks": None}, "too few blocks"),
        ({"window_blocks": [1], "adapter": 3}, "no adapter slot 3"),
    ],
)
def test_a_window_block_or_an_adapter_that_does_not_exist_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        pack([Chunk([0], 0, [9], **fields)], KernelLimits(64, 16, 4, 2, adapter_slots=3))
