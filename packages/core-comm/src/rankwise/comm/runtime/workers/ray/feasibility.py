"""Finds requests that a private, one-node Ray cluster can never meet. Checks return the reason."""

from collections.abc import Collection, Mapping

from rankwise.comm.runtime.workers.request import WorkerRequest

_RAYS_OWN = {name.lower(): name for name in ("CPU", "GPU", "TPU", "NPU", "HPU", "memory")}
_JOIN = "or set RAY_ADDRESS to a cluster"


def misspelling(request: WorkerRequest, known: Collection[str]) -> str | None:
    for name, amount in request.resources.items():
        meant = _RAYS_OWN.get(name.strip().lower().removeprefix("num_").removesuffix("s"), name)
        if amount and name != meant and name not in known:
            return f"no node has a resource named {name!r}; did you mean {meant!r}?"
    return None


def before_starting(request: WorkerRequest, may_have_gpu: bool) -> str | None:
    """The checks that need no running Ray, which takes seconds to start."""
    if request.gpus and not may_have_gpu:
        return (
            "the workers ask for a GPU, and this machine has none; check nvidia-smi, leave out "
            f'use_gpu and the resource "GPU", {_JOIN} that has one'
        )
    return misspelling(request, ())


def on_one_node(
    request: WorkerRequest, resources: Mapping[str, float], labels: Mapping[str, str]
) -> str | None:
    if misspelt := misspelling(request, resources):
        return misspelt
    needed = request.count if request.gang else request.min_workers
    for name, amount in request.resources.items():
        if _workers_held(resources.get(name, 0), amount, name == "GPU") < needed:
            return (
                f"{needed} worker(s) ask for {amount:g} of the resource {name!r} each, and this "
                f"machine has {resources.get(name, 0):g}; ask for less, {_JOIN} that has it"
            )
    if request.gang and request.strategy == "STRICT_SPREAD" and needed > 1:
        return f"STRICT_SPREAD needs {needed} nodes, and this machine is one; use PACK, {_JOIN}"
    selectors = map(request.labels_of, range(request.count))
    unmet = [each for each in selectors if not _selects(each, labels)]
    if request.count - len(unmet) < needed:
        return f"this machine does not match the label selector {unmet[0]}; leave it out, {_JOIN}"
    return None


def _workers_held(total: float, amount: float, is_by_device: bool) -> float:
    """How many workers fit. Ray counts in ten-thousandths, and a fraction never spans two GPUs."""
    if not (units := int(amount * 10_000)):
        return float("inf")
    if is_by_device and amount < 1:
        return total * (10_000 // units)
    return round(total * 10_000) // units


def _selects(selector: Mapping[str, str], labels: Mapping[str, str]) -> bool:
    """A value is `a` or `in(a,b)`, or either after `!`."""
    for key, wanted in selector.items():
        listed = wanted.removeprefix("!").removeprefix("in(").removesuffix(")").split(",")
        if (labels.get(key) in [each.strip() for each in listed]) == wanted.startswith("!"):
            return False
    return True
