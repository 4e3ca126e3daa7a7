"""Starting, recovering, reporting and stepping on 2 workers, beside Ray Train.

Each run is a new driver process, connected to a Ray cluster that is already up.
"""

import argparse
import importlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchkit import against, describe_machine, print_table
from testkit.clusters import ray_cluster

# Each system's package and its ScalingConfig's further arguments.
SYSTEMS: dict[str, tuple[str, dict[str, Any]]] = {
    "Ray Train": ("ray.train", {}),
    "mp": ("rankwise.train", {"launcher": "mp"}),
    "mp, spare": ("rankwise.train", {"launcher": "mp", "num_spare_workers": 1}),
    "mp, spare, keep": ("rankwise.train", {"launcher": "mp", "num_spare_workers": 1}),
    "ray": ("rankwise.train", {"launcher": "ray"}),
    "ray, spare": ("rankwise.train", {"launcher": "ray", "num_spare_workers": 1}),
    "ray, spare, keep": ("rankwise.train", {"launcher": "ray", "num_spare_workers": 1}),
}
# The most of Ray Train's time: to the first step, and from a death to the next step.
TARGETS = {
    "mp": (1 / 3, 0.5),
    "mp, spare": (None, 0.1),
    "mp, spare, keep": (None, 0.05),
    "ray": (0.6, 0.5),
    "ray, spare": (None, 0.1),
    "ray, spare, keep": (None, 0.05),
}
FORMATS = [("start", 1, 1), ("recovery", 1, 2), ("report", 1e6, 0), ("step", 1e3, 1)]


def new_model() -> torch.nn.Module:
    linear, relu = torch.nn.Linear, torch.nn.ReLU
    layers = [linear(512, 1024), relu(), linear(1024, 1024), relu(), linear(1024, 10)]
    return torch.nn.Sequential(*layers)


def stepper(model: torch.nn.Module, seed: int) -> Callable[[], float]:
    """A function that trains on one batch, and returns the seconds that it took."""
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(seed)
    inputs, labels = torch.randn(16, 512), torch.randint(10, (16,))

    def step() -> float:
        start = time.perf_counter()
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimiser.step()
        return time.perf_counter() - start

    return step


def train_loop(config: dict[str, Any]) -> None:
    """The same code for both systems. Only with `keep` is there a model to restore."""
    train = importlib.import_module(config["package"])
    prepare_model = importlib.import_module(f"{config['package']}.torch").prepare_model
    rank, notes = train.get_context().get_world_rank(), Path(config["notes"])

    def note(name: str, value: float) -> None:
        (notes / f"{name}-{rank}").write_text(repr(value))

    step = stepper(model := prepare_model(new_model()), seed=rank)
    state = train.keep(model=model) if config["keeps"] else None
    step()
    if state.step if state else train.get_checkpoint():
        return note("recovered", time.time())
    note("started", time.time())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "state").touch()
        train.report({}, train.Checkpoint.from_directory(folder) if rank == 0 else None)
    time.sleep(3)  # for the checkpoint to be published, and a spare to be ready
    note("step", statistics.median(step() for _ in range(150)))
    reports = 3 if config["package"] == "ray.train" else 3000
    start = time.perf_counter()
    for index in range(reports):
        train.report({"index": index})
    note("report", (time.perf_counter() - start) / reports)
    time.sleep(2)
    step()
    if state:
        state.commit()
    if rank == 1:
        note("died", time.time())
        os.kill(os.getpid(), signal.SIGKILL)
    while True:
        step()


def drive(system: str, notes: str) -> None:
    import ray

    package, scaling = SYSTEMS[system]
    train = importlib.import_module(package)
    trainer = importlib.import_module(f"{package}.torch").TorchTrainer(
        train_loop,
        train_loop_config={"package": package, "notes": notes, "keeps": "keep" in system},
        scaling_config=train.ScalingConfig(num_workers=2, **scaling),
        run_config=train.RunConfig(
            storage_path=notes, failure_config=train.FailureConfig(max_failures=1)
        ),
    )
    if scaling.get("launcher") != "mp":
        ray.init()
    Path(notes, "called-0").write_text(repr(time.time()))
    trainer.fit()


def measure(system: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--as-driver", system, folder]
        driver = subprocess.run(command, capture_output=True, text=True, timeout=300)
        if driver.returncode:
            sys.exit(driver.stderr)

        def noted(name: str) -> float:
            return max(float(path.read_text()) for path in Path(folder).glob(f"{name}-?"))

        return {
            "start": noted("started") - noted("called"),
            "recovery": noted("recovered") - noted("died"),
            "report": noted("report"),
            "step": noted("step"),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=1, help="runs of each; medians are shown")
    parser.add_argument("--as-driver", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_driver:
        return drive(*options.as_driver)

    print(describe_machine())
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with ray_cluster({"num_cpus": 3}) as cluster:
        os.environ["RAY_ADDRESS"] = cluster.address
        turns = [{system: measure(system) for system in SYSTEMS} for _ in range(options.turns)]
    times = {
        system: {name: statistics.median(turn[system][name] for turn in turns) for name in each}
        for system, each in turns[0].items()
    }
    theirs = times["Ray Train"]
    print_table(
        "Times",
        ["System", "fit() to first step, s", "Death to next step, s", "report(), µs", "Step, ms"],
        [
            [system, *(f"{t[name] * scale:,.{digits}f}" for name, scale, digits in FORMATS)]
            for system, t in times.items()
        ],
    )
    rows = []
    for system, (start, recovery) in TARGETS.items():
        ratio = {name: value / theirs[name] for name, value in times[system].items()}
        rows.append(
            [
                system,
                against(ratio["start"], most=start and round(start, 3)),
                against(ratio["recovery"], most=recovery),
                against(ratio["report"], most=0.01),
                against(1 / ratio["step"], least=1.4),
            ]
        )
    header = ["System", "First step", "Recovery", "report()", "Step, speed-up"]
    return print_table("Against Ray Train: shares of its time", header, rows)


if __name__ == "__main__":
    main()
