"""Two workers train with checkpoints, and must end with the bits of a plain loop."""

import functools
import importlib
import tempfile

import torch
import torch.distributed as dist

from chaos.faults import FILLS, HARMS
from chaos.job import Job, Workload
from rankwise import train
from rankwise.train.torch import TorchConfig, TorchTrainer

_RANKS, _STEPS = 2, 16
# Enough that the logs need more of the disk between two checkpoints.
_METRICS = {f"m{number}": 0 for number in range(80)}


class _NotePublished(train.UserCallback):
    def __init__(self, job: Job) -> None:
        self._job = job

    def after_report(
        self, run_context: object, metrics: list[dict], checkpoint: train.Checkpoint | None
    ) -> None:
        if checkpoint:
            self._job.note("published", metrics[0]["step"] + 1)


def prepare() -> Workload:
    importlib.import_module("tensorboardX")  # once, and not in each driver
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
    job.note_worker(rank)
    published = max(job.noted("published"), default=0)
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            first, weights = torch.load(f"{folder}/{rank}.pt")
    if first < published:
        job.note("lost", f"it resumed after {first} steps, though {published} were published")
    interval = (1, 8)[job.plan.variant // 2 % 2]
    for step in range(first, _STEPS):
        dist.all_reduce(gradient := _gradient(weights, step, rank))
        weights -= 0.1 * gradient
        with tempfile.TemporaryDirectory(dir=job.folder) as folder:
            torch.save((step + 1, weights), f"{folder}/{rank}.pt")
            saved = None if (step + 1) % interval else train.Checkpoint.from_directory(folder)
            train.report({"step": step, **_METRICS}, saved)
        if rank == step % _RANKS:
            job.pace(step, _STEPS)
    return weights


def _drive(expected: torch.Tensor, job: Job) -> None:
    plan = job.plan
    backend = ("rankwise", "gloo")[plan.variant % 2]
    failures = train.FailureConfig(
        max_failures=plan.count(*HARMS), stall_warning_s=plan.timeout, stall_timeout_s=plan.timeout
    )
    result = TorchTrainer(
        functools.partial(_train, job),
        scaling_config=train.ScalingConfig(_RANKS, launcher=plan.launcher),
        torch_config=TorchConfig(backend, shutdown_timeout_s=plan.timeout),
        run_config=train.RunConfig(
            "run",
            job.storage,
            failure_config=failures,
            checkpoint_config=train.CheckpointConfig(num_to_keep=2),
            callbacks=[_NotePublished(job)],
        ),
    ).fit()
    steps = [metrics["step"] for metrics in result.metrics_history]
    # A second driver has the history from the log, in which a full disk may have left gaps.
    may_lack_some = plan.count(*FILLS) and len(job.noted("launched")) > 1
    whole = sorted(set(steps)) if may_lack_some else list(range(_STEPS))
    job.expect(steps == whole, f"the history has the steps {steps}")
    with result.checkpoint.as_directory() as folder:
        for rank, weights in enumerate(result.return_values):
            job.expect(weights.equal(expected), f"the weights of rank {rank}")
            saved = torch.load(f"{folder}/{rank}.pt")[1]
            job.expect(saved.equal(expected), f"the last checkpoint of rank {rank}")
    job.note("finished")
