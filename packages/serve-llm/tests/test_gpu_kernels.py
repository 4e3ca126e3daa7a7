"""Each CUDA op against the PyTorch one, under Triton's interpreter and on a GPU."""

import itertools

import pytest
import torch

from rankwise.serve._kernels.cuda.batch import KernelLimits, most_numbers, pack
from rankwise.serve._kernels.cuda.program import GraphedProgram, graph_sizes
from rankwise.serve._kernels.ops import Attention, Heads, Norm, Storage
from rankwise.serve._kernels.reference import ReferenceOps
from rankwise.serve._models.rope import rotation_table
from rankwise.serve._step import Chunk
from testkit.gpus import PLACES, gpu_worker
from testkit.layers import linear_layer, randn

ROPE = {"rope_type": "default", "rope_theta": 100.0}


@pytest.fixture(scope="module", params=PLACES)
def run(request):
    with gpu_worker(request.param) as run:
        yield run


def dtypes(device):
    """The interpreter can't multiply bfloat16."""
    return [torch.float32, torch.float16] + [torch.bfloat16] * (device.type == "cuda")


def cuda_ops(device, dtype, processors=2):
    from rankwise.serve._kernels.cuda.ops import CudaOps

    return CudaOps(Storage(dtype, dtype, blocks=16), None, device, processors)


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


@pytest.mark.parametrize(
    "run",
    [pytest.param("interpreter", marks=pytest.mark.heavy), PLACES[1]],
    indirect=True,
    scope="module",
)
@pytest.mark.parametrize("window", [1, 21, 64, 150])
@pytest.mark.parametrize("case", HEADS)
def test_attention_with_every_window_and_dtype(run, case, window):
    run(compare_attention, slice(None), *case, window)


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


@pytest.mark.parametrize("size", [1, 2, 3, 12])
def test_a_padded_batch_keeps_its_layout_and_fits_its_buffer(size):
    limits = KernelLimits(positions=150, cache_blocks=16, tile_tokens=4)
    longest = Chunk([0], 149, [1, 2, 3, 4, 5, 6])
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
