"""Keeping tensors' addresses out of the result: MKL's sums depend on its operands' alignment."""

from collections.abc import Iterable
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.utils import _pytree

ALIGNMENT_BYTES = 64  # that of torch's allocator


def aligned(microbatch: Any) -> Any:
    """With a copy of each tensor that lies otherwise than a new one would, as a slice may."""
    leaves, structure = _pytree.tree_flatten(microbatch)
    if not any(map(_needs_copy, leaves)):
        return microbatch
    copies = [leaf.clone() if _needs_copy(leaf) else leaf for leaf in leaves]
    return _pytree.tree_unflatten(copies, structure)


def align_weights(weights: Iterable[Tensor]) -> None:
    """Moves those in memory that torch didn't allocate, such as a mapped checkpoint's."""
    for weight in weights:
        if _may_reach_mkl(weight) and weight.untyped_storage().data_ptr() % ALIGNMENT_BYTES:
            weight.data = weight.data.clone()


def _needs_copy(leaf: object) -> bool:
    if not _may_reach_mkl(leaf) or leaf.requires_grad:
        return False
    return bool(leaf.data_ptr() % ALIGNMENT_BYTES) or not leaf.is_contiguous()


def _may_reach_mkl(value: Any) -> TypeGuard[Tensor]:
    return bool(
        type(value) in (Tensor, nn.Parameter)
        and value.is_cpu
        and value.layout is torch.strided
        and not value.is_nested
        and (value.is_floating_point() or value.is_complex())
    )
