"""Users' programs rely on all that public-names.txt lists. It may grow, but never lose anything.

Run this file to add new names to the list.
"""

import dataclasses
import enum
import importlib
import importlib.metadata
import inspect
import pickle
import pkgutil
import re
from pathlib import Path

import typer

from rankwise import comm

PACKAGES = ["comm", "dag", "serve", "train"]
ONLY_RANKWISE_MAKES = {"Work", "CompiledGraph", "ResultRef", "TrainContext"}
# A pickle names its class by module, and users keep these in their checkpoints and results.
PICKLED = {
    "comm._collectives.calls": "ReduceOp",
    "comm._errors": "ClosedError CollectiveMismatchError CollectiveTimeoutError "
    "PeerLostError RankwiseError",
    "comm.devices._layout": "WorkerMetadata",
    "serve._llm": "CompletionOutput Logprob RequestOutput",
    "serve._params": "SamplingParams StructuredOutputsParams",
    "train._backends.jax_cluster": "JaxConfig",
    "train._backends.tensorflow_cluster": "TensorflowConfig",
    "train._backends.torch_group": "TorchConfig",
    "train._config": "CheckpointConfig FailureConfig RunConfig ScalingConfig",
    "train._data.sampler": "ResumableSampler",
    "train._errors": "InactiveWorkerGroupError TrainBackendError "
    "TrainingFailedError TrainingWorkerError WorkerGroupError",
    "train._result": "Result",
    "train._storage.checkpoint": "Checkpoint",
    "train._worker.api": "CheckpointUploadMode",
}


def is_public(name):
    return not name.startswith("_")


def parameters(function):
    bare = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else ...
        )
        for name, each in inspect.signature(function).parameters.items()
        if is_public(name) and name != "self"
    ]
    return str(inspect.Signature(bare)).replace("Ellipsis", "...")


def describe_class(path, cls):
    if issubclass(cls, enum.Enum):
        yield from (f"{path}.{each}" for each in cls.__members__)
        return
    # Another library's signature, which a class may inherit, is not ours to keep.
    is_ours = inspect.isfunction(cls.__init__) and cls.__init__.__module__.startswith("rankwise.")
    has_own_start = dataclasses.is_dataclass(cls) or is_ours
    takes = parameters(cls) if has_own_start and cls.__name__ not in ONLY_RANKWISE_MAKES else ""
    yield path + takes
    if issubclass(cls, Exception):
        yield from (f"{path} is a {base.__name__}" for base in cls.__bases__)
    for name in filter(is_public, vars(cls).keys() - inspect.get_annotations(cls).keys()):
        member = getattr(cls, name)
        yield f"{path}.{name}{parameters(member) if inspect.isroutine(member) else ''}"


def exports(path):
    module = importlib.import_module(f"rankwise.{path}")
    found = pkgutil.iter_modules(getattr(module, "__path__", []))
    submodules = set(filter(is_public, (each.name for each in found)))
    names = set(module.__all__) - submodules
    assert set(filter(is_public, vars(module))) - submodules == names
    for name in submodules - {"runtime"}:  # that one is for Rankwise's own packages
        yield from exports(f"{path}.{name}")
    for name in names:
        value = getattr(module, name)
        if inspect.isclass(value):
            yield from describe_class(f"{path}.{name}", value)
        elif inspect.isroutine(value):
            yield f"{path}.{name}{parameters(value)}"
        elif isinstance(value, str):
            yield f"{path}.{name} = {value!r}"
        else:
            yield f"{path}.{name}.bind{parameters(value.bind)}"


def flags():
    for entry in importlib.metadata.entry_points(group="rankwise.commands"):
        if isinstance(loaded := entry.load(), typer.Typer):
            group = typer.main.get_group(loaded).commands
            commands = {f"{entry.name} {name}": each for name, each in group.items()}
        else:
            app = typer.Typer(add_completion=False)
            app.command()(loaded)
            commands = {entry.name: typer.main.get_command(app)}
        for name, command in commands.items():
            yield f"rankwise {name}"
            for each in command.params:
                yield f"rankwise {name} {', '.join([*each.opts, *each.secondary_opts])}"


def surface():
    return sorted([*(line for package in PACKAGES for line in exports(package)), *flags()])


def only_adds_options(newer, older):
    """Whether every call that fitted the older signature fits the newer."""
    start = older.removesuffix(")")
    added = newer.removeprefix(start)
    return newer.startswith(start) and re.fullmatch(r"((, )?(\*|\w+=\.\.\.))+\)", added)


def is_still_a_subclass(line):
    """Whether a line "X is a Y" holds, through any bases that have come between the two."""
    path, is_a, base = line.partition(" is a ")
    bases = pkgutil.resolve_name(f"rankwise.{path}").__mro__[1:] if is_a else ()
    return base in [each.__name__ for each in bases]


def test_the_public_names_are_the_pinned_ones():
    """No line ever leaves the file, so it also has each earlier form of a signature."""
    pinned = Path(__file__).with_name("public-names.txt").read_text().splitlines()
    current = surface()
    assert current == [line for line in pinned if line in current]
    for line in set(pinned) - set(current):
        has_grown = any(only_adds_options(each, line) for each in current)
        assert has_grown or is_still_a_subclass(line), f"{line} is gone"


def test_a_pinned_base_may_move_up_but_not_away():
    assert is_still_a_subclass("train.TrainingWorkerError is a TrainingFailedError")
    assert not is_still_a_subclass("train.TrainingFailedError is a TrainingWorkerError")
    assert not is_still_a_subclass("train.TrainingFailedError")


def test_all_errors_are_of_one_family():
    modules = [importlib.import_module(f"rankwise.{package}") for package in PACKAGES]
    errors = [getattr(m, name) for m in modules for name in m.__all__ if name.endswith("Error")]
    assert errors
    assert all(issubclass(error, comm.RankwiseError) for error in errors)


def test_released_pickles_still_find_their_classes():
    for module, names in PICKLED.items():
        for name in names.split():
            assert pickle.loads(f"crankwise.{module}\n{name}\n.".encode()).__name__ == name


if __name__ == "__main__":
    pinned = Path(__file__).with_name("public-names.txt")
    lines = sorted({*surface(), *pinned.read_text().splitlines()})
    pinned.write_text("\n".join(lines) + "\n")
