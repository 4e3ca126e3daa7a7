"""Ray Train's names and modules that Rankwise lacks. Using one says what to do instead.

`docs/moving.md` lists them, with the missing arguments and methods, which Python names itself.
"""

import sys
from typing import Any, NoReturn

_CATCH_BASE = "catch TrainingFailedError"
_IS_PREEMPTED = "use get_context().is_preempted()"
_OWN_BACKEND = "set the library up in a Backend of your own, and use DataParallelTrainer"
_VALIDATE = "validate in the training function, or in a UserCallback"
_SAMPLER = "use ResumableSampler"

REMEDIES = {
    "ControllerError": _CATCH_BASE,
    "DatasetCheckpointConfig": _SAMPLER,
    "NCCLHangError": "catch WorkerGroupError",
    "PreemptionError": _CATCH_BASE,
    "PreemptionInfo": _IS_PREEMPTED,
    "SyncConfig": "leave it out, and report files in a checkpoint",
    "TRAIN_DATASET_KEY": 'write "train"',
    "ValidationConfig": _VALIDATE,
    "ValidationFn": _VALIDATE,
    "ValidationTaskConfig": _VALIDATE,
    "annotate": "print it, or report it as a metric",
    "data_parallel_trainer": "import DataParallelTrainer from rankwise.train",
    "get_preemption_info": _IS_PREEMPTED,
    "health": "deaths and stalls are detected without it",
    "horovod": "use TorchTrainer",
    "lightgbm": _OWN_BACKEND,
    "v2": "leave `.v2` out, as in `rankwise.train.jax`",
    "xgboost": _OWN_BACKEND,
}


def explain_in(package: str) -> None:
    """Gives `package.name`, `from package import name` and `import package.name` the remedy."""

    def explanation(name: str) -> str:
        return f"{package} lacks Ray Train's {name!r}; {REMEDIES[name]} (see docs/moving.md)"

    def missing(name: str) -> NoReturn:
        plain = f"module {package!r} has no attribute {name!r}"
        raise AttributeError(explanation(name) if name in REMEDIES else plain)

    class LastFinder:
        """`from ... import` drops an AttributeError's message, and looks for a submodule."""

        @staticmethod
        def find_spec(fullname: str, path: Any = None, target: Any = None) -> None:
            parent, _, name = fullname.rpartition(".")
            if parent == package and name in REMEDIES:
                raise ModuleNotFoundError(explanation(name))

    # Set here and not in the package, or type checkers would let any name pass.
    vars(sys.modules[package])["__getattr__"] = missing
    sys.meta_path.append(LastFinder)
