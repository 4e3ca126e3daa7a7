"""A linear regression for other libraries' trainers, and its answer in plain PyTorch."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from rankwise import train
from testkit.processes import eventually
from testkit.training import first_time, rank

LEARNING_RATE = 0.1


def samples(count=8):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(count, 4, generator=generator)
    return [{"x": row[:3], "labels": row[3:]} for row in rows]


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([[0.5], [-1.0], [2.0]]))

    def forward(self, x, labels):
        return {"loss": (x @ self.weight - labels).square().mean()}


def descended(steps, data=None):
    """The weights after gradient descent on all samples at once, however ranks divide them."""
    model, batch = Regression(), torch.utils.data.default_collate(data or samples())
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for _ in range(steps):
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()
    return model.weight.detach()


def loss_after(steps):
    batch = torch.utils.data.default_collate(samples())
    return (batch["x"] @ descended(steps) - batch["labels"]).square().mean().item()


def strike_once(marker, victim, number=signal.SIGKILL):
    """Signals the rank, unless the marker file shows that this was done."""
    if rank() == victim and first_time(marker):
        os.kill(os.getpid(), number)


def await_node_removal(folder):
    """In a worker: asks `removing_node` to kill this worker's node."""
    import ray

    (folder / "node").write_text(ray.get_runtime_context().get_node_id())
    time.sleep(300)


def losing_rank_0(folder, lost_step):
    """A function of the step, under which two ranks lose rank 0's node."""

    def on_step(step):
        size = train.get_context().get_world_size()
        (folder / f"pid-{size}-{os.getpid()}").touch()
        if (step, size, rank()) == (lost_step, 2, 0):
            await_node_removal(folder)

    return on_step


def survivor_kept_its_process(folder):
    """After `losing_rank_0`: whether the rank that went on alone is one of the first two."""
    (survivor,) = folder.glob("pid-1-*")
    return (folder / survivor.name.replace("pid-1", "pid-2")).exists()


@contextlib.contextmanager
def removing_node(cluster, folder):
    """Kills a Ray node as soon as a worker on it has called `await_node_removal`."""
    file = folder / "node"

    def remove():
        eventually(lambda: has_ended or (file.exists() and file.read_text()), 300)
        (node,) = (each for each in cluster.list_all_nodes() if each.node_id == file.read_text())
        cluster.remove_node(node)

    has_ended = False
    with ThreadPoolExecutor(1) as thread:
        removal = thread.submit(remove)
        try:
            yield
        finally:
            has_ended = True
    removal.result()
