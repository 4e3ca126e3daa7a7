"""Hugging Face's Trainer, used as Ray Train's guide uses it."""

import functools
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

from rankwise import train
from rankwise.comm import RankwiseError
from rankwise.train.torch import TorchTrainer
from testkit import regression
from testkit.clusters import ray_cluster
from testkit.regression import strike_once
from testkit.training import load, rank

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(400)]

RETRY = train.FailureConfig(max_failures=1)


def run_trainer(folder, model=None, data=None, on_step=lambda step: None, given=None, **options):
    """By default, each step is one of gradient descent on all of `regression.samples`."""
    import transformers

    from rankwise.train.huggingface.transformers import RayTrainReportCallback, prepare_trainer

    class Observer(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            on_step(state.global_step)

    defaults = {
        "max_steps": 6,
        "save_steps": 2,
        "logging_steps": 1,
        "per_device_train_batch_size": 8 // train.get_context().get_world_size(),
        "optim": "sgd",
        "learning_rate": regression.LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "disable_tqdm": True,
    }
    trainer = transformers.Trainer(
        model or regression.Regression(),
        transformers.TrainingArguments(str(folder), **defaults | options),
        train_dataset=regression.samples() if data is None else data,
        callbacks=[Observer()],
        **given or {},
    )
    trainer.add_callback(RayTrainReportCallback())
    trainer = prepare_trainer(trainer)
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as saved:
            trainer.train(os.path.join(saved, RayTrainReportCallback.CHECKPOINT_NAME))
    else:
        trainer.train()
    return trainer


def step_of(checkpoint):
    return load(checkpoint, "checkpoint/trainer_state.json")["global_step"]


def weights_in(checkpoint):
    from safetensors.torch import load_file

    return load_file(Path(checkpoint.path, "checkpoint/model.safetensors"))


def test_a_killed_run_ends_with_the_weights_of_an_undisturbed_one(fit, tmp_path, caplog):
    def work(name):
        import datasets
        import transformers

        def on_step(step):
            with (tmp_path / f"{name}-pids-{rank()}").open("a") as file:
                print(os.getpid(), file=file)
            if name == "killed" and step == 5:
                strike_once(tmp_path / "struck", 0)

        transformers.set_seed(0)
        config = transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2)
        tokens = torch.randint(32, (24, 8)).tolist()
        data = datasets.Dataset.from_dict({"input_ids": tokens, "labels": tokens, "text": tokens})
        run_trainer(
            tmp_path / f"{name}-output",
            transformers.GPT2LMHeadModel(config),  # it has dropout
            data,
            on_step,
            {"eval_dataset": data},
            max_steps=8,
            optim="adamw_torch",
            lr_scheduler_type="linear",
            eval_strategy="steps",
            eval_steps=2,
            save_total_limit=1,
        )

    calm, killed = (
        fit(functools.partial(work, name), trainer=TorchTrainer, name=name, failure_config=RETRY)
        for name in ("calm", "killed")
    )
    pids = [set((tmp_path / f"killed-pids-{each}").read_text().split()) for each in range(2)]
    assert list(map(len, pids)) == [2, 1]
    assert "several ranks saved" not in caplog.text
    expected, found = weights_in(calm.checkpoint), weights_in(killed.checkpoint)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert [each["step"] for each in killed.metrics_history] == [2, 4, 6, 8]
    for name in ("loss", "eval_loss", "epoch", "learning_rate"):
        assert killed.metrics[name] == calm.metrics[name]
    assert os.listdir(tmp_path / "killed-output") == ["checkpoint-8"]
    for checkpoint, _ in killed.best_checkpoints:
        files = set(os.listdir(Path(checkpoint.path, "checkpoint")))
        assert {"optimizer.pt", "rng_state_0.pth", "rng_state_1.pth"} <= files


def test_a_sigterm_saves_the_step_and_a_shard_is_not_divided_again(fit, tmp_path):
    """Each rank has an output_dir of its own, as on separate nodes, with another run's files."""

    def on_step(step):
        if step == 1:
            strike_once(tmp_path / "struck", 1, signal.SIGTERM)
        if train.get_checkpoint() is None:
            time.sleep(0.1)

    def work():
        (tmp_path / f"output-{rank()}/checkpoint-900").mkdir(parents=True, exist_ok=True)
        options = {"data": train.get_dataset_shard("train"), "max_steps": 200, "save_steps": 200}
        run_trainer(tmp_path / f"output-{rank()}", on_step=on_step, logging_steps=200, **options)

    result = fit(work, trainer=TorchTrainer, given={"datasets": {"train": regression.samples()}})
    first, _ = result.best_checkpoints[0]
    step = step_of(first)
    assert 1 < step < 200
    assert Path(first.path, "checkpoint/rng_state_1.pth").exists()
    torch.testing.assert_close(weights_in(first)["weight"], regression.descended(step))
    assert step_of(result.checkpoint) == 200


def test_what_would_train_or_save_the_wrong_thing_is_refused(fit, tmp_path):
    def work():
        (tmp_path / "used/checkpoint-900").mkdir(parents=True, exist_ok=True)

        def on_step(step):  # as if the other run had only just written it
            os.utime(tmp_path / "used/checkpoint-900", (time.time() + 100,) * 2)

        with pytest.raises(RankwiseError, match="checkpoint-2 is gone; save_total_limit"):
            run_trainer(tmp_path / "used", on_step=on_step, save_total_limit=1)
        os.environ["ACCELERATE_USE_CPU"] = "false"
        with pytest.raises(RuntimeError, match=r"counts 1 of the 2 workers.*use_cpu=True"):
            run_trainer(tmp_path / "alone")

    assert fit(work, trainer=TorchTrainer).checkpoint is None


def test_ray_data_feeds_a_run_that_loses_a_node(fit, tmp_path):
    """The survivor goes on alone, in the same process."""
    import ray

    def work():
        size = train.get_context().get_world_size()
        shards = {name: train.get_dataset_shard(name) for name in ("train", "eval")}
        batches = {name: shards[name].iter_torch_batches(batch_size=8 // size) for name in shards}
        with pytest.raises(TypeError, match="iter_torch_batches"):
            run_trainer(tmp_path / "output", data=shards["train"])
        trainer = run_trainer(
            tmp_path / "output",
            data=batches["train"],
            on_step=regression.losing_rank_0(tmp_path, 3),
            given={"eval_dataset": {"all": batches["eval"]}},
            eval_strategy="steps",
            eval_steps=2,
        )
        return trainer.args.world_size

    rows = [{name: value.numpy() for name, value in each.items()} for each in regression.samples()]
    nodes = [{"num_cpus": 2}, *[{"num_cpus": 0, "resources": {"worker": 1}}] * 2]
    with ray_cluster(*nodes, by_value=sys.modules[__name__]) as cluster:
        data = {name: ray.data.from_items(rows) for name in ("train", "eval")}
        scaling = train.ScalingConfig(num_workers=(1, 2), resources_per_worker={"worker": 1})
        with regression.removing_node(cluster, tmp_path):
            options = {"given": {"datasets": data}, "failure_config": RETRY}
            result = fit(work, scaling, trainer=TorchTrainer, **options)
    assert result.return_values == [1]
    assert regression.survivor_kept_its_process(tmp_path)
    torch.testing.assert_close(weights_in(result.checkpoint)["weight"], regression.descended(6))
    for metrics in result.metrics_history:
        assert metrics["eval_all_loss"] == pytest.approx(regression.loss_after(metrics["step"]))
