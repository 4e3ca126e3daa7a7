"""The kernels for quantised weights: right by each format's own values, and alike on all CPUs."""

import itertools

import gguf
import numpy as np
import pytest
import torch
from torch.nn import functional

from rankwise.serve._kernels import _native, quantized
from rankwise.serve._kernels.cpu.ops import NativeOps, instruction_sets
from rankwise.serve._kernels.ops import Storage
from rankwise.serve._kernels.quantized import Quantized, dequantize
from rankwise.serve._kernels.reference import ReferenceOps
from rankwise.serve._models.loaders.gguf.blocks import BLOCK_TYPES, unpack
from rankwise.serve._models.loaders.quantizer import Quantizer
from rankwise.serve._step import Chunk
from testkit.layers import mixture_layer, randn
from testkit.models import one_thread
from testkit.quantized import KINDS, WIDTH, random_weight

STORAGE = Storage(torch.float32, torch.float32, 1)
# Whole; from inside a superblock; and from and to the middle of a group.
SLICES = [range(WIDTH), range(128, 384), range(80, 400), range(250, 259)]


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(quantized, "_WEIGHTS_AT_A_TIME", 1)
    with one_thread():
        yield


def backends():
    threads = itertools.cycle((3, 1))
    return [NativeOps(STORAGE, None, next(threads), name) for name in instruction_sets()]


def rounded(x, kind, inputs, block=WIDTH):
    """The inputs as int8 has them, with a scale for each part of a group that one block has."""
    if kind == "fp8":
        return x.double()
    runs = itertools.groupby(inputs, lambda i: (i // 32, (i - inputs.start) // block))
    parts = x.split([len(list(run)) for _, run in runs], dim=1)
    peaks = [part.abs().amax(1, keepdim=True) for part in parts]
    pairs = zip(parts, peaks, strict=True)
    return torch.cat([(a.double() * (127 / b)).round() * (b / 127) for a, b in pairs], dim=1)


def check(build, x, expected):
    results = []
    for ops in backends():
        program = ops.compile(build(ops), x.shape[1], len(x))
        results.append(program((), x.clone()).clone())
        for rows in (1, 2, 7):
            assert torch.equal(program((), x[-rows:].clone()), results[-1][-rows:])
    assert all(torch.equal(other, results[0]) for other in results)
    tolerance = 1e-5 * expected.abs().max().item()
    torch.testing.assert_close(results[0].double(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_no_weight_changes_its_value(kind):
    for inputs in SLICES:
        weight, values = random_weight(kind, 70, inputs)
        # Only float32 scales have products that round.
        tolerance = 1e-6 * (kind == "int8-zeros")
        torch.testing.assert_close(dequantize(weight), values, atol=tolerance, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_an_embedding_gives_those_values(kind):
    weight, values = random_weight(kind, 70, range(500))
    for ops in backends():
        table = ops.matrix(weight)
        program = ops.compile(lambda _, ops=ops, table=table: ops.embed(table, 3), 500, 80)
        found = program([Chunk(list(range(75)), 0, [0])], None)
        assert torch.equal(found, functional.pad(dequantize(weight), (0, 0, 3, 2)))
    torch.testing.assert_close(found[3:73], values)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("op", ["linear", "activated_linear"])
def test_linear_layers(op, kind):
    inputs = range(WIDTH if op == "linear" else 90)
    (weight, values), bias, x = random_weight(kind, 70, inputs), randn(70), randn(67, len(inputs))
    expected = rounded(x, kind, inputs) @ values.double().T + bias

    def build(ops):
        matrix = ops.matrix(weight, bias)
        return lambda x: getattr(ops, op)(x, matrix)

    check(build, x, expected if op == "linear" else functional.gelu(expected, approximate="tanh"))


@pytest.mark.parametrize(
    ("gate", "up"), [*itertools.pairwise([*KINDS[:-1], KINDS[0]]), ("fp8", "fp8"), ("Q4_K", "fp8")]
)
def test_gate_and_up_may_differ_in_type(gate, up):
    (first, a), (second, b) = random_weight(gate, 41), random_weight(up, 41, seed=1)
    biases, x = (randn(41), randn(41, seed=1)), randn(9, WIDTH)
    exact = rounded(x, up, range(WIDTH))

    def build(ops):
        matrix = ops.gated_matrix(first, second, biases)
        return lambda x: ops.gated_linear(x, matrix)

    gates, ups = exact @ a.double().T + biases[0], exact @ b.double().T + biases[1]
    check(build, x, functional.silu(gates) * ups)


def test_a_stack_may_mix_types_and_floats():
    parts = [("Q4_K", 32), ("Q4_K", 40), ("Q4_K", 5), ("Q6_K", 64), ("fp8", 32), ("fp8", 3)]
    stack = [random_weight(kind, rows, seed=rows) for kind, rows in parts]
    floats, bias, x = randn(7, WIDTH), randn(183), randn(8, WIDTH)
    pairs = zip(parts, stack, strict=True)
    products = [rounded(x, kind, range(WIDTH)) @ v.double().T for (kind, _), (_, v) in pairs]

    def build(ops):
        matrix = ops.stacked_matrix([floats, *(weight for weight, _ in stack)], bias)
        return lambda x: ops.linear(x, matrix)

    check(build, x, torch.cat([x.double() @ floats.double().T, *products], dim=1) + bias)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("inputs", "block"), list(zip(SLICES, (64, 128, 80, 3), strict=True)))
def test_a_ranks_part_of_a_sum(inputs, block, kind):
    width = len(inputs)
    (weight, values), x = random_weight(kind, width, inputs), randn(9, width)

    def build(ops):
        same, matrix = ops.matrix(torch.eye(width)), ops.matrix(weight)
        return lambda x: ops.add_linear(x, ops.linear(x, same), matrix, block)

    check(build, x, x + rounded(x, kind, inputs, block) @ values.double().T)


@pytest.mark.parametrize("name", BLOCK_TYPES)
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_the_largest_codes_and_inputs_dont_saturate(byte, name):
    kind, inputs = BLOCK_TYPES[name], range(256)
    blocks = np.full((1, 256 // kind.format.span, kind.bytes), byte, np.uint8)
    for place in [-1] if name == "Q6_K" else [0, 1][: 1 + kind.format.has_mins]:
        blocks.view(np.float16)[..., place] = 1
    values = torch.tensor(gguf.dequantize(blocks.reshape(1, -1), gguf.GGMLQuantizationType[name]))
    weight = Quantized(kind.format, range(1), inputs, lambda _: unpack(kind, blocks, inputs))
    x = torch.tensor([[127.0], [-127.0]]).repeat(4, 256)

    def build(ops):
        matrix = ops.matrix(weight)
        return lambda x: ops.linear(x, matrix)

    check(build, x, x.double() @ values.double().T)


def test_an_outlier_coarsens_only_its_group_and_what_is_not_finite_stays_so():
    weight, values = random_weight("Q8_0", 4)
    x = randn(5, WIDTH)
    x[0, 0], x[1, 3], x[2, 40], x[3], x[4] = 1e4, torch.nan, -torch.inf, 0, 1e-42
    for ops in backends():
        matrix = ops.matrix(weight)
        found = ops.compile(lambda x, o=ops, m=matrix: o.linear(x, m), WIDTH, 5)((), x)
        torch.testing.assert_close(found[0], values @ x[0], atol=4 * values.max().item(), rtol=0)
        assert not found[1:3].isfinite().any()
        assert not found[3:].any()


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0"])
def test_quantising_at_load_makes_the_blocks_that_the_gguf_package_does(name):
    floats, kind = randn(200, 256).bfloat16().float(), gguf.GGMLQuantizationType[name]
    floats[0], floats[1, ::2], floats[1, 1::2] = 0, 2, -2  # no scale, and a tie for the largest
    floats[2, :32] = torch.tensor([127, *(i + 0.5 for i in range(-15, 16))])
    expected = torch.tensor(gguf.dequantize(gguf.quantize(floats.numpy(), kind), kind))
    quantizer = Quantizer(name.lower(), torch.float32)
    for inputs in (range(256), range(40, 99)):
        weight = quantizer.matrix("up", lambda *cuts: floats[cuts], range(200), inputs)
        assert torch.equal(dequantize(weight), expected[:, inputs])


def test_buffers_that_dont_fit_are_refused():
    def zeros(size):
        return np.zeros(size, np.uint8)

    def pack(panels=576, offset=0, shape=(1, 1, 4, 1, 0), sizes=(32, 2, 0, 0, 0)):
        _native.pack_panels(zeros(panels), offset, shape, *map(zeros, sizes))

    pack()
    for call in (
        lambda: pack(panels=575),
        lambda: pack(offset=1),
        lambda: pack(offset=-1),
        *(lambda s=s: pack(shape=s) for s in [(2, 1, 4, 1, 0), (1, 1, 7, 1, 0), (1, 1, 4, 0, 0)]),
        *(lambda s=s: pack(9999, sizes=s) for s in [(32, 3, 0, 0, 0), (32, 2, 1, 0, 0), (0,) * 5]),
        lambda: _native.unpack_gguf(2, zeros(18), zeros(31)),
        lambda: _native.unpack_gguf(2, zeros(19), zeros(32)),
        lambda: _native.unpack_gguf(10, zeros(84), zeros(256)),
        lambda: _native.quantize_gguf(8, zeros(128), zeros(33)),
        lambda: _native.quantize_gguf(12, zeros(1024), zeros(144)),
    ):
        with pytest.raises(ValueError, match="don't fit"):
            call()


@pytest.mark.parametrize("kinds", [["Q8_0"], ["fp8"], ["Q4_K", "Q5_K", "Q6_K"], ["Q4_0", "Q5_1"]])
def test_experts(kinds):
    """With three kinds, gate, up and down have one each. With two, the experts differ too."""

    def matrix(outputs, inputs, seed):
        return random_weight(kinds[seed % len(kinds)], outputs, range(inputs), seed)[0]

    build, x = mixture_layer(96, 70, 5, 3, range(1, 5), "softmax", matrix), randn(130, 96) / 8
    reference = ReferenceOps(STORAGE, None)
    expected = reference.compile(build(reference), 96, len(x))((), x.clone())
    results = []
    for ops in backends():
        program = ops.compile(build(ops), 96, len(x))
        results.append(program((), x.clone()).clone())
        assert torch.equal(program((), x[-2:].clone()), results[-1][-2:])
    assert all(torch.equal(other, results[0]) for other in results)
    assert (results[0] - expected).norm() < 0.02 * (expected - x).norm()  # inputs round to int8


def test_an_experts_bits_do_not_depend_on_how_its_neighbours_are_stored():
    """With expert parallelism a rank holds only some of them."""
    gates = ["Q4_0", "Q8_0", "floats", "Q6_K", "fp8", "Q4_0"]
    ups = [*gates[:-1], "floats"]

    def matrix(outputs, inputs, seed):
        kind = (gates, ups, gates)[seed % 3][seed // 3 % 6]
        weight, values = random_weight(kind.replace("floats", "Q8_0"), outputs, range(inputs), seed)
        return values if kind == "floats" else weight

    def output(ops, held):
        build = mixture_layer(96, 70, 6, 1, held, "softmax", matrix)
        return ops.compile(build(ops), 96, len(x))((), x.clone())

    x = randn(130, 96) / 8
    for ops in backends():
        together, none = output(ops, range(6)), output(ops, range(0))
        for expert in range(6):
            alone = output(ops, range(expert, expert + 1))
            assert (routed := (alone != none).any(dim=1)).any()
            assert torch.equal(alone[routed], together[routed])
