"""Which node of a Ray cluster each worker goes to, and how much of a GPU it gets."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ReplicaPlace:
    """One replica among the others, as they were placed at the start."""

    index: int
    nodes: list[list[str]]  # by replica and rank
    machines: list[list[str]]
    cache_size: tuple[int, int]

    def workers_beside(self, machine: str) -> tuple[int, int]:
        """How many the earlier replicas have on a machine, and how many all the others have."""
        counts = [each.count(machine) for each in self.machines]
        return sum(counts[: self.index]), sum(counts) - counts[self.index]


def nodes_by_replica(
    cpus: Mapping[str, float], tensor_size: int, pipeline_size: int, homes: Sequence[list[str]]
) -> list[list[str]]:
    """A replica stays on the nodes that it had, its `homes`, if it has some and all are there.

    The others go where there is most room, each on one node if that gives it a CPU for each rank.
    Then a node's loss costs few replicas. Every replica works this out for itself, and they agree.
    """
    cpus, ranks = dict(sorted(cpus.items())), tensor_size * pipeline_size
    placed = [home if all(cpus.get(node) for node in home) else [] for home in homes]
    for index in range(len(placed)):
        taken = [node for nodes in placed for node in nodes]
        if not placed[index]:
            is_whole = any(cpus[node] - taken.count(node) >= ranks for node in cpus)
            sizes = (ranks, 1) if is_whole else (tensor_size, pipeline_size)
            placed[index] = nodes_by_rank(cpus, *sizes, taken)
    return placed


def nodes_by_rank(
    cpus: Mapping[str, float], tensor_size: int, pipeline_size: int, taken: Iterable[str] = ()
) -> list[str]:
    """Spreads the stages over the nodes in proportion to their CPUs; a node with none gets none.

    A tensor group talks twice in every layer, so it is split only if no node has a CPU for each
    of its ranks. `taken` has the node of each worker of other replicas.
    """
    roomy = [node for node in cpus if cpus[node] >= tensor_size]
    together = tensor_size if roomy else 1
    candidates = roomy or [node for node in cpus if cpus[node] > 0]
    workers, others = Counter[str](), Counter(taken)
    for _ in range(tensor_size * pipeline_size // together):
        best = max(candidates, key=lambda x: cpus[x] / (workers[x] + others[x] + together))
        workers[best] += together
    return list(workers.elements())


def gpu_share(ranks: int, gpus: int) -> float:
    """What each rank reserves: a whole GPU if there are enough. Ray counts in ten-thousandths."""
    return 10_000 // -(-ranks // gpus) / 10_000


def gpus_of_replica(replicas: int, ranks: int, gpus: int) -> float:
    """On one machine. With fewer GPUs than replicas, each has a part of one."""
    return min(ranks, gpus // replicas) or gpu_share(replicas, gpus)
