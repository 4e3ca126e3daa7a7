"""Training on Ray nodes that share only a network and a folder, and when the network is cut."""

import os
import tempfile

import pytest
import torch

from rankwise import train
from rankwise.train.torch import TorchConfig, TorchTrainer, prepare_model
from testkit import processes
from testkit.networks import NOTICED_SECONDS, network, timed_failure
from testkit.training import first_time, rank

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]
STEPS = 6


def new_model():
    torch.manual_seed(0)
    return torch.nn.Linear(8, 1)


def descend(model, step, rows):
    x = torch.randn(4, 8, generator=torch.Generator().manual_seed(step))[rows]
    model.zero_grad()
    (model(x) - x[:, :1]).square().mean().backward()
    for weight in model.parameters():
        weight.data -= 0.1 * weight.grad


def work(folder):
    """If the folder has "hold", it waits halfway for the test to cut a link."""
    model, first = new_model(), 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as saved:
            first, state = torch.load(f"{saved}/state.pt")
        model.load_state_dict(state)
    wrapped = prepare_model(model)
    for step in range(first, STEPS):
        if step == STEPS // 2 and first_time(folder / f"waiting-{rank()}-{os.uname().nodename}"):
            processes.eventually(lambda: not (folder / "hold").exists(), 300)
        descend(wrapped, step, slice(rank(), None, train.get_context().get_world_size()))
        with tempfile.TemporaryDirectory() as saved:
            torch.save((step + 1, model.state_dict()), f"{saved}/state.pt")
            train.report({}, None if rank() else train.Checkpoint.from_directory(saved))
    return os.uname().nodename, first, model.weight.data


def fit(folder, backend=None, workers=2, failures=0, init_method="env"):
    return TorchTrainer(
        lambda: work(folder),
        scaling_config=train.ScalingConfig(workers),
        torch_config=TorchConfig(backend, init_method),
        run_config=train.RunConfig(
            storage_path=folder, failure_config=train.FailureConfig(max_failures=failures)
        ),
    ).fit()


def assert_trained(result):
    """As one process does on whole batches. Returns each rank's host, and where it resumed."""
    model = new_model()
    for step in range(STEPS):
        descend(model, step, slice(None))
    for *_, weight in result:
        torch.testing.assert_close(weight, model.weight.data)
    return [(host, first) for host, first, _ in result]


def cut_halfway(net, driver, folder, culprit, direction="both"):
    """Returns the host that is cut off, and when."""
    (folder / "hold").touch()
    driver.resume()
    processes.eventually(
        lambda: (
            len(list(folder.glob("waiting-*"))) == 2
            and len(list(folder.glob("*/*/*manifest.json"))) == STEPS // 2
        ),
        300,
    )
    (host,) = (each for each in net.hosts if (folder / f"waiting-{culprit}-{each.name}").exists())
    cut_at = net.cut(host, direction)
    (folder / "hold").unlink()
    return host, cut_at


@pytest.mark.parametrize(
    ("backend", "direction", "ipv6"),
    [
        ("rankwise", "both", False),
        ("rankwise", "in", True),
        ("rankwise", "out", False),
        ("gloo", "both", False),
        ("gloo", "out", True),
    ],
)
def test_a_run_works_on_a_poor_link_and_names_the_rank_that_is_cut_off(
    tmp_path, backend, direction, ipv6
):
    def drive():
        yield fit(tmp_path / "whole", backend, init_method="tcp").return_values
        yield timed_failure(fit, tmp_path, backend)

    with network(3, ipv6) as net:
        net.start_ray(0, 1, 1)
        driver = net.hosts[0].drive(drive)
        net.shape(delay=0.01, loss=0.02, rate=8e6)
        assert sorted(assert_trained(next(driver))) == [("host-1", 0), ("host-2", 0)]
        net.shape()
        host, cut_at = cut_halfway(net, driver, tmp_path, 1, direction)
        error, failed_at = driver.answer()
    assert isinstance(error, train.TrainingWorkerError), error
    assert str(error).startswith("rank 1 (pid")
    assert f"on {host.name}) died or can't be reached" in str(error)
    assert failed_at - cut_at < NOTICED_SECONDS


def test_a_cut_that_a_peer_notices_first_is_still_blamed_on_the_rank_that_is_cut_off(tmp_path):
    def notice_at_once():
        (tmp_path / f"waiting-{rank()}-{os.uname().nodename}").touch()
        train.report({})
        processes.eventually(lambda: rank() == 0 and (tmp_path / "cut").exists(), 300)
        raise RuntimeError("rank 1 is gone")  # as DDP and Gloo do

    def drive():
        scaling, run = train.ScalingConfig(2), train.RunConfig(storage_path=tmp_path)
        yield timed_failure(
            TorchTrainer(notice_at_once, scaling_config=scaling, run_config=run).fit
        )

    with network(3) as net:
        net.start_ray(0, 1, 1)
        driver = net.hosts[0].drive(drive).resume()
        processes.eventually(lambda: any(map(os.path.getsize, tmp_path.glob("*/*.jsonl"))), 300)
        (host,) = (each for each in net.hosts if (tmp_path / f"waiting-1-{each.name}").exists())
        net.cut(host, "out")
        (tmp_path / "cut").touch()
        error, _ = driver.answer()
    assert isinstance(error, train.TrainingWorkerError), error
    assert str(error).startswith("rank 1 (pid")


@pytest.mark.parametrize(
    ("cpus", "workers"), [((0, 1, 1, 1), 2), ((0, 1, 1), (1, 2))], ids=["moves", "shrinks"]
)
def test_a_run_recovers_from_a_cut(tmp_path, cpus, workers):
    def drive():
        yield fit(tmp_path, workers=workers, failures=1).return_values

    with network(len(cpus)) as net:
        net.start_ray(*cpus)
        driver = net.hosts[0].drive(drive)
        host, _ = cut_halfway(net, driver, tmp_path, culprit=0)
        ranks = assert_trained(driver.answer())
    left = [each.name for each in net.hosts[1:] if each is not host]
    assert sorted(ranks) == [(name, STEPS // 2) for name in left]


def test_a_run_goes_on_in_the_same_places_once_a_cut_is_mended(tmp_path, capfd):
    """The rank that was cut off still runs then, and must not disturb its successor."""

    def drive():
        yield fit(tmp_path, failures=1).return_values

    with network(3) as net:
        net.start_ray(0, 1, 1)
        driver = net.hosts[0].drive(drive)
        host, _ = cut_halfway(net, driver, tmp_path, culprit=0)
        processes.eventually(lambda: "recovering" in capfd.readouterr().err, NOTICED_SECONDS)
        net.mend(host)
        ranks = assert_trained(driver.answer())
    assert sorted(ranks) == [("host-1", STEPS // 2), ("host-2", STEPS // 2)]
