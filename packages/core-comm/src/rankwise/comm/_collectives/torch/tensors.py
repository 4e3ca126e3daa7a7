"""Checks and conversions for the tensors that a process group is given."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from rankwise.comm._collectives.checks import dtype_code
from rankwise.comm._collectives.communicator import Communicator
from rankwise.comm.runtime.tensors import DTYPE_CODES

Tensors = Sequence[Tensor]

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def local(tensor: Tensor) -> Tensor:
    """The plain tensor that holds the values. A subclass's data pointer may not lead to them."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a torch.Tensor, not {type(tensor).__name__}")
    if not tensor._python_dispatch:  # type: ignore[attr-defined]
        return tensor
    if hasattr(tensor, "trigger_wait"):  # a functional collective's result
        return local(tensor.trigger_wait())
    raise TypeError(
        f"a {type(tensor).__name__} has no data of its own to send; pass the plain tensor in it, "
        "which for a DTensor is to_local()"
    )


def sendable(tensor: Tensor) -> Tensor:
    """The same memory, under a dtype that a communicator knows."""
    tensor = local(tensor)
    if tensor.dtype not in DTYPE_CODES and not tensor.is_quantized:
        tensor = tensor.view(_INTEGERS[tensor.element_size()])
    dtype_code(tensor)
    return tensor


def all_sendable(tensors: Iterable[Tensor], count: int | None = None) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        raise TypeError("expected a list of tensors, not one tensor")
    found = [sendable(tensor) for tensor in tensors]
    if count is not None and len(found) != count:
        raise ValueError(f"expected a list of {count} tensors, not of {len(found)}")
    return found


def check_one_dtype(*tensors: Tensor) -> None:
    if len(dtypes := {tensor.dtype for tensor in tensors}) > 1:
        names = " and ".join(sorted(map(str, dtypes)))
        raise ValueError(f"the tensors must have one dtype, not {names}")


def check_alike(*tensors: Tensor) -> None:
    if not tensors:
        raise ValueError("expected at least one tensor")
    check_one_dtype(*tensors)
    if len(counts := {tensor.numel() for tensor in tensors}) > 1:
        raise ValueError(f"the tensors must have equally many elements, not {sorted(counts)}")


def flatten(tensors: Tensors) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def unflatten_into(values: Tensor, tensors: Tensors) -> None:
    """The reverse of `flatten`."""
    for tensor, part in zip(tensors, values.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))


def in_inference_mode(run: Callable[[Communicator], None]) -> Callable[[Communicator], None]:
    """Lets `run` write to any tensor. torch's decorator costs as much as a small collective."""

    def wrapped(comm: Communicator) -> None:
        with torch._C._InferenceMode(True):
            run(comm)

    return wrapped
