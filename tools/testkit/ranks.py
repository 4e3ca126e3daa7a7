"""Running a function on every rank of a new communicator, in workers that tests share."""

import contextlib
import os
from unittest import mock

import pytest
import torch

from rankwise import comm
from rankwise.comm._collectives.connect import join
from rankwise.comm.runtime.rendezvous import as_timedelta
from rankwise.comm.runtime.rendezvous.server import RendezvousServer
from rankwise.comm.runtime.threads import gather
from testkit import pretend

BACKENDS = ["shm", "tcp", "gloo", "hierarchical"]
# Each worker has a pretend GPU.
WITH_NCCL = [*BACKENDS, "nccl"]
# The workers take turns at the real ones.
ON_GPUS = pytest.param("nccl on GPUs", marks=pytest.mark.gpu)


def pass_for_another_host(name=None):
    """NCCL lets ranks share a GPU if it takes them to be on different hosts."""
    os.environ.update(NCCL_HOSTID=f"host-{name or os.getpid()}", NCCL_SOCKET_IFNAME="lo")


def real_gpu_workers(count):
    group = comm.WorkerGroup(count, launcher="mp")
    for rank, worker in enumerate(group.workers):
        worker.execute(pass_for_another_host, 1 + rank // torch.cuda.device_count())
    return group


def start_ranks(workers, backend, function, *args, timeout=60, nodes=None):
    """A future for each worker's `function(communicator, *args)`.

    `nodes` names each rank's node. By default shm has one, tcp and gloo one for each rank, and
    hierarchical two that take turns, so that ranks of one node are not neighbours.
    """
    size = len(workers)
    count = {"tcp": size, "gloo": size, "hierarchical": 2}.get(backend, 1)
    nodes = nodes or [rank % count for rank in range(size)]
    on_gpus = backend == ON_GPUS.values[0]
    server = RendezvousServer([worker.place for worker in workers])
    futures = [
        worker.execute_async(_run, info, node, on_gpus, timeout, function, args)
        for worker, info, node in zip(
            workers,
            server.new_group(size, "nccl" if on_gpus else backend, 60),
            nodes,
            strict=True,
        )
    ]
    for future in futures:
        future.server = server  # its store must outlive the ranks' calls
    return futures


def on_ranks(workers, backend, function, *args, **options):
    return gather(start_ranks(workers, backend, function, *args, **options))


def _run(info, node, on_gpus, timeout, function, args):
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, RANKWISE_NODE_ID=f"node-{node}"))
        if on_gpus:
            torch.cuda.set_device(info.rank % torch.cuda.device_count())
            stack.enter_context(torch.device("cuda"))
        elif info.backend == "nccl":
            stack.enter_context(pretend.gpus())
            torch.cuda.set_device(info.rank)
        communicator = stack.enter_context(join(info))
        _await_all_joined(info)
        communicator.watch.timeout = timeout  # only now, or a slow start would use it up
        return function(communicator, *args)


def _await_all_joined(info):
    """A rank that froze or died at once might not have sent its last message, and would fail the
    others' joining and not the call under test."""
    store = info.store()
    store.set(f"joined/{info.rank}", "")
    store.wait([f"joined/{rank}" for rank in range(info.world_size)], as_timedelta(info.timeout))
