"""Seeded layers, for comparing one backend's ops with another's."""

import torch

from rankwise.serve._adapter import LowRank
from rankwise.serve._kernels.ops import Mixture
from rankwise.serve._step import Chunk

# For `adapted_mlp`, whose last slot is empty.
ADAPTED_CHUNKS = [
    Chunk([0] * rows, 0, [0], adapter=slot)
    for rows, slot in [(1, 0), (7, 0), (2, None), (70, 1), (1, 2), (1, 0)]
]


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def linear_layer(op, has_bias, inputs, outputs, activation=None):
    """Gives `build(ops)`, which makes the layer's forward function on that backend."""
    weights = [randn(outputs, inputs, seed=seed) / inputs**0.5 for seed in (1, 2)]
    activation = activation or ("silu" if op == "gated_linear" else "gelu")
    biases = (randn(outputs, seed=3), randn(outputs, seed=4)) if has_bias else None

    def build(ops):
        if op == "gated_linear":
            matrix = ops.gated_matrix(*weights, biases)
        else:
            matrix = ops.matrix(weights[0], biases and biases[0])
        extra = [] if op == "linear" else [activation]
        return lambda x: getattr(ops, op)(x, matrix, *extra)

    return build


def _matrix(outputs, inputs, seed):
    return randn(outputs, inputs, seed=seed) / inputs**0.5


def mixture_layer(width, inner, count, per_token, held, gating, matrix=_matrix):
    """Some experts and a shared one. `matrix(outputs, inputs, seed)` makes their weights."""

    def expert(seed):
        shapes = (inner, width), (inner, width), (width, inner)
        return tuple(matrix(*shape, 3 * seed + index) for index, shape in enumerate(shapes))

    def build(ops):
        routed = ops.expert_matrices(len(held), lambda index: expert(held[index]))
        shared = ops.expert_matrices(1, lambda _: expert(count))
        mixtures = [
            Mixture(ops.matrix(_matrix(count, width, 0)), routed, held, per_token, gating),
            Mixture(ops.matrix(_matrix(1, width, 0)), shared, range(1), 1, "sigmoid"),
        ]
        return lambda x: ops.add_experts(x, x, mixtures, "silu", 32)

    return build


def adapted_mlp(width, inner):
    """A gated MLP with three slots for adapters, of ranks up to 40."""

    def low_rank(outputs, inputs, rank):
        return rank and LowRank(_matrix(rank, inputs, 5), _matrix(outputs, rank, 6), 8 / (rank + 8))

    def build(ops):
        first = ops.paired_matrix(_matrix(inner, width, 1), _matrix(inner, width, 2), None)
        second = ops.matrix(_matrix(width, inner, 3))
        into, out_of = ops.adapter_slots(width, [inner] * 2), ops.adapter_slots(inner, [width])
        # The first slot is written twice, and must keep nothing of the first time.
        for slot, ranks in [(0, (9, 9, 9)), (0, (None, 3, 1)), (1, (40, 16, 33))]:
            ops.write_adapter(into, slot, [low_rank(inner, width, rank) for rank in ranks[:2]])
            ops.write_adapter(out_of, slot, [low_rank(width, inner, ranks[2])])

        def forward(x):
            gated = ops.activate(ops.add_adapters(ops.linear(x, first), x, into), "silu", True)
            return ops.add_linear(x, gated, second, 128, adapters=out_of)

        return forward

    return build
