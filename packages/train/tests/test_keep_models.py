"""`train.keep` with real models and optimisers, and on Ray nodes that come and go."""

import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from rankwise import train
from rankwise.train.torch import TorchTrainer, accumulate_gradients, prepare_model
from testkit.clusters import add_node, ray_cluster
from testkit.regression import await_node_removal, removing_node, strike_once
from testkit.training import first_time, rank

heavy = pytest.mark.heavy


def network(normalises=True):
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(33) if normalises else nn.Identity()
    model = nn.Sequential(nn.Linear(80, 33), norm, nn.Dropout(0.2 * normalises), nn.Linear(33, 1))
    model[0].weight.requires_grad_(False)
    return model


def data():
    rows = torch.randn(48, 81, generator=torch.Generator().manual_seed(0))
    return TensorDataset(rows[:, :80], rows[:, 80:])


def whole(model):
    state = model.state_dict().items()
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state}


def prepared(strategy):
    """The model, its optimiser, and what of that to keep."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.optim import ZeroRedundancyOptimizer

    if strategy == "zero":
        model = prepare_model(network())
        zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
        return model, zero, {"optimizer": zero.optim, "groups": Groups(zero)}
    options = {}
    if strategy == "hsdp":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
        strategy, options = "fsdp", {"mesh": mesh}
    model = prepare_model(network(), parallel_strategy=strategy, parallel_strategy_kwargs=options)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return model, optimizer, {"optimizer": optimizer}


class Groups:
    """ZeRO's own learning rate, which a scheduler sets, and which it copies to its `.optim`."""

    def __init__(self, zero):
        self.group = zero.param_groups[0]

    def state_dict(self):
        return {"lr": self.group["lr"]}

    def load_state_dict(self, state):
        self.group.update(state)


def epochs(strategy, strike):
    """With each rank's own dropout and statistics. Gives the weights, and the first step."""

    def work():
        model, optimizer, kept = prepared(strategy)
        torch.manual_seed(rank())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        sampler = train.ResumableSampler(48, 4)
        state = train.keep(model=model, schedule=schedule, sampler=sampler, **kept)
        first = state.step
        while sampler.epoch < 2:
            for x, y in DataLoader(data(), batch_sampler=sampler, generator=torch.Generator()):
                optimizer.zero_grad()
                (model(x) - y).square().mean().backward()
                optimizer.step()
                strike(state.step)
                schedule.step()
                sampler.advance()
                with torch.no_grad():
                    model(x)  # FSDP2 leaves its outermost parameters gathered
                state.commit()
                train.report({})
        return whole(model), first

    return work


@pytest.mark.parametrize(
    ("strategy", "workers"),
    [("ddp", 2), *(pytest.param(*p, marks=heavy) for p in [("fsdp", 3), ("hsdp", 4), ("zero", 2)])],
)
def test_kills_change_no_bit(fit, tmp_path, strategy, workers):
    def strike(step):
        if step in (3, 5):
            strike_once(tmp_path / f"struck {step}", {3: 0, 5: 1}[step])

    scaling = train.ScalingConfig(workers, num_spare_workers=1)
    options = {"trainer": TorchTrainer, "failure_config": train.FailureConfig(max_failures=2)}
    calm = fit(epochs(strategy, lambda _: None), workers, **options)
    struck = fit(epochs(strategy, strike), scaling, **options)
    for (expected, _), (weights, first) in zip(
        calm.return_values, struck.return_values, strict=True
    ):
        assert first == 5
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)


@heavy
def test_shards_whose_owner_and_backup_both_die_are_not_made_up(fit, tmp_path, caplog):
    def strike(step):
        if step == 3:
            dist.barrier()
            for victim in (0, 1):
                strike_once(tmp_path / f"struck {victim}", victim)

    failures = train.FailureConfig(max_failures=2)
    result = fit(epochs("fsdp", strike), 3, trainer=TorchTrainer, failure_config=failures)
    assert [first for _, first in result.return_values] == [0, 0, 0]
    assert "no whole copy of the kept state is left" in caplog.text


STEPS = 12


def accumulated(at_step):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    sampler = train.ResumableSampler(48, 15, rank=0, world_size=1)
    state = dist.is_initialized() and train.keep(model=model, optimizer=optimizer, sampler=sampler)

    def loss_of(indices):
        x, y = data()[indices]
        return (model(x) - y).square().mean()

    for step in range(state.step if state else 0, STEPS):
        at_step(step)
        indices = next(iter(sampler))
        optimizer.zero_grad()
        accumulate_gradients(model, loss_of, torch.tensor(indices).split(3), seed=step)
        optimizer.step()
        sampler.advance()
        if state:
            train.report({"step": step, "workers": dist.get_world_size()})
            state.commit()
    return whole(model)


def sharded(at_step):
    """Every rank takes the whole batch, so the number of ranks changes only the rounding."""
    model = network(normalises=False)
    model = prepare_model(model, parallel_strategy="fsdp") if dist.is_initialized() else model
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    state = dist.is_initialized() and train.keep(model=model, optimizer=optimizer)
    for step in range(state.step if state else 0, STEPS):
        at_step(step)
        x, y = data()[step : step + 8]
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        optimizer.step()
        if state:
            train.report({"step": step, "workers": dist.get_world_size()})
            state.commit()
    return whole(model)


@heavy
def test_a_run_that_grows_from_one_worker_draws_other_numbers_on_the_new_one(fit):
    def work():
        torch.manual_seed(rank())
        state = train.keep(sampler=train.ResumableSampler(4, 1))
        while train.get_context().get_world_size() == 1:
            train.report({"step": state.step})
            state.commit()
            time.sleep(0.05)
        return state.step > 0, torch.rand(1).item()

    class Grow(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            if len(cluster.list_all_nodes()) == 1:
                add_node(cluster, num_cpus=1)

    scaling = train.ScalingConfig((1, 2), elastic_resize_monitor_interval_s=0)
    with ray_cluster({"num_cpus": 1}, by_value=sys.modules[__name__]) as cluster:
        result = fit(work, scaling, callbacks=[Grow()])
    draws = [torch.rand(1, generator=torch.Generator().manual_seed(r)).item() for r in (0, 1)]
    assert result.return_values == [(True, draw) for draw in draws]


@heavy
@pytest.mark.timeout(400)
@pytest.mark.parametrize(("loop", "tolerance"), [(accumulated, 0), (sharded, 1e-5)])
def test_a_run_shrinks_grows_and_is_killed_with_no_checkpoint(fit, tmp_path, loop, tolerance):
    """Rank 0's node, with two of four workers, is lost. Later a node of one worker joins."""

    def at_step(step):
        if (step, rank()) == (3, 0) and first_time(tmp_path / "lost"):
            await_node_removal(tmp_path)
        if step == 6 and dist.get_world_size() == 2:
            while True:  # until the run is stopped in order to grow
                dist.barrier()
                time.sleep(0.05)
        if step == 9:
            strike_once(tmp_path / "struck", 1)

    class Grow(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            if metrics[0]["step"] == 5:
                add_node(cluster, num_cpus=1)

    scaling = train.ScalingConfig((2, 4), elastic_resize_monitor_interval_s=0)
    nodes = ({"num_cpus": cpus} for cpus in (0, 2, 2))
    with (
        ray_cluster(*nodes, by_value=sys.modules[__name__]) as cluster,
        removing_node(cluster, tmp_path),
    ):
        failures = train.FailureConfig(max_failures=3)
        result = fit(
            lambda: loop(at_step),
            scaling,
            trainer=TorchTrainer,
            failure_config=failures,
            callbacks=[Grow()],
        )
    history = result.metrics_history
    assert [each["step"] for each in history] == list(range(STEPS))
    assert [each["workers"] for each in history][2:7] == [4, 2, 2, 2, 3]
    assert (tmp_path / "struck").exists()
    threads = torch.get_num_threads()
    try:
        expected = loop(lambda _: None)
    finally:
        torch.set_num_threads(threads)
    for weights in result.return_values:
        torch.testing.assert_close(weights, expected, rtol=0, atol=tolerance)
