"""Cheap checksums that tell whether a tensor has changed, or differs between ranks."""

import zlib
from collections.abc import Iterable, Mapping

import numpy
import torch
from torch import Tensor, nn

from rankwise.comm.runtime.tensors import flat_bytes, memory_of, to_plain_memory
from rankwise.train._worker.keep.capture import (
    SKELETON,
    Key,
    Stateful,
    capture,
    is_dtensor,
    local_part,
)

_EXACT_BYTES = 8192
_SAMPLES = 32
_ROW_BYTES = 8 * 1021  # a prime number of words, so that it lines up with no tensor's rows
_FINGERPRINTED = 4  # parameters of each module


def sample_digest(tensor: Tensor) -> int:
    """Of a contiguous tensor: of all of a small one, and of some bytes of a large one."""
    size = tensor.nbytes
    # Odd, so that it meets each byte of a number in turn.
    step = 1 if size <= _EXACT_BYTES else size // _SAMPLES | 1
    if not tensor.is_cpu:
        tensor, step = flat_bytes(tensor)[::step].cpu().contiguous(), 1
    memory = memory_of(tensor)
    return zlib.crc32(memory if step == 1 else memory[::step].tobytes(), size & 0xFFFFFFFF)


def full_digest(tensor: Tensor) -> int:
    """Of the sums of its rows and columns of words, which is several times faster than a CRC."""
    on_host = tensor.cpu()
    data = numpy.frombuffer(memory_of(on_host), numpy.uint8)
    rows, rest = numpy.split(data, [len(data) - len(data) % _ROW_BYTES])
    words = rows.view(numpy.uint64).reshape(-1, _ROW_BYTES // 8)
    return zlib.crc32(words.sum(0).tobytes() + words.sum(1).tobytes() + rest.tobytes())


def digests_of(tensors: Mapping[Key, Tensor]) -> dict[Key, int]:
    return {
        key: zlib.crc32(memory_of(tensor)) if key[1] == SKELETON else sample_digest(tensor)
        for key, tensor in tensors.items()
    }


class Fingerprint:
    """A number that changes with each update of the weights.

    On rank 0 it is the same for any number of workers, so a checkpoint can record it.
    """

    def __init__(self, objects: Mapping[str, Stateful], parameters: Iterable[list[Tensor]]) -> None:
        self._objects = objects
        trained = ([p for p in each if p.requires_grad] for each in parameters)
        self._parameters = [p for each in trained for p in each[-_FINGERPRINTED:]]

    def take(self) -> int:
        if self._parameters:
            digests = [_layout_free_digest(each) for each in self._parameters]
        else:
            digests = list(digests_of(capture(self._objects).tensors).values())
        return zlib.crc32(repr(digests).encode())


def _layout_free_digest(parameter: Tensor) -> int:
    plain = local_part(parameter).detach()
    if is_dtensor(parameter):  # rank 0 always holds the first element
        plain = to_plain_memory(plain.reshape(-1)[:1])
    return sample_digest(plain.contiguous())


def parameters_of(kept: object) -> list[Tensor]:
    if isinstance(kept, torch.optim.Optimizer):
        return [parameter for group in kept.param_groups for parameter in group["params"]]
    if not isinstance(kept, nn.Module):
        return []
    kept.state_dict()  # at this, FSDP2 puts back the shards in place of what it had gathered
    return list(kept.parameters())
