"""Which of this machine's GPUs this process's local workers hold."""

import threading
from collections import Counter

from rankwise.comm._errors import RankwiseError
from rankwise.comm.devices._shares import WHOLE, GpuShares, share_out
from rankwise.comm.runtime.platform import local_gpu_ids

_held: Counter[str] = Counter()
_lock = threading.RLock()


class GpuLease:
    def __init__(self, workers: int, amount: float) -> None:
        self._holdings: list[GpuShares] = [{}] * workers
        if not amount:
            return
        with _lock:
            free = {gpu: WHOLE - _held[gpu] for gpu in local_gpu_ids()}
            holdings = share_out(free, workers, amount)
            if holdings is None:
                raise RankwiseError(
                    f"{workers} workers with {amount:g} GPU each are asked for, and other groups "
                    f"leave {sum(free.values()) / WHOLE:g} of {len(free)} free; shut one down, "
                    "or ask for fractions of a GPU"
                )
            self._holdings = holdings
            for holding in holdings:
                _held.update(holding)

    def ids(self, slot: int) -> list[str]:
        return list(self._holdings[slot])

    def release(self) -> None:
        with _lock:
            while self._holdings:
                _held.subtract(self._holdings.pop())
