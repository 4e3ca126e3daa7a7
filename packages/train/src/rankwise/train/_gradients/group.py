"""The default process group, used only to move bytes, so that its backend can't change a sum."""

from typing import TypeVar

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from rankwise.comm.runtime.channels import decode, encode
from rankwise.comm.runtime.tensors import flat_bytes
from rankwise.train._worker.gathering import gather_bytes

T = TypeVar("T")

_TAG = 0x72616E6B  # unlike any that a user's own messages have
_frames = msgspec.msgpack.Decoder(list[bytearray]).decode
# torch 2.11 has only the older name, of which later ones warn.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class DefaultGroup:
    """With no process group, a group of one."""

    def __init__(self) -> None:
        self.handle = dist.group.WORLD if dist.is_initialized() else None
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if self.handle else (0, 1)
        backends = dist.get_backend_config() if self.handle else ""
        self._is_nccl = "nccl" in backends
        self._is_gloo = "gloo" in backends and not self._is_nccl

    def device_for(self, device: torch.device) -> torch.device:
        """Where data from `device` must be for the backend to move it."""
        if not self._is_nccl:
            return torch.device("cpu")
        return device if device.type == "cuda" else torch.device(torch.cuda.current_device())

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        if self.size == 1:
            return [value]
        frames = encode(value)  # it keeps the tensors' memory alive
        mine = msgspec.msgpack.encode([bytes(frame) for frame in frames])
        return [decode(_frames(each)) for each in gather_bytes(mine, self._gathered)]

    def _gathered(self, mine: Tensor) -> Tensor:
        mine = mine.to(self.device_for(mine.device))
        whole = mine.new_empty(self.size * len(mine))
        self.all_gather(whole, mine)
        return whole.cpu()

    def all_gather(self, whole: Tensor, mine: Tensor) -> None:
        if not self._is_gloo:
            _all_gather(whole, mine)
            return
        # Gloo's own takes twice as long, since it gathers into new memory on another thread.
        parts = whole.split(len(mine))
        peers = [(self.rank + distance) % self.size for distance in range(1, self.size)]
        transfers = [dist.irecv(parts[peer], peer, tag=_TAG) for peer in peers]
        transfers += [dist.isend(mine, peer, tag=_TAG) for peer in peers]
        parts[self.rank].copy_(mine)
        for transfer in filter(None, transfers):
            transfer.wait()

    def copy_from_rank_0(self, tensor: Tensor) -> None:
        staged = tensor.detach().to(self.device_for(tensor.device)).contiguous()
        dist.broadcast(flat_bytes(staged), 0)
        if self.rank:
            tensor.detach().copy_(staged)
