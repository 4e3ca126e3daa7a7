"""docs/moving.md lists all that the installed Ray Train has and Rankwise lacks, and no more.

To see the gaps, run this file with `tools` on PYTHONPATH.
"""

import dataclasses
import dis
import importlib
import inspect
import itertools
import json
import pkgutil
import re
import sys
from pathlib import Path

import pytest

from rankwise import train
from rankwise.train._controller.controller import RunContext
from rankwise.train._gaps import REMEDIES
from rankwise.train._worker.api import RunStorage
from testkit import processes

PAGE = Path(__file__).parents[3] / "docs/moving.md"
PUBLIC_FILES = ("backend", "data_parallel_trainer")  # Ray Train's other public modules are folders


def documented():
    section = PAGE.read_text().partition("### What Ray Train has and Rankwise lacks")[2]
    rows = [row.split("|") for row in section.partition("\n#")[0].splitlines() if row[:3] == "| `"]
    return {
        (owner, name)
        for _, owners, names, *_ in rows
        for owner in re.findall("`(.+?)`", owners)
        for name in re.findall("`(.+?)`", names)
    }


def public(names):
    return {name for name in names if not name.startswith("_")}


def arguments(value):
    """With those that a constructor passes on to its base."""
    starts = [vars(each).get("__init__") for each in getattr(value, "__mro__", ())] or [value]
    names = set()
    for start in filter(inspect.isfunction, starts):
        kinds = {name: each.kind for name, each in inspect.signature(start).parameters.items()}
        named = {name for name, kind in kinds.items() if not kind.name.startswith("VAR")}
        names |= named - {"self"}
        if inspect.Parameter.VAR_KEYWORD not in kinds.values():
            break
    return public(names)


def members(cls):
    names = {*dir(cls), *arguments(cls), *getattr(cls, "__members__", ())}
    if dataclasses.is_dataclass(cls):
        names |= {each.name for each in dataclasses.fields(cls)}
    for start in filter(inspect.isfunction, (vars(each).get("__init__") for each in cls.__mro__)):
        steps = itertools.pairwise(dis.get_instructions(inspect.unwrap(start)))
        names |= {b.argval for a, b in steps if b.opname == "STORE_ATTR" and "self" in a.argrepr}
    return public(names)


def gaps_of(theirs, ours):
    if not inspect.isclass(theirs):
        return arguments(theirs) - arguments(ours)
    gaps = (members(theirs) - members(ours)) | (arguments(theirs) - arguments(ours))
    for name in members(theirs) - gaps:
        methods = getattr(theirs, name, None), getattr(ours, name, None)
        if all(map(callable, methods)) and not inspect.isclass(methods[0]):
            plain = [getattr(each, "__func__", each) for each in methods]
            gaps |= {f"{name}({each}=)" for each in gaps_of(*plain)}
    return gaps


def module_gaps(path, ray_path=None):
    theirs = importlib.import_module(f"ray.{ray_path or path}")
    ours = importlib.import_module(f"rankwise.{path}")
    for name in getattr(theirs, "__all__", ()):
        if hasattr(ours, name):
            gaps = gaps_of(getattr(theirs, name), getattr(ours, name))
            owner = f"{path.removeprefix('train').lstrip('.')}.{name}".lstrip(".")
            yield from ((owner, each) for each in gaps)
        else:
            yield path, name
    for _, name, is_folder in pkgutil.iter_modules(getattr(theirs, "__path__", ())):
        if public([name]) - {"examples"} and (is_folder or name in PUBLIC_FILES):
            try:
                importlib.import_module(f"rankwise.{path}.{name}")
            except ModuleNotFoundError:
                yield path, name
            else:
                yield from module_gaps(f"{path}.{name}")


def all_gaps():
    from ray.train.backend import Backend
    from ray.train.v2._internal.execution.context import TrainRunContext
    from ray.train.v2._internal.execution.storage import StorageContext
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    gaps = {*module_gaps("train"), *module_gaps("train.jax", "train.v2.jax")}
    for owner, theirs, ours in [
        ("Backend", Backend, train.Backend),
        ("DataParallelTrainer", DataParallelTrainer, train.DataParallelTrainer),
    ]:
        gaps |= {(owner, name) for name in gaps_of(theirs, ours)}
    for owner, theirs, ours in [  # which users get, and never make
        ("get_storage()", StorageContext, RunStorage),
        ("run_context", TrainRunContext, RunContext),
    ]:
        gaps |= {(owner, name) for name in members(theirs) - members(ours)}
    # What a base class lacks is listed once.
    bases = {"Trainer": "DataParallelTrainer", "Config": "BackendConfig"}
    return sorted(
        (owner, name)
        for owner, name in gaps
        if not any(
            "." in owner and owner.endswith(s) and (b, name) in gaps for s, b in bases.items()
        )
    )


@pytest.mark.heavy  # Ray Train needs pandas and pyarrow, and its modules need their libraries
def test_the_listed_gaps_are_those_of_the_installed_ray():
    result = processes.run([sys.executable, __file__])
    assert result.returncode == 0, result.stderr
    assert set(map(tuple, json.loads(result.stdout.splitlines()[-1]))) == documented()


def test_each_missing_name_is_an_error_with_a_remedy():
    assert {name for owner, name in documented() if owner == "train"} == set(REMEDIES)
    for name, remedy in REMEDIES.items():
        message = re.escape(f"lacks Ray Train's {name!r}; {remedy}")
        for statement, error in [
            (f"train.{name}", AttributeError),
            (f"from rankwise.train import {name}", ImportError),
            (f"import rankwise.train.{name}", ModuleNotFoundError),
            (f"from rankwise.train.{name} import Anything", ModuleNotFoundError),
        ]:
            with pytest.raises(error, match=message):
                exec(statement)
    assert not hasattr(train, "unheard_of")
    with pytest.raises(ImportError, match="cannot import name 'unheard_of'"):
        exec("from rankwise.train import unheard_of")


def test_a_missing_argument_is_named_even_if_a_trainer_passes_it_on():
    from rankwise.train.jax import JaxTrainer
    from rankwise.train.tensorflow import TensorflowTrainer
    from rankwise.train.torch import TorchTrainer

    names = [name for owner, name in documented() if owner == "DataParallelTrainer"]
    assert "validation_config" in names
    for trainer in (JaxTrainer, TensorflowTrainer, TorchTrainer):
        for name in names:
            with pytest.raises(TypeError, match=f"'{name}'"):
                trainer(int, **{name: None})


if __name__ == "__main__":
    print(json.dumps(all_gaps()))
