"""A user's whole loop ends with the same weights, however its workers come and go."""

import os
import random
import signal
import sys
import textwrap
import time

import numpy
import pytest
import torch
from torch.utils.data import DataLoader

from rankwise import train
from rankwise.comm.runtime.threads import start_call
from rankwise.train.torch import (
    TorchTrainer,
    accumulate_gradients,
    enable_reproducibility,
    prepare_data_loader,
    prepare_model,
)
from testkit import processes
from testkit.clusters import add_node, ray_cluster
from testkit.gradients import MODELS, train_resumably
from testkit.networks import network
from testkit.training import first_time, rank

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]


def fit(folder, function, workers, failures=0, resize_seconds=60):
    return TorchTrainer(
        function,
        scaling_config=train.ScalingConfig(
            workers, elastic_resize_monitor_interval_s=resize_seconds
        ),
        run_config=train.RunConfig(
            storage_path=folder, failure_config=train.FailureConfig(max_failures=failures)
        ),
    ).fit()


def train_all():
    return {name: train_resumably(name) for name in MODELS}


@pytest.fixture(scope="module")
def on_one_worker(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("one"), train_all, 1).return_value


@pytest.mark.parametrize("workers", [2, 3, 4, 8])
def test_on_one_host(tmp_path, on_one_worker, workers):
    assert fit(tmp_path, train_all, workers).return_values == [on_one_worker] * workers


def test_on_several_hosts(tmp_path, on_one_worker):
    def work():
        return os.uname().nodename, train_all()

    def drive():
        yield fit(tmp_path, work, 3).return_values

    with network(2) as net:
        net.start_ray(1, 2)
        hosts, results = zip(*next(net.hosts[0].drive(drive)), strict=True)
    assert sorted(hosts) == ["host-0", "host-1", "host-1"]
    assert results == (on_one_worker,) * 3


def test_with_several_threads(tmp_path):
    def work():
        return train_resumably("mlp", 2, threads=2), torch.get_num_threads()

    (alone,) = fit(tmp_path, work, 1).return_values
    assert fit(tmp_path, work, 3).return_values == [alone] * 3
    assert alone[1] == 2


@pytest.mark.parametrize("name", MODELS)
def test_through_a_run_that_shrinks_grows_and_is_killed(tmp_path, on_one_worker, name):
    """Three workers lose rank 0's node in step 3, two become four, and one is killed in step 7."""

    def before_step(step, save):
        import ray

        size = train.get_context().get_world_size()
        if (step, rank()) == (3, 0) and first_time(tmp_path / "reached"):
            (tmp_path / "doomed").write_text(ray.get_runtime_context().get_node_id())
            time.sleep(300)
        while step == 5 and size < 4:  # a run grows only after a checkpoint
            (tmp_path / "shrunk").touch()
            save()
            time.sleep(0.3)
        if (step, rank()) == (7, 1) and first_time(tmp_path / "killed"):
            os.kill(os.getpid(), signal.SIGKILL)

    def work():
        return train_resumably(name, before_step=before_step)

    def has(note):
        assert not run.done(), run.result()
        return (tmp_path / note).exists()

    with ray_cluster({"num_cpus": 0}, *[{"num_cpus": 1}] * 3) as cluster:
        run = start_call("run", fit, tmp_path, work, (2, 4), 2, 0)
        doomed = processes.eventually(
            lambda: has("doomed") and (tmp_path / "doomed").read_text(), 200
        )
        (node,) = (each for each in cluster.worker_nodes if each.node_id == doomed)
        cluster.remove_node(node, allow_graceful=False)
        processes.eventually(lambda: has("shrunk"), 200)
        add_node(cluster, num_cpus=2)
        result = run.result()
    assert result.return_values == [on_one_worker[name]] * 4
    assert (tmp_path / "killed").exists()
    sizes = {each["step"]: each["workers"] for each in result.metrics_history}
    assert (sizes[4], sizes[6]) == (2, 4)


def test_under_torchrun_and_in_a_plain_script(tmp_path):
    (script := tmp_path / "script.py").write_text(
        textwrap.dedent("""
        import os, torch
        from rankwise.train.torch import accumulate_gradients, enable_reproducibility
        from testkit.gradients import Transformer, bits_of_state, loss_on

        if "RANK" in os.environ:
            torch.distributed.init_process_group("gloo")
        enable_reproducibility(1)
        model = Transformer()
        optimiser = torch.optim.AdamW(model.parameters())
        for step in range(3):
            optimiser.zero_grad()
            batches = [[step, index] for index in range(5)]
            accumulate_gradients(model, lambda x: loss_on(model, x), batches, seed=step)
            optimiser.step()
        if os.environ.get("RANK", "0") == "0":
            print(bits_of_state(model))
        if "RANK" in os.environ:
            torch.distributed.barrier()
            torch.distributed.destroy_process_group()
        """)
    )
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    plain, spread = (
        processes.run([sys.executable, *launcher, script], env=environment)
        for launcher in ([], torchrun)
    )
    assert (plain.returncode, spread.returncode) == (0, 0), plain.stderr + spread.stderr
    assert "head.bias" in plain.stdout
    assert spread.stdout == plain.stdout


def test_the_run_blames_the_rank_whose_microbatch_failed(tmp_path):
    def work():
        model = torch.nn.Linear(1, 1)
        accumulate_gradients(model, lambda x: model(torch.tensor([1 / x])), [2, 1, 0], seed=0)

    with pytest.raises(train.TrainingFailedError, match="rank 2") as caught:
        fit(tmp_path, work, 3)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_enable_reproducibility_repeats_a_ddp_run_with_loader_processes(tmp_path):
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return torch.tensor([index, random.random(), numpy.random.rand(), torch.rand(())])

    def once(seed):
        enable_reproducibility(seed)
        assert torch.are_deterministic_algorithms_enabled()
        model = prepare_model(torch.nn.Linear(4, 1))
        for batch in prepare_data_loader(DataLoader(Noisy(), 2, shuffle=True, num_workers=1)):
            model(batch.float()).sum().backward()
        weight = model.module.weight
        return weight.tolist(), weight.grad.tolist(), random.random(), numpy.random.rand()

    first, again, other = fit(tmp_path, lambda: [once(seed) for seed in (3, 3, 4)], 2).return_value
    assert first == again
    assert all(one != another for one, another in zip(first, other, strict=True))
    with pytest.raises(ValueError, match="at least 1"):
        enable_reproducibility(num_threads=0)
