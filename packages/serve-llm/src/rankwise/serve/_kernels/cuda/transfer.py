"""Copies between the host and the GPU that don't make the host wait."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    return upload_into(torch.empty_like(torch.from_numpy(values), device=device), values)


def upload_into(target: Tensor, values: NDArray[Any]) -> Tensor:
    source = torch.from_numpy(values)
    # torch keeps pinned memory from reuse until the copy is done.
    return target.copy_(source if target.is_cpu else source.pin_memory(), non_blocking=True)


def download(values: Tensor) -> Tensor:
    """The result may be read only after the stream has been waited for."""
    return values.to("cpu", non_blocking=True)
