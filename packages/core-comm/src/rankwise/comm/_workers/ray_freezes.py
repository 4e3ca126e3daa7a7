"""Telling a frozen Ray actor from one in a long call. Ray itself doesn't."""

import contextlib
from typing import Any

from rankwise.comm._workers.link import FROZEN_GRACE_SECONDS

_LOOKS = 4
_LONGEST_INTERVAL_SECONDS = 3600.0


class FreezeWatch:
    """For one call. A task on the actor's node looks at its process at each `interval`."""

    def __init__(self, ray: Any, whereabouts: Any, timeout: float) -> None:
        """`whereabouts` is Ray's reference to the actor's node id and pid."""
        self._ray, self._whereabouts = ray, whereabouts
        self._limit = timeout + FROZEN_GRACE_SECONDS
        self.interval = min(self._limit / _LOOKS, _LONGEST_INTERVAL_SECONDS)
        self._look: Any = None
        self._seen: list[str] | None = None
        self._looks_alike = 0

    def is_frozen(self) -> bool:
        """Never waits: it reads the look that the last call began."""
        with contextlib.suppress(self._ray.exceptions.RayError):
            if self._look is not None and not self._ray.wait([self._look], timeout=0)[0]:
                return False
            look, self._look = self._look, self._begin_look()
            seen = self._ray.get(look) if look is not None else None
            self._looks_alike = self._looks_alike + 1 if seen and seen == self._seen else 0
            self._seen = seen
        return self._looks_alike >= self._limit / self.interval

    def _begin_look(self) -> Any:
        node, pid = self._ray.get(self._whereabouts, timeout=0)

        # Defined here, it travels by value, and its process need not import torch.
        def switches_if_stopped() -> list[str] | None:
            with open(f"/proc/{pid}/status") as status:
                lines = list(status)
            is_stopped = any(line.startswith("State:\tT") for line in lines)
            return [line for line in lines if "ctxt_switches" in line] if is_stopped else None

        there = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, False)
        return self._ray.remote(num_cpus=0, scheduling_strategy=there)(switches_if_stopped).remote()
