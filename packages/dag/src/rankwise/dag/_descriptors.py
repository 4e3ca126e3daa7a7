"""The file descriptors that a graph's channels take.

They are counted beforehand, because ZeroMQ may stall or abort a process that runs out.
"""

import errno
from collections import Counter

from rankwise.comm.runtime.platform import (
    ShortageError,
    describe_shortage,
    descriptor_limit,
    open_descriptors,
)
from rankwise.dag._graph.actors import Actor
from rankwise.dag._planning.model import Plan

_FOR_A_RING, _FOR_A_NETWORK_WRITER, _FOR_A_NETWORK_READER = 2, 4, 5
_SPARE = 16


def count_by_process(plan: Plan) -> Counter[Actor | None]:
    channels = [(edge.source, edge.target) for edge in plan._edges]
    for actor in plan._programs:
        channels += [(None, actor), (actor, None)]  # control and status
    counts: Counter[Actor | None] = Counter()
    for source, target in channels:
        is_near = plan._sites[source].place.shares_memory_with(plan._sites[target].place)
        counts[source] += _FOR_A_RING if is_near else _FOR_A_NETWORK_WRITER
        counts[target] += _FOR_A_RING if is_near else _FOR_A_NETWORK_READER
    return counts


def check_room(count: int, name: str) -> None:
    """Raises unless this process, called `name`, can open `count` more."""
    needed = open_descriptors() + count + _SPARE
    if needed > descriptor_limit():
        error = ShortageError(
            f"{name} needs about {needed:,} open files with this graph's channels, and so "
            f"{describe_shortage(errno.EMFILE)}"
        )
        error.errno = errno.EMFILE
        raise error
