"""Searches for a learning rate with Ray Tune. Each trial trains on two workers.

    python examples/tune.py FOLDER

It joins the Ray cluster that is running, which needs three CPUs and must be able to reach FOLDER.
Run it again with the same folder to finish a search that was interrupted.
"""

import sys
import tempfile
from pathlib import Path

import ray
import torch
from ray import tune

from rankwise import train
from rankwise.train.torch import TorchTrainer, prepare_model
from rankwise.train.tune import TuneReportCallback

WORKERS, EPOCHS = 2, 8


def train_fn(config):
    context = train.get_context()
    torch.manual_seed(0)
    model, inputs = torch.nn.Linear(4, 1), torch.randn(64, 4)
    inputs = inputs[context.get_world_rank() :: context.get_world_size()]
    targets = inputs.sum(1, keepdim=True)
    done = 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            done, weights = torch.load(f"{folder}/state.pt")
        model.load_state_dict(weights)
    parallel = prepare_model(model)
    optimizer = torch.optim.SGD(parallel.parameters(), config["lr"])
    for epoch in range(done + 1, EPOCHS + 1):
        optimizer.zero_grad()
        loss = (parallel(inputs) - targets).square().mean()
        loss.backward()
        optimizer.step()
        with tempfile.TemporaryDirectory() as folder:
            if context.get_world_rank() == 0:
                torch.save((epoch, model.state_dict()), f"{folder}/state.pt")
            train.report({"epoch": epoch, "loss": loss}, train.Checkpoint.from_directory(folder))


def trial(config, folder):
    result = TorchTrainer(
        train_fn,
        train_loop_config=config,
        scaling_config=train.ScalingConfig(num_workers=WORKERS),
        run_config=train.RunConfig(
            name=f"trial-{tune.get_context().get_trial_id()}",  # so a restored trial resumes
            storage_path=folder / "runs",
            callbacks=[TuneReportCallback()],
        ),
    ).fit()
    # An interrupted trial may have saved its last epoch before Tune heard of it.
    return result.metrics | {"checkpoint_path": result.checkpoint.path}


def main(folder):
    ray.init(address="auto")
    # One bundle for the function, and one for each worker. A trial starts once all of them fit.
    bundles = tune.PlacementGroupFactory([{"CPU": 1}] * (1 + WORKERS))
    trainable = tune.with_resources(tune.with_parameters(trial, folder=folder), bundles)
    if tune.Tuner.can_restore(folder / "search"):
        tuner = tune.Tuner.restore(str(folder / "search"), trainable, resume_errored=True)
    else:
        scheduler = tune.schedulers.ASHAScheduler("epoch", max_t=EPOCHS, grace_period=2)
        tuner = tune.Tuner(
            trainable,
            param_space={"lr": tune.grid_search([0.3, 0.03, 0.003])},
            tune_config=tune.TuneConfig(metric="loss", mode="min", scheduler=scheduler),
            run_config=tune.RunConfig(name="search", storage_path=str(folder), verbose=0),
        )
    results = tuner.fit()
    for each in sorted(results, key=lambda each: -each.config["lr"]):
        print("lr {lr}: loss {loss:.4f} after {epoch} epochs".format(**each.config, **each.metrics))
    print("best:", train.Checkpoint(results.get_best_result().metrics["checkpoint_path"]))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
