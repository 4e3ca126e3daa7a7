"""Sharing the cores and the memory of machines out between replicas."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from rankwise.comm.runtime.platform import MemoryInfo
from rankwise.serve._engine.cache_sizing import cache_size
from rankwise.serve._engine.placement import ReplicaPlace
from rankwise.serve._engine.sizing import EnginePlan


@dataclass(frozen=True)
class WorkerSurvey:
    """Where one engine's workers run, by rank, and what is free there before they load."""

    plan: EnginePlan  # for the device that they have
    nodes: list[str]
    machines: list[str]
    places: Sequence[Hashable]  # whose memory each uses: its machine's, or a GPU's
    memory: list[MemoryInfo]


def plans_of_replicas(surveys: Sequence[WorkerSurvey]) -> list[EnginePlan]:
    """All get a cache of one size, so that whatever one has begun, another can finish."""
    plan = surveys[0].plan
    places = [place for each in surveys for place in each.places]
    size = cache_size(plan, places, [info for each in surveys for info in each.memory])
    nodes, machines = [each.nodes for each in surveys], [each.machines for each in surveys]
    if plan.options.device == "auto":  # or a replacement might find a GPU, and give other bits
        plan = replace(plan, options=replace(plan.options, device="cpu"))
    return [
        replace(plan, replica=ReplicaPlace(index, nodes, machines, size), checksums={})
        for index in range(len(surveys))
    ]
