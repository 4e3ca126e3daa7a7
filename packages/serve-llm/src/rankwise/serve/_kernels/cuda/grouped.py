# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Products in which each row has its own choice of matrices: of experts, or of an adapter.

A pick is one row's choice of one matrix. The picks are grouped by matrix on the GPU, so the host
launches enough programs for any grouping, and the spare ones end before they read a weight.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rankwise.serve._kernels.cuda.functions import activated
from rankwise.serve._kernels.ops import Activation

LEAST_SIDE = 16  # of a product on tensor cores
_PICKS_AT_A_TIME = 1024


class Groups(NamedTuple):
    members: Tensor  # [matrix, rows]: the picks of it, ascending; the rest is not written
    sizes: Tensor  # by matrix
    picks: int


class ProductTile(NamedTuple):
    """What one program takes at a time. It is the same for any batch, so one kernel serves all."""

    picks: int
    outputs: int
    inputs: int


def group(chosen: Tensor, count: int) -> Groups:
    """`chosen` has each row's matrices, all different. One outside `range(count)` is left out."""
    members, sizes = chosen.new_empty((count, len(chosen))), chosen.new_empty(count)
    _group[(count,)](chosen, members, sizes, chosen.numel(), len(chosen), PICKS=_PICKS_AT_A_TIME)
    return Groups(members, sizes, chosen.numel())


@triton.jit(do_not_specialize=["picks", "rows"])
def _group(chosen, members, sizes, picks, rows, PICKS: tl.constexpr):
    matrix = tl.program_id(0)
    own = members + matrix.to(tl.int64) * rows
    size = 0
    first = 0
    while first < picks:
        pick = first + tl.arange(0, PICKS)
        is_member = tl.load(chosen + pick, mask=pick < picks, other=-1) == matrix
        tl.store(own + size + tl.cumsum(is_member.to(tl.int32), 0) - 1, pick, mask=is_member)
        size += tl.sum(is_member.to(tl.int32))
        first += PICKS
    tl.store(sizes + matrix, size)


def multiply(
    x: Tensor,
    matrices: Tensor,
    groups: Groups,
    output: Tensor,
    tile: ProductTile,
    *,
    gate: Activation | None = None,
    add_scaled: Tensor | None = None,
) -> None:
    """Writes a row of `output` for each pick that is in a group, and leaves the others.

    `x` has a row for each pick, or for each row of the batch. `matrices` is [matrix, outputs,
    inputs] and, with a `gate`, each has a gate's outputs and then the other's. `add_scaled` has a
    factor for each matrix, with which the product is added to what `output` holds.
    """
    (count, rows), outputs, inputs = groups.members.shape, output.shape[1], x.shape[1]
    columns, depth = _fitted(tile.outputs, outputs), _fitted(tile.inputs, inputs)
    if x.dtype == torch.float32:  # to stay within shared memory
        depth = max(LEAST_SIDE, depth // 2)
    tiles = most_tiles(groups.picks, count, rows, tile.picks)
    _multiply[(tiles * triton.cdiv(outputs, columns),)](
        *(x, matrices, groups.members, groups.sizes, output, add_scaled, rows),
        MATRICES=count,
        PADDED=triton.next_power_of_2(count),
        PICKS_PER_INPUT=groups.picks // len(x),
        INPUTS=inputs,
        OUTPUTS=outputs,
        INPUT_STRIDE=x.stride(0),
        OUTPUT_STRIDE=output.stride(0),
        GATE=gate,
        PICKS=tile.picks,
        COLUMNS=columns,
        DEPTH=depth,
        num_warps=4,
        num_stages=3,
    )


def _fitted(side: int, size: int) -> int:
    return max(LEAST_SIDE, min(side, int(triton.next_power_of_2(size))))


def most_tiles(picks: int, count: int, rows: int, height: int) -> int:
    """A group's first pick starts a tile, and each later tile takes `height` more."""
    used = min(count, picks)
    return min(used + (picks - used) // height, count * -(-rows // height))


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x,
    matrices,
    members,
    sizes,
    output,
    scales,
    rows,
    MATRICES: tl.constexpr,
    PADDED: tl.constexpr,
    PICKS_PER_INPUT: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    GATE: tl.constexpr,
    PICKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Programs that run together have the same picks, or the same matrix, and so share a cache."""
    tile = tl.program_id(0) // tl.cdiv(OUTPUTS, COLUMNS)
    column = tl.program_id(0) % tl.cdiv(OUTPUTS, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    each = tl.arange(0, PADDED)
    tiles = (tl.load(sizes + each, mask=each < MATRICES, other=0) + PICKS - 1) // PICKS
    is_earlier = tl.cumsum(tiles, 0) <= tile
    matrix = tl.sum(is_earlier.to(tl.int64))
    if matrix >= MATRICES:
        return
    member = (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * PICKS + tl.arange(0, PICKS)[:, None]
    is_member = member < tl.load(sizes + matrix)
    pick = tl.load(members + matrix * rows + member, mask=is_member, other=0).to(tl.int64)

    step = tl.arange(0, DEPTH)
    given = x + pick // PICKS_PER_INPUT * INPUT_STRIDE + step[None, :]
    first_output = matrix * (OUTPUTS if GATE is None else 2 * OUTPUTS)
    weights = matrices + (first_output + column) * INPUTS + step[:, None]
    ups = matrices + (first_output + OUTPUTS + column) * INPUTS + step[:, None]
    total = tl.zeros([PICKS, COLUMNS], tl.float32)
    up = tl.zeros([PICKS, COLUMNS], tl.float32)
    for done in range(0, INPUTS, DEPTH):
        is_input = step < INPUTS - done
        left = tl.load(given + done, mask=is_member & is_input[None, :], other=0.0)
        is_weight = is_input[:, None] & (column < OUTPUTS)
        right = tl.load(weights + done, mask=is_weight, other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
        if GATE is not None:
            right = tl.load(ups + done, mask=is_weight, other=0.0)
            up = tl.dot(left, right, up, input_precision="ieee")

    at, inside = output + pick * OUTPUT_STRIDE + column, is_member & (column < OUTPUTS)
    if GATE is not None:
        total = activated(total, GATE) * up
    if scales is not None:
        total = total * tl.load(scales + matrix) + tl.load(at, mask=inside, other=0.0)
    tl.store(at, total.to(output.dtype.element_ty), mask=inside)
