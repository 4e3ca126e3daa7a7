"""Private memory: how much this process may still take, and large buffers from the kernel."""

import contextlib
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

# For cgroup v2 and v1: the hierarchy's folder, the files with the limit and the usage, and the
# statistics for page cache, which counts as used but which the kernel frees on demand.
_V2 = ("", "memory.max", "memory.current", ("inactive_file", "active_file"))
_V1 = (
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)


class MemoryInfo(NamedTuple):
    """Of a machine or a GPU, in bytes."""

    free: int
    total: int


def host_memory() -> MemoryInfo:
    return MemoryInfo(free_memory(), psutil.virtual_memory().total)


def free_memory(root: Path = Path("/")) -> int:
    """In bytes: the least of what the machine and each enclosing cgroup have left."""
    on_machine = _numbers(root / "proc/meminfo")["MemAvailable:"] * 1024
    return max(0, min([on_machine, *_left_in_cgroups(root)]))


def anonymous_memory(size: int, huge_pages: bool) -> mmap.mmap:
    """A zeroed mapping, which takes up memory only where it is touched."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge_pages:
        with contextlib.suppress(OSError):  # the kernel may lack huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _left_in_cgroups(root: Path) -> Iterator[int]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        hierarchy, limit, usage, caches = _V1 if controllers else _V2
        own = Path(path.lstrip("/"))
        for group in (root / "sys/fs/cgroup" / hierarchy / each for each in (own, *own.parents)):
            if (group / limit).exists() and (most := (group / limit).read_text().strip()) != "max":
                statistics = _numbers(group / "memory.stat")
                cached = sum(statistics.get(name, 0) for name in caches)
                yield int(most) - int((group / usage).read_text()) + cached


def _numbers(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {name: int(number) for name, number, *_ in rows}
