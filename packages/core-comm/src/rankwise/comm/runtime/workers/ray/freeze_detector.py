"""Telling a frozen Ray actor from one in a long call. Ray itself doesn't."""

import contextlib
from typing import Any

import psutil

from rankwise.comm.runtime.workers.launcher import FROZEN_GRACE_SECONDS

_PROBES = 4
_LONGEST_INTERVAL_SECONDS = 3600.0


class FreezeDetector:
    """Watches one call. At each `interval`, a task on the actor's node probes its process."""

    def __init__(self, ray: Any, location: Any, timeout: float) -> None:
        """`location` is Ray's reference to the actor's node id and pid."""
        self._ray, self._location = ray, location
        self._limit = timeout + FROZEN_GRACE_SECONDS
        self.interval = min(self._limit / _PROBES, _LONGEST_INTERVAL_SECONDS)
        self._probe: Any = None
        self._seen: tuple[int, ...] | None = None
        self._unchanged = 0

    def is_frozen(self) -> bool:
        """Never blocks: it reads the probe that the previous call started."""
        with contextlib.suppress(self._ray.exceptions.RayError):
            if self._probe is not None and not self._ray.wait([self._probe], timeout=0)[0]:
                return False
            probe, self._probe = self._probe, self._begin_probe()
            seen = self._ray.get(probe) if probe is not None else None
            self._unchanged = self._unchanged + 1 if seen and seen == self._seen else 0
            self._seen = seen
        return self._unchanged >= self._limit / self.interval

    def _begin_probe(self) -> Any:
        node, pid = self._ray.get(self._location, timeout=0)

        # A nested function is pickled by value, so the task's process need not import torch.
        def switches_if_stopped() -> tuple[int, ...] | None:
            process = psutil.Process(pid)
            is_stopped = process.status() == psutil.STATUS_STOPPED
            return tuple(process.num_ctx_switches()) if is_stopped else None

        there = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, False)
        return self._ray.remote(num_cpus=0, scheduling_strategy=there)(switches_if_stopped).remote()
