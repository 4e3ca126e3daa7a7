"""Seeded layers, for comparing one backend's ops with another's."""

import torch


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
