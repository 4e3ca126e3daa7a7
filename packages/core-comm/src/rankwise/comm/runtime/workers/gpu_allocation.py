"""Dividing this machine's GPUs among local workers, by Ray's rules."""

import threading
from collections import Counter
from collections.abc import Mapping

from rankwise.comm._errors import RankwiseError
from rankwise.comm.runtime.platform import local_gpu_ids

WHOLE = 10_000  # Ray counts in ten-thousandths too

# A worker's part of each of its GPUs, by GPU id, in units of 1/WHOLE.
GpuAllocation = dict[str, int]

_leased: Counter[str] = Counter()
_lock = threading.RLock()


def check_gpu_amount(amount: float) -> None:
    if 0 < amount * WHOLE < 1 or (amount > 1 and amount % 1):
        raise ValueError(
            f"a worker can have a whole number of GPUs, or from 0.0001 to 1, not {amount}"
        )


def allocate_gpus(
    free: Mapping[str, int], workers: int, amount: float
) -> list[GpuAllocation] | None:
    """Each worker's allocation, or None if they don't fit. Fractions fill one GPU first."""
    left, allocations = dict(free), []
    count, part = (int(amount), WHOLE) if amount >= 1 else (1, int(round(amount * WHOLE, 6)))
    for _ in range(workers):
        fitting = sorted((gpu for gpu in left if left[gpu] >= part), key=left.__getitem__)
        if len(fitting) < count:
            return None
        allocations.append(dict.fromkeys(fitting[:count], part))
        for gpu in allocations[-1]:
            left[gpu] -= part
    return allocations


class GpuLease:
    """Reserves GPUs for one group, so that this process's other groups get different ones."""

    def __init__(self, workers: int, amount: float) -> None:
        self._allocations: list[GpuAllocation] = [{}] * workers
        if not amount:
            return
        with _lock:
            free = {gpu: WHOLE - _leased[gpu] for gpu in local_gpu_ids()}
            allocations = allocate_gpus(free, workers, amount)
            if allocations is None:
                raise RankwiseError(
                    f"{workers} workers with {amount:g} GPU each are asked for, and other groups "
                    f"leave {sum(free.values()) / WHOLE:g} of {len(free)} free; shut one down, "
                    "or ask for fractions of a GPU"
                )
            self._allocations = allocations
            for allocation in allocations:
                _leased.update(allocation)

    def ids(self, slot: int) -> list[str]:
        return list(self._allocations[slot])

    def release(self) -> None:
        with _lock:
            while self._allocations:
                _leased.subtract(self._allocations.pop())
