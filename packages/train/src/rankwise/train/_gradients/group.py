"""The default process group, used only to move bytes, so that its backend can't change a sum."""

from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from rankwise.comm.runtime.channels import decode, encode
from rankwise.comm.runtime.tensors import flat_bytes, memory_of

# torch 2.11 has only the older name, of which later ones warn.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class DefaultGroup:
    """With no process group, a group of one."""

    def __init__(self) -> None:
        self.handle = dist.group.WORLD if dist.is_initialized() else None
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if self.handle else (0, 1)
        self._is_nccl = self.size > 1 and "nccl" in dist.get_backend_config()

    def device_for(self, device: torch.device) -> torch.device:
        """Where data from `device` must be for the backend to move it."""
        if not self._is_nccl:
            return torch.device("cpu")
        return device if device.type == "cuda" else torch.device(torch.cuda.current_device())

    def gather_bytes(self, mine: bytes, size: int) -> list[bytearray]:
        """Every rank's bytes, padded to `size`."""
        padded = bytearray(mine.ljust(size, b"\0"))
        if self.size == 1:
            return [padded]
        sent = torch.frombuffer(padded, dtype=torch.uint8)
        sent = sent.to(self.device_for(sent.device))
        received = sent.new_empty(self.size * size)
        all_gather(received, sent)
        memory = memory_of(received := received.cpu())
        return [bytearray(memory[start : start + size]) for start in range(0, len(memory), size)]

    def gather_packed(self, mine: bytes, sizes: list[int]) -> list[Any]:
        """Every rank's value, from what `pack` made of it there."""
        by_rank = zip(self.gather_bytes(mine, max(sizes)), sizes, strict=True)
        return [decode(_frames(memoryview(data)[:size])) for data, size in by_rank]

    def gather(self, value: object) -> list[Any]:
        mine = pack(value)
        sizes = self.gather_bytes(len(mine).to_bytes(8), 8)
        return self.gather_packed(mine, [int.from_bytes(size) for size in sizes])

    def copy_from_rank_0(self, tensor: Tensor) -> None:
        staged = tensor.detach().to(self.device_for(tensor.device)).contiguous()
        dist.broadcast(flat_bytes(staged), 0)
        if self.rank:
            tensor.detach().copy_(staged)


def pack(value: object) -> bytes:
    frames = encode(value)  # it keeps the tensors' memory alive
    return msgspec.msgpack.encode([bytes(frame) for frame in frames])


_frames = msgspec.msgpack.Decoder(list[bytearray]).decode
