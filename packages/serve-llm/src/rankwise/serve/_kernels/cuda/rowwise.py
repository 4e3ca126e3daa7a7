# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Triton kernels that treat each row by itself: table look-up, norms and the gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rankwise.serve._kernels.ops import Norm

# Numbers that one program takes, if rows are narrow enough.
_TILE = 4096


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


def normalise(
    x: Tensor,
    norm: Norm,
    dtype: torch.dtype,
    addend: Tensor | None = None,
    total: Tensor | None = None,
) -> Tensor:
    """The norm of `x` or, in the same pass, of `x + addend`, which is then written to `total`."""
    output, tiling = torch.empty_like(x, dtype=dtype), _tiling(x.shape[1])
    _normalise[(triton.cdiv(len(x), tiling["ROWS"]),)](
        x, addend, total, norm.weight, norm.bias, output, len(x), float(norm.epsilon), **tiling
    )
    return output


@triton.jit(do_not_specialize=["rows"])
def _normalise(
    source,
    addend,
    total,
    weight,
    bias,
    output,
    rows,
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
        x += tl.load(addend + at, mask=inside, other=0.0).to(tl.float32)
        tl.store(total + at, x, mask=inside)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x, axis=1)[:, None] / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, axis=1)[:, None] / WIDTH + epsilon)
    x *= tl.load(weight + column, mask=column < WIDTH, other=0.0)
    if bias is not None:
        x += tl.load(bias + column, mask=column < WIDTH, other=0.0)
    tl.store(output + at, x.to(output.dtype.element_ty), mask=inside)


def gate(both: Tensor) -> Tensor:
    """silu(gate) * up, from rows that hold the gate's outputs and then the other's."""
    rows, width = len(both), both.shape[1] // 2
    output = both.new_empty((rows, width))
    if width:  # a rank may hold no part of a narrow MLP
        columns = min(triton.next_power_of_2(width), 1024)
        height = 1 if width > columns else _TILE // columns
        _gate[(triton.cdiv(rows, height), triton.cdiv(width, columns))](
            both, output, rows, WIDTH=width, COLUMNS=columns, ROWS=height
        )
    return output


@triton.jit(do_not_specialize=["rows"])
def _gate(both, output, rows, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    at = both + row * (2 * WIDTH) + column
    opening = tl.load(at, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(at + WIDTH, mask=inside, other=0.0).to(tl.float32)
    gated = opening / (1.0 + tl.exp(-opening)) * up
    tl.store(output + row * WIDTH + column, gated.to(output.dtype.element_ty), mask=inside)
