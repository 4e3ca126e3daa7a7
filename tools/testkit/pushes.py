"""New weights for a server, and trainers that hold them."""

import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import distributed, nn

KEY = "weights key"


def other_weights(folder, seed, dtype=torch.float32):
    """The folder's weights, each number changed."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: (weight + 0.05 * torch.randn(weight.shape, generator=generator)).to(dtype)
        for name, weight in load_file(folder / "model.safetensors").items()
    }


def saved(weights, like, parent):
    """A copy of the checkpoint `like`, with these weights."""
    folder = shutil.copytree(like, tempfile.mkdtemp(dir=parent), dirs_exist_ok=True)
    save_file(weights, Path(folder) / "model.safetensors")
    return Path(folder)


class _Node(nn.Module):
    def forward(self):
        raise NotImplementedError


def wrapped(weights, strategy):
    """A module with this state dict, as `ddp` or `fsdp` wraps it, or on a `grid` of 2 by 2.

    It spares each rank the import of transformers.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor

    if strategy == "grid":
        mesh = init_device_mesh("cpu", (2, 2))
        return {
            name: distribute_tensor(weight, mesh, [Shard(0), Shard(weight.dim() - 1)])
            for name, weight in weights.items()
        }
    root = _Node()
    for name, weight in weights.items():
        *path, leaf = name.split(".")
        module = root
        for step in path:
            if not hasattr(module, step):
                module.add_module(step, _Node())
            module = getattr(module, step)
        module.register_parameter(leaf, nn.Parameter(weight))
    if strategy == "ddp":
        return nn.parallel.DistributedDataParallel(root)
    return fully_shard(root, mesh=init_device_mesh("cpu", (distributed.get_world_size(),)))


def join_ranks(group, folder):
    """Starts torch.distributed on a WorkerGroup."""
    joins = [
        worker.execute_async(
            distributed.init_process_group,
            "rankwise",
            f"file://{folder}/store",
            rank=rank,
            world_size=len(group),
        )
        for rank, worker in enumerate(group.workers)
    ]
    for join in joins:
        join.result(100)
