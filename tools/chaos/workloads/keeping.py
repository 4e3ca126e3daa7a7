"""Three workers train with `train.keep` and no checkpoint. They must lose no committed step, and
end with the bits of one process."""

import functools
import importlib
import os
import time
from collections.abc import Callable
from typing import Any

import torch

from chaos.faults import HARMS
from chaos.job import Job, Workload
from rankwise import train
from rankwise.train._worker.keep import commit, group
from rankwise.train.torch import TorchConfig, TorchTrainer, accumulate_gradients

_RANKS, _STEPS, _MICROBATCHES = 3, 12, 5
_OWN_NUMBERS = 100_000  # too many to go to every rank, so they are kept as FSDP2's shards are
_STAGE_SECONDS = 0.003


def prepare() -> Workload:
    importlib.import_module("tensorboardX")  # once, and not in each driver
    model = _new_model()
    for step in range(_STEPS):
        _step(model, step)
    return Workload(
        functools.partial(_drive, model.weight.detach()),
        # To find the cause, for survivors to unwind, and two roll calls.
        wind_down=2.0 + 10.0 + 5.0 + 5.0,
        survives=lambda role, job: True,
        resumes=True,
    )


def _new_model() -> torch.nn.Linear:
    model = torch.nn.Linear(16, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    return model


def _step(model: torch.nn.Linear, step: int) -> None:
    """With no optimiser, which would import torch's compiler in every worker."""

    def loss_of(_: int) -> torch.Tensor:
        x = torch.randn(8, 16)
        return (model(x) - x[:, :1].sin()).square().mean()

    model.zero_grad()
    accumulate_gradients(model, loss_of, range(_MICROBATCHES), seed=step)
    model.weight.data -= 0.1 * model.weight.grad


@functools.cache
def _slow_down_keep() -> None:
    """A commit of so little takes a millisecond, in which few faults would land."""

    def slowed(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: time.sleep(_STAGE_SECONDS) or function(*args)

    for name in ("gather", "exchange", "barrier"):
        setattr(group.KeepGroup, name, slowed(getattr(group.KeepGroup, name)))
    commit.copy_for_later = slowed(commit.copy_for_later)


def _train(job: Job) -> tuple[torch.Tensor, torch.Tensor]:
    rank, is_sharded = train.get_context().get_world_rank(), job.plan.variant // 2 % 2
    job.note_worker(rank)
    _slow_down_keep()
    model, own = _new_model(), torch.nn.Module()
    own.register_buffer("count", torch.full((_OWN_NUMBERS if is_sharded else 1,), 100.0 * rank))
    # All workers die with their driver or their supervisor.
    family = [len(job.noted("launched")), os.getppid()]
    committed = max((n for *by, n in job.noted("committed") if by == family), default=0)
    if committed:
        job.note("restoring")
    state = train.keep(model=model, own=own)
    if state.step < committed and job.plan.count(*HARMS) < (2 if is_sharded else _RANKS):
        job.note("lost", f"it resumed after {state.step} steps, though {committed} were committed")
    for step in range(state.step, _STEPS):
        _step(model, step)
        own.count += 1
        train.report({"step": step})
        if rank == step % _RANKS:
            job.pace(step, _STEPS)
            job.note("committing")
        state.commit()
        job.note("committed", [*family, state.step])
    return model.weight.detach(), own.count


def _drive(expected: torch.Tensor, job: Job) -> None:
    plan = job.plan
    failures = train.FailureConfig(
        max_failures=plan.count(*HARMS), stall_warning_s=plan.timeout, stall_timeout_s=plan.timeout
    )
    result = TorchTrainer(
        functools.partial(_train, job),
        scaling_config=train.ScalingConfig(_RANKS, launcher=plan.launcher),
        torch_config=TorchConfig(
            ("rankwise", "gloo")[plan.variant % 2], shutdown_timeout_s=plan.timeout
        ),
        run_config=train.RunConfig("run", job.storage, failure_config=failures),
    ).fit()
    steps = [metrics["step"] for metrics in result.metrics_history]
    job.expect(steps == list(range(_STEPS)), f"the history has the steps {steps}")
    for rank, (weights, count) in enumerate(result.return_values):
        job.expect(weights.equal(expected), f"the weights of rank {rank}")
        job.expect((count == 100 * rank + _STEPS).all(), f"the own state of rank {rank}")
    job.note("finished")
