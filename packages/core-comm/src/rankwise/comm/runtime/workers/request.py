"""Which workers are wanted, and which launcher can provide them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rankwise.comm.runtime.failures import DEFAULT_TIMEOUT_SECONDS, check_timeout
from rankwise.comm.runtime.workers.gpu_allocation import WHOLE, allocate_gpus, check_gpu_amount

STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")

Labels = Mapping[str, str] | Sequence[Mapping[str, str]] | None


@dataclass(frozen=True)
class WorkerRequest:
    count: int
    resources: Mapping[str, float]
    strategy: str = "PACK"
    labels: Labels = None
    gang: bool = True  # place all at once or none; if False, each when there is room
    min_workers: int = 1  # how many are enough, unless they are placed as a gang
    spares: int = 0  # how many of `count` stand by without a rank or a share of the cores
    timeout: float = DEFAULT_TIMEOUT_SECONDS  # how long a worker may be frozen
    interrupt_kills: bool = False  # SIGINT kills a busy worker, instead of failing its call
    runtime_env: Mapping[str, Any] | None = None  # Ray's; local workers take only its `env_vars`

    def __post_init__(self) -> None:
        if not isinstance(self.count, int) or self.count < 1:
            raise ValueError(f"num_workers must be at least 1, not {self.count!r}")
        if self.strategy not in STRATEGIES:
            raise ValueError(
                f"placement_strategy must be one of {STRATEGIES}, not {self.strategy!r}"
            )
        if any(not amount >= 0 for amount in self.resources.values()):
            raise ValueError(f"resources_per_worker can't be negative: {self.resources}")
        check_gpu_amount(self.gpus)
        check_timeout(self.timeout)
        _check_runtime_env(self.runtime_env)
        if not isinstance(self.labels, Mapping | None) and len(self.labels) != self.count:
            raise ValueError(
                f"label_selector lists {len(self.labels)} selectors for {self.count} workers"
            )

    @property
    def gpus(self) -> float:
        return self.resources.get("GPU", 0)

    @property
    def max_size(self) -> int:
        return self.count - self.spares

    @property
    def min_size(self) -> int:
        return self.max_size if self.gang else self.min_workers

    def labels_of(self, slot: int) -> dict[str, str]:
        labels = self.labels or {}
        return dict(labels if isinstance(labels, Mapping) else labels[slot])

    def cluster_needs(self, local_gpus: Sequence[str]) -> list[str]:
        """The parts of the request that only a Ray cluster can provide."""
        others = [name for name, n in self.resources.items() if n and name not in ("CPU", "GPU")]
        needs = [f"the resource {name}" for name in others]
        if self.gpus and not allocate_gpus(dict.fromkeys(local_gpus, WHOLE), self.count, self.gpus):
            needs.append(
                f"{self.gpus:g} GPU for each of {self.count} workers, "
                f"since torch sees {len(local_gpus)} on this machine"
            )
        if "SPREAD" in self.strategy:
            needs.append(f"{self.strategy} placement")
        if any(map(self.labels_of, range(self.count))):
            needs.append("a label selector")
        return needs


def _check_runtime_env(runtime_env: object) -> None:
    if not isinstance(runtime_env, Mapping | None):
        raise TypeError(f"a runtime_env must be a dict, not {type(runtime_env).__name__}")
    variables = (runtime_env or {}).get("env_vars") or {}
    if not isinstance(variables, Mapping):
        raise TypeError(f"a runtime_env's env_vars must be a dict, not {type(variables).__name__}")
    for name, value in variables.items():
        # The value may be a secret, so no error shows it.
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError(
                f"a runtime_env's env_vars must map strings to strings, but it maps {name!r} to "
                f"{type(value).__name__}"
            )
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(
                f"env_vars can't set {name!r}: a name must not be empty or hold '=', and neither "
                "a name nor a value can hold a null character"
            )


def choose_launcher(
    asked: str, request: WorkerRequest, ray_in_use: bool, local_gpus: Sequence[str] = ()
) -> str:
    if asked not in ("auto", "mp", "ray"):
        raise ValueError(f"launcher must be auto, mp or ray, not {asked!r}")
    needs = request.cluster_needs(local_gpus)
    if asked == "mp" and needs:
        raise ValueError(
            f"the mp launcher can't provide {needs[0]}; use launcher='ray' on a cluster"
        )
    if asked == "auto":
        return "ray" if ray_in_use or needs else "mp"
    return asked
