"""Checks that each process may open the file descriptors that a graph's channels need.

The check comes first, because ZeroMQ may stall or abort a process that runs out of them.
"""

import errno
from collections import Counter

from rankwise.comm.runtime import platform
from rankwise.dag._graph.actors import Actor
from rankwise.dag._planning.plan import Plan

_PER_RING, _PER_NETWORK_WRITER, _PER_NETWORK_READER = 2, 4, 5
_SPARE = 16


def count_by_process(plan: Plan) -> Counter[Actor | None]:
    channels = [(edge.source, edge.target) for edge in plan._edges]
    for actor in plan._schedules:
        channels += [(None, actor), (actor, None)]  # control and status
    counts: Counter[Actor | None] = Counter()
    for source, target in channels:
        is_local = plan._processes[source].place.shares_memory_with(plan._processes[target].place)
        counts[source] += _PER_RING if is_local else _PER_NETWORK_WRITER
        counts[target] += _PER_RING if is_local else _PER_NETWORK_READER
    return counts


def check_available(count: int, name: str) -> None:
    """Raises unless this process, which the error calls `name`, can open `count` more files."""
    needed = platform.open_descriptors() + count + _SPARE
    if needed > platform.descriptor_limit():
        error = platform.ShortageError(
            f"{name} needs about {needed:,} open files with this graph's channels, and so "
            f"{platform.describe_shortage(errno.EMFILE)}"
        )
        error.errno = errno.EMFILE
        raise error
