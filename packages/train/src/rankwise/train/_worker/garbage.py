"""Frees what a training function left in reference cycles, such as a model."""

import gc
import threading

import psutil
import torch

_SMALL_BYTES = 256 * 2**20
_LATER_SECONDS = 2.0


class GarbageCollector:
    """A full collection takes a tenth of a second or more. Recovery waits for it only if the next
    attempt may need the memory."""

    def __init__(self) -> None:
        self._bytes_at_start = _private_bytes()

    def collect(self) -> None:
        if torch.cuda.is_initialized() or _private_bytes() - self._bytes_at_start > _SMALL_BYTES:
            gc.collect()
        else:
            later = threading.Timer(_LATER_SECONDS, gc.collect)
            later.daemon = True
            later.start()


def _private_bytes() -> int:
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared)
