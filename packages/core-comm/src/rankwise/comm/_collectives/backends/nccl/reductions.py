"""Makes NCCL's reductions give the same results as the other backends'.

NCCL has no bool and no 16-bit integer, rounds a half type after every addition, and drops NaN from
a minimum or maximum. Such tensors are converted to another dtype for the reduction.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from rankwise.comm._collectives.calls import ReduceOp

_EXTREMES = (ReduceOp.MIN, ReduceOp.MAX)
_LOGIC = {ReduceOp.SUM: ReduceOp.MAX, ReduceOp.PRODUCT: ReduceOp.MIN}
_WIDER = {torch.bool: torch.uint8, torch.int16: torch.int32, torch.uint16: torch.int32}
_KEYS = {torch.float32: torch.int32, torch.float64: torch.int64}


@dataclass(frozen=True)
class NcclReduction:
    """The dtype and operator that NCCL is given."""

    dtype: torch.dtype
    op: ReduceOp
    keys_of: torch.dtype | None = None  # set if floats of this dtype travel as integer sort keys

    @property
    def constants(self) -> tuple[str, str]:
        op = "PROD" if self.op is ReduceOp.PRODUCT else self.op.name
        return f"NCCL_{str(self.dtype).removeprefix('torch.').upper()}", f"NCCL_{op}"

    def pack(self, values: Tensor) -> Tensor:
        if self.keys_of is None:
            return values.to(self.dtype)
        limits = torch.iinfo(self.dtype)
        keys = _flip_negatives(values.to(self.keys_of).view(self.dtype))
        # Both limits are the keys of a NaN.
        return keys.masked_fill_(
            values.isnan(), limits.max if self.op is ReduceOp.MAX else limits.min
        )

    def unpack(self, packed: Tensor) -> Tensor:
        return packed if self.keys_of is None else _flip_negatives(packed).view(self.keys_of)


@functools.cache
def reduction(dtype: torch.dtype, op: int, world_size: int) -> NcclReduction:
    op = ReduceOp(op)
    if not dtype.is_floating_point:
        return NcclReduction(
            _WIDER.get(dtype, dtype), _LOGIC.get(op, op) if dtype is torch.bool else op
        )
    wide = torch.promote_types(dtype, torch.float32)
    if op in _EXTREMES:
        return NcclReduction(_KEYS[wide], op, keys_of=wide)
    # With two ranks there is one addition, so the result is rounded once without widening.
    return NcclReduction(wide if world_size > 2 else dtype, op)


def _flip_negatives(bits: Tensor) -> Tensor:
    """Maps a float's bits to an integer that sorts as the float does. It is its own inverse."""
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)
