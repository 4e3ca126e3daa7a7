"""Accelerate's plain Accelerator, with no import from Rankwise's integrations."""

import os
import sys
import tempfile

import pytest
import torch
from torch.utils.data import DataLoader

from rankwise import train
from rankwise.train.torch import TorchTrainer
from testkit import regression
from testkit.clusters import ray_cluster
from testkit.regression import strike_once
from testkit.training import rank

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(400)]

RETRY = train.FailureConfig(max_failures=1)


def run_accelerator(on_step):
    """Six steps of gradient descent on all samples, each gathered from two microbatches."""
    from accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=2)
    model, done = regression.Regression(), 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            done, model.weight.data = torch.load(f"{folder}/state.pt")
    parallel, optimizer, loader = accelerator.prepare(
        model,
        torch.optim.SGD(model.parameters(), regression.LEARNING_RATE),
        DataLoader(regression.samples(), 4 // accelerator.num_processes),
    )
    for step in range(done, 6):
        for batch in loader:
            with accelerator.accumulate(parallel):
                accelerator.backward(parallel(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            on_step(step)
        with tempfile.TemporaryDirectory() as folder:
            accelerator.save((step + 1, model.weight.data), f"{folder}/state.pt")
            train.report({"step": step}, train.Checkpoint.from_directory(folder))
    return done, accelerator.num_processes, model.weight.data


def test_a_run_that_is_killed_between_microbatches_resumes(fit, tmp_path):
    def on_step(step):
        (tmp_path / f"pid-{rank()}-{os.getpid()}").touch()
        if step == 3:
            strike_once(tmp_path / "struck", 1)

    result = fit(lambda: run_accelerator(on_step), trainer=TorchTrainer, failure_config=RETRY)
    assert [len([*tmp_path.glob(f"pid-{each}-*")]) for each in range(2)] == [1, 2]
    for done, size, weight in result.return_values:
        assert (done, size) == (3, 2)
        torch.testing.assert_close(weight, regression.descended(6))


def test_a_survivor_learns_its_new_rank_and_world_size(fit, tmp_path):
    on_step = regression.losing_rank_0(tmp_path, 3)

    def work():
        from lightning.pytorch.utilities import rank_zero_only

        return rank_zero_only.rank, *run_accelerator(on_step)

    nodes = [{"num_cpus": 0}, *[{"num_cpus": 1}] * 2]
    with (
        ray_cluster(*nodes, by_value=sys.modules[__name__]) as cluster,
        regression.removing_node(cluster, tmp_path),
    ):
        scaling = train.ScalingConfig(num_workers=(1, 2))
        result = fit(work, scaling, trainer=TorchTrainer, failure_config=RETRY)
    assert regression.survivor_kept_its_process(tmp_path)
    lightnings_rank, done, size, weight = result.return_value
    assert (lightnings_rank, done, size) == (0, 3, 1)
    torch.testing.assert_close(weight, regression.descended(6))
