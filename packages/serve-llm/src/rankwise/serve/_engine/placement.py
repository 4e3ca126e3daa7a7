"""Which node of a Ray cluster each worker goes to, and how much of a GPU it gets."""

from collections import Counter
from collections.abc import Mapping


def nodes_by_rank(cpus: Mapping[str, float], tensor_size: int, pipeline_size: int) -> list[str]:
    """Spreads the stages over the nodes in proportion to their CPUs; a node with none gets none.

    A tensor group talks twice in every layer, so it is split only if no node has a CPU for each
    of its ranks.
    """
    roomy = [node for node in cpus if cpus[node] >= tensor_size]
    together = tensor_size if roomy else 1
    candidates = roomy or [node for node in cpus if cpus[node] > 0]
    workers: Counter[str] = Counter()
    for _ in range(tensor_size * pipeline_size // together):
        best = max(candidates, key=lambda node: cpus[node] / (workers[node] + together))
        workers[best] += together
    return list(workers.elements())


def gpu_share(ranks: int, gpus: int) -> float:
    """What each rank reserves: a whole GPU if there are enough. Ray counts in ten-thousandths."""
    return 10_000 // -(-ranks // gpus) / 10_000
