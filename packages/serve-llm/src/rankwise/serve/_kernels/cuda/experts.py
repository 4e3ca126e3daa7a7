# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""A mixture of experts: route, multiply by expert, and add each row's picks in a fixed order."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rankwise.serve._kernels.cuda import grouped
from rankwise.serve._kernels.cuda.functions import sigmoid
from rankwise.serve._kernels.ops import Activation, Mixture

# With this many picks, a product still waits for its weights more than for the tensor cores.
_PRODUCT_TILE = grouped.ProductTile(picks=64, outputs=64, inputs=64)
_TILE = 1024


class StackedExperts(NamedTuple):
    gated: Tensor  # [expert, the gate's outputs and then the other's, width]
    down: Tensor  # [expert, width, inner size]


class Routing(NamedTuple):
    """Each is [row, choice]."""

    chosen: Tensor  # among the experts that are held, or -1
    weights: Tensor


def route(logits: Tensor, mixture: Mixture, positions: Tensor | None) -> Routing:
    """A row of padding, which has no position, goes to no expert."""
    (rows, count), padded = logits.shape, triton.next_power_of_2(logits.shape[1])
    weights = logits.new_empty((rows, mixture.per_token))
    chosen, at_once = torch.empty_like(weights, dtype=torch.int32), max(1, _TILE // max(padded, 16))
    _route[(triton.cdiv(rows, at_once),)](
        *(logits, positions, chosen, weights, rows, mixture.held.start, mixture.held.stop),
        EXPERTS=count,
        PADDED=padded,
        CHOICES=mixture.per_token,
        GATING=mixture.gating,
        ROWS=at_once,
    )
    return Routing(chosen, weights)


@triton.jit(do_not_specialize=["rows", "first_held", "end_held"])
def _route(
    logits,
    positions,
    chosen,
    weights,
    rows,
    first_held,
    end_held,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    CHOICES: tl.constexpr,
    GATING: tl.constexpr,
    ROWS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, PADDED)[None, :]
    exists = expert < EXPERTS
    logit = tl.load(logits + row * EXPERTS + expert, mask=(row < rows) & exists, other=0.0)
    # A NaN counts as the highest, so that every choice is made, and the result is NaN too.
    rank = tl.where(logit == logit, logit, float("inf"))
    peak = tl.max(tl.where(exists, rank, float("-inf")), axis=1)[:, None]
    choice = tl.full([ROWS, PADDED], -1, tl.int32)
    for number in range(CHOICES):
        is_free = exists & (choice < 0)
        best = tl.max(tl.where(is_free, rank, float("-inf")), axis=1)[:, None]
        first = tl.min(tl.where(is_free & (rank == best), expert, PADDED), axis=1)[:, None]
        choice = tl.where(expert == first, number, choice)

    if GATING == "sigmoid":
        weight = sigmoid(logit)
    else:
        is_counted = exists if GATING == "softmax" else choice >= 0
        odds = tl.exp(tl.where(is_counted, logit - peak, float("-inf")))
        weight = odds / tl.sum(odds, axis=1)[:, None]
    is_held = (expert >= first_held) & (expert < end_held)
    if positions is not None:
        is_held = is_held & (tl.load(positions + row, mask=row < rows, other=-1) >= 0)
    at, is_chosen = row * CHOICES + choice, (row < rows) & (choice >= 0)
    tl.store(chosen + at, tl.where(is_held, expert - first_held, -1), mask=is_chosen)
    tl.store(weights + at, weight, mask=is_chosen)


def add_routed(
    total: Tensor, x: Tensor, experts: StackedExperts, routes: Routing, activation: Activation
) -> None:
    """Adds to each row of `total` the weighted outputs of the experts that are held."""
    (rows, width), groups = x.shape, grouped.group(routes.chosen, len(experts.down))
    inner = x.new_empty((groups.picks, experts.down.shape[2]))
    grouped.multiply(x, experts.gated, groups, inner, _PRODUCT_TILE, gate=activation)
    outputs = total.new_empty((groups.picks, width))
    grouped.multiply(inner, experts.down, groups, outputs, _PRODUCT_TILE)
    columns = min(triton.next_power_of_2(width), _TILE)
    _add_picks[(triton.cdiv(rows, _TILE // columns), triton.cdiv(width, columns))](
        *(total, outputs, routes.chosen, routes.weights, rows),
        WIDTH=width,
        CHOICES=routes.chosen.shape[1],
        ROWS=_TILE // columns,
        COLUMNS=columns,
    )


@triton.jit(do_not_specialize=["rows"])
def _add_picks(
    total,
    outputs,
    chosen,
    weights,
    rows,
    WIDTH: tl.constexpr,
    CHOICES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, inside = total + row * WIDTH + column, (row < rows) & (column < WIDTH)
    mix = tl.load(at, mask=inside, other=0.0).to(tl.float32)
    for choice in range(CHOICES):
        pick = row * CHOICES + choice
        # The outputs of any other pick were never written, and may be NaN.
        is_held = tl.load(chosen + pick, mask=row < rows, other=-1) >= 0
        output = tl.load(outputs + pick * WIDTH + column, mask=inside & is_held, other=0.0)
        mix += output.to(tl.float32) * tl.load(weights + pick, mask=is_held, other=0.0)
    tl.store(at, mix.to(total.dtype.element_ty), mask=inside)
