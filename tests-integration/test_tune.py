"""Ray Tune drives the trainer, on a private cluster."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

from rankwise import train
from rankwise.train.torch import TorchTrainer
from rankwise.train.tune import CHECKPOINT_PATH_KEY, TuneReportCallback
from testkit import processes
from testkit.clusters import ray_cluster
from testkit.training import first_time, load, rank, save

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(400)]

EXAMPLE = Path(__file__).parent.parent / "examples/tune.py"
CPUS = 3


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster({"num_cpus": CPUS}, by_value=sys.modules[__name__]) as cluster:
        yield cluster


def search(folder, work, launcher="ray", reserved=CPUS, **options):
    """One trial of two workers."""
    from ray import tune

    def trial(config):
        (folder / "trial-pid").write_text(str(os.getpid()))
        name = tune.get_context().get_trial_id()
        scaling = train.ScalingConfig(num_workers=2, launcher=launcher)
        run = train.RunConfig(name, folder / "runs", callbacks=[TuneReportCallback()])
        TorchTrainer(work, scaling_config=scaling, run_config=run).fit()

    bundles = tune.PlacementGroupFactory([{"CPU": 1}] * reserved)
    run = tune.RunConfig(storage_path=str(folder), verbose=0, **options)
    (result,) = tune.Tuner(tune.with_resources(trial, bundles), run_config=run).fit()
    assert result.error is None
    return result


def await_release(folder):
    """The workers that left a file have ended, and the cluster is free."""
    import ray

    pids = [int(file.suffix[1:]) for file in folder.glob("worker.*")]
    processes.await_end(pids, 30)
    processes.eventually(lambda: ray.available_resources().get("CPU") == CPUS)
    return pids


def test_the_example_stops_poor_trials_early_and_finds_the_best(cluster, tmp_path):
    def run():
        environment = os.environ | {"RAY_ADDRESS": cluster.address}
        result = processes.run([sys.executable, EXAMPLE, tmp_path], env=environment)
        assert result.returncode == 0, result.stdout + result.stderr
        return re.findall(r"^(?:lr |best: ).*", result.stdout, re.MULTILINE)

    *trials, best = said = run()
    assert [(line.split()[1], line.split()[5]) for line in trials] == [
        ("0.3:", "8"),
        ("0.03:", "2"),
        ("0.003:", "2"),
    ]
    torch.manual_seed(0)
    model, inputs = torch.nn.Linear(4, 1), torch.randn(64, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    for _ in range(8):
        optimizer.zero_grad()
        (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
    _, weights = torch.load(Path(best.split("'")[1], "state.pt"))
    torch.testing.assert_close(weights, model.state_dict())
    assert run() == said  # restored, with nothing left to do
    assert len(os.listdir(tmp_path / "runs")) == 3


def test_the_example_finishes_a_search_that_was_interrupted(cluster, tmp_path):
    command = [sys.executable, EXAMPLE, tmp_path]
    environment = os.environ | {"RAY_ADDRESS": cluster.address}
    with processes.started(command, env=environment) as program:
        manifests = "runs/*/*/rankwise-manifest.json"
        first = processes.eventually(lambda: min(tmp_path.glob(manifests), default=None), 120)
        program.send_signal(signal.SIGINT)
        program.communicate(timeout=120)
    written = first.read_bytes()
    assert len(os.listdir(tmp_path / "runs")) < 3
    result = processes.run(command, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"^lr 0.3: .* after 8 epochs$", result.stdout, re.MULTILINE)
    assert f"best: Checkpoint('{first.parents[1]}/checkpoint_000007_" in result.stdout
    assert len(os.listdir(tmp_path / "runs")) == 3
    assert [each.read_bytes() for each in first.parents[1].glob("*_000000_*/*.json")] == [written]


@pytest.mark.parametrize(("launcher", "reserved"), [("ray", CPUS), ("ray", 1), ("mp", 1)])
def test_a_stopped_trial_leaves_no_workers(cluster, tmp_path, launcher, reserved):
    """By default Tune reserves one CPU, as Ray Train's scripts leave it."""

    def work():
        (tmp_path / f"worker.{os.getpid()}").touch()
        for step in range(3):
            train.report({"step": step})
        time.sleep(600)

    result = search(tmp_path, work, launcher, reserved, stop={"step": 2})
    assert result.metrics_dataframe["step"].tolist() == [0, 1, 2]
    assert CHECKPOINT_PATH_KEY not in result.metrics
    assert len(await_release(tmp_path)) == 2


def test_a_trial_whose_process_is_killed_resumes(cluster, tmp_path):
    from ray import tune

    class Killer(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            if result["step"] == 1 and first_time(tmp_path / "killed"):
                os.kill(int((tmp_path / "trial-pid").read_text()), signal.SIGKILL)

    def work():
        (tmp_path / f"worker.{os.getpid()}").touch()
        start = load(train.get_checkpoint(), "next", 0)
        for step in range(start, 4):
            if (start, step) == (0, 2):
                time.sleep(600)
            save({"step": step, "start": start}, {} if rank() else {"next": step + 1})

    seen = []

    class Recorder(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            seen.append((result["start"], result["step"]))

    options = {"failure_config": tune.FailureConfig(1), "callbacks": [Recorder(), Killer()]}
    result = search(tmp_path, work, **options)
    assert seen == [(0, 0), (0, 1), (2, 2), (2, 3)]
    assert load(train.Checkpoint(result.metrics[CHECKPOINT_PATH_KEY]), "next") == 4
    assert len(await_release(tmp_path)) == 4


@pytest.mark.filterwarnings("ignore:.*get_trial_id")
def test_the_callback_needs_a_trial(cluster):
    with pytest.raises(RuntimeError, match="inside the function that Tune runs"):
        TuneReportCallback()
