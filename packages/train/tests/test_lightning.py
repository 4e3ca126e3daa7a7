"""Lightning's Trainer, used as Ray Train's guide uses it."""

import functools
import os
import signal
import sys
import time
from pathlib import Path

import psutil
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
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def module(on_step=lambda step: None, optimizer=torch.optim.SGD):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.inner = regression.Regression()

        def training_step(self, batch):
            on_step(self.global_step)
            loss = self.inner(**batch)["loss"]
            self.log("loss", loss, sync_dist=True)
            return loss

        def validation_step(self, batch):
            self.log("val_loss", self.inner(**batch)["loss"], sync_dist=True)

        def predict_step(self, batch):
            return batch["labels"]

        def configure_optimizers(self):
            return optimizer(self.parameters(), regression.LEARNING_RATE)

    return Module()


def whole_batch(data=None):
    """Each step is then one of gradient descent on all samples."""
    return DataLoader(regression.samples() if data is None else data, batch_size=8)


def run_trainer(model, *loaders, reporting=None, **options):
    import lightning.pytorch as pl

    from rankwise.train import lightning

    defaults = {
        "max_epochs": 4,
        "devices": "auto",
        "accelerator": "auto",
        "strategy": lightning.RayDDPStrategy(),
        "plugins": [lightning.RayLightningEnvironment()],
        "callbacks": [lightning.RayTrainReportCallback(**reporting or {})],
    }
    trainer = lightning.prepare_trainer(pl.Trainer(**QUIET | defaults | options))
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            path = os.path.join(folder, lightning.RayTrainReportCallback.CHECKPOINT_NAME)
            trainer.fit(model, *loaders, ckpt_path=path)
    else:
        trainer.fit(model, *loaders)
    return trainer


def weight_in(checkpoint):
    return torch.load(Path(checkpoint.path, "checkpoint.ckpt"))["state_dict"]["inner.weight"]


def test_a_killed_run_ends_with_the_weights_of_an_undisturbed_one(fit, tmp_path, caplog):
    def work(name):
        def on_step(step):
            (tmp_path / f"{name}-{rank()}-{os.getpid()}").touch()
            if name == "killed" and step == 7:
                strike_once(tmp_path / "struck", 0)

        loader = DataLoader(regression.samples(12), batch_size=2, shuffle=True)
        run_trainer(module(on_step, torch.optim.Adam), loader, whole_batch())

    calm, killed = (
        fit(functools.partial(work, name), trainer=TorchTrainer, name=name, failure_config=RETRY)
        for name in ("calm", "killed")
    )
    assert [len([*tmp_path.glob(f"killed-{each}-*")]) for each in range(2)] == [2, 1]
    assert "several ranks saved" not in caplog.text
    assert torch.equal(weight_in(killed.checkpoint), weight_in(calm.checkpoint))
    assert killed.metrics_history == calm.metrics_history
    assert [(m["epoch"], m["step"]) for m in calm.metrics_history] == [
        (epoch, 3 * epoch + 3) for epoch in range(4)
    ]
    assert calm.metrics.keys() == {"loss", "val_loss", "epoch", "step"}


def test_a_sigterm_saves_the_epoch(fit, tmp_path):
    def on_step(step):
        if step == 1:
            strike_once(tmp_path / "struck", 1, signal.SIGTERM)
        if train.get_checkpoint() is None:
            time.sleep(0.1)

    def work():
        options = {"reporting": {"checkpoint_frequency": 200}, "max_epochs": 200}
        run_trainer(module(on_step), whole_batch(), **options)

    result = fit(work, trainer=TorchTrainer)  # with no failure allowed
    first, metrics = result.best_checkpoints[0]
    assert 1 < metrics["step"] < 200
    torch.testing.assert_close(weight_in(first), regression.descended(metrics["step"]))
    assert result.metrics["step"] == 200


def test_lightnings_own_strategies_use_the_workers(fit):
    def work():
        import lightning.pytorch as pl

        from rankwise.train.lightning import RayDDPStrategy

        choices = [
            {"strategy": "ddp"},
            {"strategy": "ddp", "devices": 2},
            {"strategy": "ddp_spawn", "devices": 3},
            {"strategy": "ddp_find_unused_parameters_true", "devices": 1},
            {"strategy": RayDDPStrategy()},
            {"strategy": pl.strategies.DDPStrategy(), "num_nodes": 4},
        ]
        background = {"checkpoint_upload_mode": train.CheckpointUploadMode.ASYNC}
        children = []
        for options in choices:
            model = module(lambda step: children.extend(psutil.Process().children()))
            loaders = whole_batch(), whole_batch()
            run_trainer(model, *loaders, plugins=None, reporting=background, **options)
        assert children == []

    result = fit(work, trainer=TorchTrainer)
    assert len(result.best_checkpoints) == 6 * 4
    for checkpoint, metrics in result.best_checkpoints:
        torch.testing.assert_close(weight_in(checkpoint), regression.descended(metrics["step"]))
        assert metrics["val_loss"] == pytest.approx(regression.loss_after(metrics["step"]))


def test_a_shard_is_not_divided_again_and_the_ranks_are_evened_out(fit):
    def work():
        shard = train.get_dataset_shard("train")
        trainer = run_trainer(model := module(), whole_batch(shard))
        return torch.cat(trainer.predict(model, whole_batch(shard)))

    data = regression.samples(7)
    result = fit(work, trainer=TorchTrainer, given={"datasets": {"train": data}})
    for own, labels in enumerate(result.return_values):
        assert labels.tolist() == [each["labels"].tolist() for each in data[own::2]]
    # Rank 1 has one sample fewer, and repeats one.
    candidates = [regression.descended(1, [*data, extra]) for extra in data[1::2]]
    found = weight_in(result.best_checkpoints[0][0])
    assert any(torch.allclose(found, each) for each in candidates)


def test_a_sharded_checkpoint_resumes_after_a_kill(fit, tmp_path):
    """Through FSDP2, the one sharded strategy that runs on CPUs."""

    def work():
        from lightning.pytorch.strategies import ModelParallelStrategy
        from torch.distributed.fsdp import fully_shard

        model = module(lambda step: step == 2 and strike_once(tmp_path / "struck", 1))

        def configure_model(self):
            fully_shard(self.inner, mesh=self.device_mesh["data_parallel"])

        type(model).configure_model = configure_model
        run_trainer(model, whole_batch(), strategy=ModelParallelStrategy(2, 1))
        return train.get_checkpoint() is not None, model.inner.weight.full_tensor().detach()

    result = fit(work, trainer=TorchTrainer, failure_config=RETRY)
    has_resumed, weight = result.return_value
    assert has_resumed
    torch.testing.assert_close(weight, regression.descended(4))
    assert len([*Path(result.checkpoint.path, "checkpoint.ckpt").glob("*.distcp")]) == 2


def test_what_cannot_work_is_refused_by_name(fit):
    def work():
        import lightning.pytorch as pl
        from lightning.pytorch.utilities.exceptions import MisconfigurationException

        from rankwise.train import lightning

        with pytest.raises(RuntimeError, match="SingleDeviceStrategy doesn't span"):
            run_trainer(module(), whole_batch(), strategy="auto", plugins=None)
        with pytest.raises(RuntimeError, match="SingleDeviceStrategy doesn't span"):
            pl.Trainer(callbacks=lightning.RayTrainReportCallback(), **QUIET).fit(
                module(), whole_batch()
            )
        with pytest.raises(ValueError, match=r"devices=1.*world size \(2\)"):
            pl.Trainer(strategy="ddp", devices="auto", **QUIET).fit(module(), whole_batch())
        with pytest.raises(RuntimeError, match="RayFSDPStrategy needs a GPU"):
            run_trainer(module(), whole_batch(), strategy=lightning.RayFSDPStrategy())
        with pytest.raises((RuntimeError, MisconfigurationException), match="DeepSpeed"):
            run_trainer(module(), whole_batch(), strategy=lightning.RayDeepSpeedStrategy())
        for error, options in [
            (ValueError, {"validation": True}),
            (ValueError, {"checkpoint_frequency": 0}),
            (TypeError, {"checkpoint_frequency": True}),
        ]:
            with pytest.raises(error, match=next(iter(options))):
                lightning.RayTrainReportCallback(**options)

    assert fit(work, trainer=TorchTrainer).checkpoint is None


def test_ray_data_feeds_a_run_that_loses_a_node(fit, tmp_path):
    """The survivor becomes rank 0 and goes on alone, in the same process."""
    import ray

    def work():
        size = train.get_context().get_world_size()
        batches = train.get_dataset_shard("train").iter_torch_batches(batch_size=8 // size)
        return run_trainer(module(regression.losing_rank_0(tmp_path, 2)), batches).world_size

    rows = [{name: value.numpy() for name, value in each.items()} for each in regression.samples()]
    nodes = [{"num_cpus": 2}, *[{"num_cpus": 0, "resources": {"worker": 1}}] * 2]
    with ray_cluster(*nodes, by_value=sys.modules[__name__]) as cluster:
        scaling = train.ScalingConfig(num_workers=(1, 2), resources_per_worker={"worker": 1})
        options = {"given": {"datasets": {"train": ray.data.from_items(rows)}}}
        with regression.removing_node(cluster, tmp_path):
            result = fit(work, scaling, trainer=TorchTrainer, failure_config=RETRY, **options)
    assert result.return_values == [1]
    assert regression.survivor_kept_its_process(tmp_path)
    torch.testing.assert_close(weight_in(result.checkpoint), regression.descended(4))
