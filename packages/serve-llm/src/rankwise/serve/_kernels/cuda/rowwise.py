# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Triton kernels that treat each row by itself: table look-up, norms and activations."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rankwise.serve._kernels.cuda.functions import activated
from rankwise.serve._kernels.ops import Activation, Branch, Norm

# Numbers that one program takes, if rows are narrow enough.
_TILE = 4096


class Addition(NamedTuple):
    """One to the residual stream, which is left to the next kernel that reads those rows anyway."""

    residual: Tensor
    addend: Tensor
    branch: Branch
    total: Tensor  # not written yet


def _tiling(width: int) -> dict[str, int]:
    padded = triton.next_power_of_2(width)
    return {"WIDTH": width, "PADDED": padded, "ROWS": max(1, _TILE // padded), "num_warps": 8}


def look_up(table: Tensor, ids: Tensor, first_id: int = 0) -> Tensor:
    """Rows of a table that starts at `first_id`, in float32. Zeros for an id that it lacks."""
    output = table.new_empty((len(ids), table.shape[1]), dtype=torch.float32)
    tiling = _tiling(table.shape[1])
    _look_up[(triton.cdiv(len(ids), tiling["ROWS"]),)](
        table, ids, output, len(ids), first_id, len(table), **tiling
    )
    return output


@triton.jit(do_not_specialize=["rows", "first_id", "table_rows"])
def _look_up(
    table,
    ids,
    output,
    rows,
    first_id,
    table_rows,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, PADDED)[None, :]
    inside = (row < rows) & (column < WIDTH)
    index = tl.load(ids + row, mask=row < rows, other=0).to(tl.int64) - first_id
    is_held = inside & (index >= 0) & (index < table_rows)
    found = tl.load(table + index * WIDTH + column, mask=is_held, other=0.0)
    tl.store(output + row * WIDTH + column, found.to(tl.float32), mask=inside)


def normalise(x: Tensor | Addition, norm: Norm | None, dtype: torch.dtype) -> Tensor:
    """With no norm, only rounds. An addition is done in the same pass."""
    output = torch.empty_like(x.total if isinstance(x, Addition) else x, dtype=dtype)
    _launch(x, norm, output)
    return output


def finish(addition: Addition) -> None:
    _launch(addition, None, None)


def _launch(x: Tensor | Addition, norm: Norm | None, output: Tensor | None) -> None:
    source, addend, branch, total = x if isinstance(x, Addition) else (x, None, Branch(), None)
    post_norm, tiling = branch.norm, _tiling(source.shape[1])
    _normalise[(triton.cdiv(len(source), tiling["ROWS"]),)](
        *(source, addend, total, output, len(source), float(branch.multiplier)),
        *((post_norm.weight, float(post_norm.epsilon)) if post_norm else [None] * 2),
        *((norm.weight, norm.bias, float(norm.epsilon)) if norm else [None] * 3),
        **tiling,
    )


@triton.jit(do_not_specialize=["rows"])
def _normalise(
    source,
    addend,
    total,
    output,
    rows,
    multiplier,
    post_weight,
    post_epsilon,
    weight,
    bias,
    epsilon,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, PADDED)[None, :]
    inside = (row < rows) & (column < WIDTH)
    at = row * WIDTH + column
    x = tl.load(source + at, mask=inside, other=0.0)
    if addend is not None:
        branch = tl.load(addend + at, mask=inside, other=0.0).to(tl.float32)
        if post_weight is not None:
            branch = _rms_norm(branch, post_weight, post_epsilon, column, WIDTH)
        x += branch * multiplier
        tl.store(total + at, x, mask=inside)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x, axis=1)[:, None] / WIDTH, 0.0)
    if weight is not None:
        x = _rms_norm(x, weight, epsilon, column, WIDTH)
    if bias is not None:
        x += tl.load(bias + column, mask=column < WIDTH, other=0.0)
    if output is not None:
        tl.store(output + at, x.to(output.dtype.element_ty), mask=inside)


@triton.jit
def _rms_norm(x, weight, epsilon, column, WIDTH: tl.constexpr):
    x *= tl.rsqrt(tl.sum(x * x, axis=1)[:, None] / WIDTH + epsilon)
    return x * tl.load(weight + column, mask=column < WIDTH, other=0.0)


def activate(x: Tensor, activation: Activation, is_gated: bool) -> Tensor:
    """If gated, rows hold the gate's outputs and then the other's."""
    rows, width = len(x), x.shape[1] // (1 + is_gated)
    output = x.new_empty((rows, width))
    if width:  # a rank may hold no part of a narrow MLP
        columns = min(triton.next_power_of_2(width), 1024)
        height = 1 if width > columns else _TILE // columns
        _activate[(triton.cdiv(rows, height), triton.cdiv(width, columns))](
            x, output, rows, activation, is_gated, WIDTH=width, COLUMNS=columns, ROWS=height
        )
    return output


@triton.jit(do_not_specialize=["rows"])
def _activate(
    source,
    output,
    rows,
    ACTIVATION: tl.constexpr,
    IS_GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    at = source + row * (2 * WIDTH if IS_GATED else WIDTH) + column
    x = activated(tl.load(at, mask=inside, other=0.0).to(tl.float32), ACTIVATION)
    if IS_GATED:
        x *= tl.load(at + WIDTH, mask=inside, other=0.0).to(tl.float32)
    tl.store(output + row * WIDTH + column, x.to(output.dtype.element_ty), mask=inside)
