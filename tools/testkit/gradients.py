"""Models, data and a training loop for `accumulate_gradients`, and ranks to run them on."""

import contextlib
import hashlib
import logging
import os
import tempfile
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from rankwise import train
from rankwise.train.torch import accumulate_gradients, enable_reproducibility, prepare_model
from testkit.process_groups import _stores
from testkit.training import rank

VOCABULARY, SAMPLES = 50, 70


def mlp():
    layers = [nn.Linear(12, 300), nn.BatchNorm1d(300), nn.GELU(), nn.Dropout(0.2)]
    return nn.Sequential(*layers, nn.Linear(300, 150), nn.Tanh(), nn.Linear(150, VOCABULARY))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 32), nn.Linear(32, VOCABULARY)
        self.head.weight = self.embedding.weight
        layers = [nn.TransformerEncoderLayer(32, 4, 67, 0.1, batch_first=True) for _ in range(2)]
        self.layers = nn.Sequential(*layers)

    def forward(self, rows):
        return self.head(self.layers(self.embedding((rows.abs() * 10).long() % VOCABULARY)).mean(1))


MODELS = {"mlp": mlp, "transformer": Transformer}


def loss_on(model, samples):
    """The data's noise comes from the global generator, as an augmentation's does."""
    table = torch.randn(SAMPLES, 12, generator=torch.Generator().manual_seed(1))
    rows = table[samples] + 0.1 * torch.randn(len(samples), 12)
    return nn.functional.cross_entropy(model(rows), torch.tensor(samples) % VOCABULARY)


def bits(tensor):
    """Tells 0.0 from -0.0, and None from either."""
    if tensor is None:
        return None
    data = tensor.detach().to_dense().clone(memory_format=torch.contiguous_format)
    digest = hashlib.sha256(data.reshape(-1).view(torch.uint8).numpy()).hexdigest()[:16]
    return str(tensor.layout), str(tensor.dtype), tuple(tensor.shape), digest


def bits_of_state(model):
    return {name: bits(tensor) for name, tensor in model.state_dict().items()}


def train_resumably(name, steps=8, before_step=lambda step, save: None, threads=1):
    """A user's whole loop. Returns the weights' bits, and the last loss."""
    size = train.get_context().get_world_size()
    torch.set_num_threads(max(1, 6 // size))  # each worker's share of a larger machine
    enable_reproducibility(7, num_threads=threads)
    model = prepare_model(MODELS[name](), parallel_strategy=None)
    nn.init.orthogonal_(max(model.parameters(), key=torch.numel))
    optimiser = torch.optim.AdamW(model.parameters(), 1e-2)
    sampler = train.ResumableSampler(SAMPLES, 30, rank=0, world_size=1)
    kept, step = {"model": model, "optimiser": optimiser, "sampler": sampler}, 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            step, states = torch.load(f"{folder}/state.pt")
        for key, state in states.items():
            kept[key].load_state_dict(state)

    def save():
        with tempfile.TemporaryDirectory() as folder:
            states = {key: each.state_dict() for key, each in kept.items()}
            torch.save((step, states), f"{folder}/state.pt")
            checkpoint = None if rank() else train.Checkpoint.from_directory(folder)
            train.report({"step": step, "workers": size}, checkpoint)

    while step < steps:
        before_step(step, save)
        samples = next(iter(sampler))
        optimiser.zero_grad()
        microbatches = [samples[start : start + 2] for start in range(0, len(samples), 2)]
        loss = accumulate_gradients(model, lambda x: loss_on(model, x), microbatches, seed=step)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimiser.step()
        sampler.advance()
        if (step := step + 1) % 2 == 0 and step < steps:
            save()
    return bits_of_state(model), loss.item()


@contextlib.contextmanager
def warnings_logged():
    """As `caplog` does, but in any process."""
    logger, handler, messages = logging.getLogger("rankwise.train"), logging.Handler(), []
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)


def in_new_group(workers, function, backend="rankwise", nodes=None):
    """Each worker's `function()`, in a new default group. `nodes` has a letter for each."""
    folder = tempfile.mkdtemp(dir=_stores().name)
    futures = [
        worker.execute_async(_run, function, backend, index, len(workers), folder, node)
        for index, (worker, node) in enumerate(zip(workers, nodes or "a" * 8, strict=False))
    ]
    if errors := [error for future in futures if (error := future.exception())]:
        raise ExceptionGroup(f"on {len(workers)} ranks of {backend}", errors)
    return [future.result() for future in futures]


def _run(function, backend, index, size, folder, node):
    os.environ.update(RANKWISE_NODE_ID=node, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(max(1, 4 // size))
    dist.init_process_group(backend, f"file://{folder}/store", timedelta(seconds=60), size, index)
    try:
        with warnings.catch_warnings(action="error"):
            result = function()
        dist.barrier()  # under Gloo, a rank that leaves early can fail another's call
        return result
    finally:
        dist.destroy_process_group()
