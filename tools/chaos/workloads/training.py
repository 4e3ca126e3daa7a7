"""Two workers train with a checkpoint at every step, and must end with the bits of a plain loop."""

import functools
import tempfile

import torch
import torch.distributed as dist

from chaos.job import Job, Workload
from rankwise import train
from rankwise.train.torch import TorchConfig, TorchTrainer

_RANKS, _STEPS = 2, 12


def prepare() -> Workload:
    weights = torch.zeros(16)
    for step in range(_STEPS):
        weights -= 0.1 * sum(_gradient(weights, step, rank) for rank in range(_RANKS))
    return Workload(
        functools.partial(_drive, weights),
        wind_down=2.0 + 10.0 + 5.0,  # to find the cause, for survivors to unwind, and a roll call
        survives=lambda role, job: True,
        resumes=True,
    )


def _gradient(weights: torch.Tensor, step: int, rank: int) -> torch.Tensor:
    x = torch.randn(8, 16, generator=torch.Generator().manual_seed(step * _RANKS + rank))
    return (x * ((x * weights).sum(1) - x[:, 0].sin())[:, None]).mean(0)


def _train(job: Job) -> torch.Tensor:
    """With no DDP or optimiser, which would import torch's compiler in every worker."""
    rank, first, weights = train.get_context().get_world_rank(), 0, torch.zeros(16)
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            first, weights = torch.load(f"{folder}/{rank}.pt")
    for step in range(first, _STEPS):
        dist.all_reduce(gradient := _gradient(weights, step, rank))
        weights -= 0.1 * gradient
        with tempfile.TemporaryDirectory(dir=job.folder) as folder:
            torch.save((step + 1, weights), f"{folder}/{rank}.pt")
            train.report({"step": step}, train.Checkpoint.from_directory(folder))
        job.pace(step, _STEPS)
    return weights


def _drive(expected: torch.Tensor, job: Job) -> None:
    backend = ("rankwise", "gloo")[job.seed // 12 % 2]
    result = TorchTrainer(
        functools.partial(_train, job),
        scaling_config=train.ScalingConfig(_RANKS, launcher="mp"),
        torch_config=TorchConfig(backend, shutdown_timeout_s=job.timeout),
        run_config=train.RunConfig(
            "run",
            job.folder,
            failure_config=train.FailureConfig(max_failures=1, stall_timeout_s=job.timeout),
            checkpoint_config=train.CheckpointConfig(num_to_keep=2),
        ),
    ).fit()
    steps = [metrics["step"] for metrics in result.metrics_history]
    job.expect(steps == list(range(_STEPS)), f"the history has the steps {steps}")
    with result.checkpoint.as_directory() as folder:
        for rank, weights in enumerate(result.return_values):
            job.expect(weights.equal(expected), f"the weights of rank {rank}")
            saved = torch.load(f"{folder}/{rank}.pt")[1]
            job.expect(saved.equal(expected), f"the last checkpoint of rank {rank}")
    job.note("finished")
