"""Running a function on every rank of a new communicator, in workers that tests share."""

import os
from unittest import mock

from rankwise.comm._collectives.meeting import Meeting
from rankwise.comm._workers.results import gather

BACKENDS = ["shm", "gloo", "hierarchical"]


def start_ranks(workers, backend, function, *args, timeout=60, nodes=None):
    """A future for each worker's `function(communicator, *args)`.

    `nodes` names each rank's node. By default shm has one, gloo one for each rank, and
    hierarchical two that take turns, so that ranks of one node are not neighbours.
    """
    size = len(workers)
    count = {"gloo": size, "hierarchical": 2}.get(backend, 1)
    nodes = nodes or [rank % count for rank in range(size)]
    meeting = Meeting([worker._place for worker in workers])
    futures = [
        worker.execute_async(_run, invitation, node, function, args)
        for worker, invitation, node in zip(
            workers, meeting.invite(size, backend, timeout), nodes, strict=True
        )
    ]
    for future in futures:
        future.meeting = meeting  # its store must outlive the ranks' calls
    return futures


def on_ranks(workers, backend, function, *args, **options):
    return gather(start_ranks(workers, backend, function, *args, **options))


def _run(invitation, node, function, args):
    with (
        mock.patch.dict(os.environ, RANKWISE_NODE_ID=f"node-{node}"),
        invitation.accept() as communicator,
    ):
        return function(communicator, *args)
