"""Which worker gets which rank."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

W = TypeVar("W")


@dataclass(frozen=True)
class WorkerMetadata:
    node_id: str
    node_ip: str
    hostname: str
    pid: int
    # Keyed by Ray's resource name, such as "GPU".
    accelerator_ids: Mapping[str, Sequence[str | int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Ranks:
    world_rank: int
    local_rank: int
    local_world_size: int
    node_rank: int


def sorted_ids(ids: Iterable[str | int]) -> list[str]:
    """Each id once: indices in numeric order, then names such as UUIDs."""
    return sorted({str(each) for each in ids}, key=_id_order)


def _id_order(device: str) -> tuple[int, list[int], str]:
    parts = device.split(".")  # Intel's tiles are 0.0, 0.1, ...
    if all(part.isdecimal() for part in parts):
        return 0, [int(part) for part in parts], device
    return 1, [], device


def rank_order(workers: Sequence[WorkerMetadata]) -> list[int]:
    """The workers' indices by world rank: nodes as they first appear, then devices."""
    nodes = _node_ranks(workers)

    def position(index: int) -> tuple[int, list[tuple[int, list[int], str]]]:
        worker = workers[index]
        held = sorted(worker.accelerator_ids.items())
        return nodes[worker.node_id], [_id_order(d) for _, ids in held for d in sorted_ids(ids)]

    return sorted(range(len(workers)), key=position)


def local_ranks(workers: Sequence[WorkerMetadata]) -> list[Ranks]:
    """The ranks of workers that are listed by world rank."""
    nodes = _node_ranks(workers)
    sizes = Counter(worker.node_id for worker in workers)
    seen: Counter[str] = Counter()
    ranks = []
    for world_rank, worker in enumerate(workers):
        node = worker.node_id
        ranks.append(Ranks(world_rank, seen[node], sizes[node], nodes[node]))
        seen[node] += 1
    return ranks


def _node_ranks(workers: Sequence[WorkerMetadata]) -> dict[str, int]:
    nodes = dict.fromkeys(worker.node_id for worker in workers)
    return {node: rank for rank, node in enumerate(nodes)}


def keep_ranks(survivors: Mapping[int, W], newcomers: Sequence[W], max_size: int) -> list[W]:
    """The workers by rank. Each survivor keeps its rank, unless the world shrinks below it."""
    size = min(max_size, len(survivors) + len(newcomers))
    displaced = [survivors[rank] for rank in sorted(survivors) if rank >= size]
    others = iter([*displaced, *newcomers])
    return [survivors[rank] if rank in survivors else next(others) for rank in range(size)]
