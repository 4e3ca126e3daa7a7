"""New weights for a server, and trainers that hold them."""

import collections
import contextlib
import itertools
import os
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from torch import distributed, nn

from rankwise import comm
from rankwise.comm.runtime.channels.ring import RingWriter
from rankwise.comm.runtime.resharding import transfer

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


def push(server, weights, **options):
    return comm.push_weights(weights, server.url, KEY, **options)


def push_as(strategy, weights, url, **options):
    """The version, and the bytes that this rank wrote to each serving rank's shared memory."""
    model, sent, put = wrapped(weights, strategy), collections.Counter(), RingWriter.put

    def counting(writer, frames, seconds):
        is_written = put(writer, frames, seconds)
        sent[writer.peer.rank] += is_written * sum(frame.nbytes for frame in frames)
        return is_written

    with mock.patch.object(RingWriter, "put", counting):
        return comm.push_weights(model, url, KEY, **options), sent


def push_and_signal(weights, url, number, rank=0):
    """`rank` sends itself the signal in mid-transfer."""
    pieces, put = itertools.count(), transfer._put

    def signalling(*arguments):
        if next(pieces) == 10:
            os.kill(os.getpid(), number)
        return put(*arguments)

    is_victim = not distributed.is_initialized() or distributed.get_rank() == rank
    with mock.patch.object(transfer, "_put", signalling if is_victim else put):
        return comm.push_weights(weights, url, KEY)


@contextlib.contextmanager
def paused_push(server, weights, **options):
    """A push whose routes are open, and which sends nothing before the block ends."""
    has_routes, may_send, put = threading.Event(), threading.Event(), transfer._put

    def pausing(*arguments):
        has_routes.set()
        may_send.wait()
        return put(*arguments)

    with ThreadPoolExecutor(1) as pool, mock.patch.object(transfer, "_put", pausing):
        pushing = pool.submit(push, server, weights, **options)
        try:
            assert has_routes.wait(100)
            yield pushing
        finally:
            may_send.set()
