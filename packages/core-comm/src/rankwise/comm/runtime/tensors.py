"""Tensors as raw memory."""

import torch

from rankwise.comm import _native

# A dtype's code is its index in DTYPES. The reducible ones mirror `native/reduce.h`.
_REDUCIBLE = (
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64, torch.bool),
)
DTYPES = (
    *_REDUCIBLE,
    *(torch.complex64, torch.complex128, torch.complex32),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
)
DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
REDUCIBLE_DTYPES = frozenset(_REDUCIBLE)


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, which the caller must keep alive.

    `Tensor.numpy()` would do, but it makes the user's storage unresizable for good.
    """
    return _native.memory_at(tensor.data_ptr(), tensor.nbytes)


def bytes_as_tensor(data: bytes) -> torch.Tensor:
    """A copy, as a CPU vector."""
    if not data:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def check_storage(tensor: torch.Tensor) -> None:
    """Reading a strided tensor whose storage was shrunk, as FSDP does, could crash the process."""
    size = tensor.nbytes
    if size and not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        size = (1 + sum([(count - 1) * stride for count, stride in steps])) * tensor.itemsize
    if size and (offset := tensor.storage_offset()):
        size += int(offset) * tensor.itemsize
    if size > (held := tensor.untyped_storage().nbytes()):
        raise ValueError(
            f"a tensor of shape {tuple(tensor.shape)} needs {size:,} bytes, but its storage has "
            f"{held:,}; it was freed or resized, so send a clone made before that"
        )


def to_plain_memory(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a CPU copy of it, whose bytes in order are exactly its values."""
    if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor's memory as a vector of bytes."""
    return flat(tensor).view(torch.uint8)


def flat(tensor: torch.Tensor) -> torch.Tensor:
    # `view(-1)` would keep the arbitrary stride of a tensor with one element or none.
    return tensor.data.as_strided((tensor.numel(),), (1,))


def copy_for_later(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copies a contiguous tensor into a CPU vector of as many bytes, which is not read soon."""
    if target.nbytes != source.nbytes:
        raise ValueError(f"{source.nbytes} bytes can't be copied into {target.nbytes}")
    if source.is_cpu and torch.get_num_threads() == 1:  # or torch's threads are faster
        _native.copy_uncached(target.data_ptr(), source.data_ptr(), source.nbytes)
    else:
        target.copy_(flat_bytes(source))
