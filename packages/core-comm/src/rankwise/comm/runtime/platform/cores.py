"""How many cores this process can really use."""

import math
import os
from pathlib import Path

_CGROUP_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    quota, period = _CGROUP_QUOTA.read_text().split() if _CGROUP_QUOTA.exists() else ("max", "")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


def share_of_cores(cores: int, index: int, processes: int) -> int:
    """The thread count of process `index`, when `processes` share `cores`."""
    return max(1, cores // processes + (index < cores % processes))


def cpu_flags() -> set[str]:
    return set(Path("/proc/cpuinfo").read_text().split())
