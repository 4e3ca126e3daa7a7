"""`prepare_model` and `prepare_data_loader`, which make a PyTorch script data-parallel."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree
from torch.utils.data import DataLoader

from rankwise.train._backends.torch_group import get_device
from rankwise.train._data.loaders import is_sharded, shard_loader
from rankwise.train._worker import session


def prepare_model(
    model: nn.Module,
    move_to_device: bool | torch.device = True,
    parallel_strategy: str | None = "ddp",
    parallel_strategy_kwargs: dict[str, Any] | None = None,
) -> nn.Module:
    """Moves the model to this worker's device, and applies "ddp" or "fsdp" (FSDP2).

    As in Ray Train, a run that can only have one worker gets its model back unwrapped.
    """
    if parallel_strategy not in ("ddp", "fsdp", None):
        raise ValueError(f"parallel_strategy must be ddp, fsdp or None, not {parallel_strategy!r}")
    device = move_to_device if isinstance(move_to_device, torch.device) else get_device()
    if move_to_device:
        model = model.to(device)
    assignment, options = session.current().assignment, parallel_strategy_kwargs or {}
    if parallel_strategy is None or assignment.max_world_size == 1:
        return model
    if parallel_strategy == "ddp":
        placement: dict[str, Any] = {"device_ids": [device]} if device.type == "cuda" else {}
        return nn.parallel.DistributedDataParallel(model, **placement | options)

    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    # FSDP2, unlike DDP, trusts the ranks to have made the same weights.
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if not tensor.is_meta:
            torch.distributed.broadcast(tensor.detach(), 0)
    if options.get("mesh") is None:
        # With a GPU, `init_device_mesh` would replace Gloo with NCCL, which refuses shared GPUs.
        world: Any = torch.distributed.group.WORLD
        options = options | {"mesh": DeviceMesh.from_group(world, device.type)}
    for block in (*_blocks(model), model):
        fully_shard(block, **options)
    return model


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost ModuleLists, such as a transformer's layers."""
    for child in module.children():
        is_callable = not isinstance(child, nn.ModuleList | nn.ModuleDict)
        if isinstance(module, nn.ModuleList) and is_callable:
            yield child
        else:
            yield from _blocks(child)


def prepare_data_loader(
    data_loader: DataLoader[Any],
    add_dist_sampler: bool = True,
    move_to_device: bool = True,
    auto_transfer: bool = True,
) -> Any:
    """Gives this rank its part of each epoch, on its device. `auto_transfer` is non_blocking."""
    assignment, device = session.current().assignment, get_device()
    if add_dist_sampler and assignment.max_world_size > 1 and not is_sharded(data_loader):
        data_loader = shard_loader(data_loader, assignment.ranks.world_rank, assignment.world_size)
    if move_to_device and device.type != "cpu":
        return _OnDevice(data_loader, device, auto_transfer)
    return data_loader


class _OnDevice:
    def __init__(self, loader: DataLoader[Any], device: torch.device, non_blocking: bool) -> None:
        self._loader, self._device, self._non_blocking = loader, device, non_blocking

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        def move(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self._device, non_blocking=self._non_blocking)

        return (_pytree.tree_map_only(torch.Tensor, move, batch) for batch in self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
