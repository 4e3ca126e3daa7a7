"""Running a function on three ranks of a `torch.distributed` process group."""

import atexit
import contextlib
import functools
import os
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist

from rankwise import comm

# Each rank's node, which decides the communicator under the process group.
LAYOUTS = {"shm": "aaa", "hierarchical": "aab", "tcp": "abc"}


@contextlib.contextmanager
def three_workers():
    with comm.WorkerGroup(3) as group:
        group.execute(lambda: os.environ.update(GLOO_SOCKET_IFNAME="lo"))
        group.execute(torch.set_num_threads, 1)
        yield group.workers


def on_ranks(workers, function, backend="rankwise", layout="shm"):
    """Each rank's `function(rank)`, in a new default group."""
    folder = tempfile.mkdtemp(dir=_stores().name)
    futures = [
        worker.execute_async(_run, function, backend, rank, folder, LAYOUTS[layout][rank])
        for rank, worker in enumerate(workers)
    ]
    if errors := [error for future in futures if (error := future.exception())]:
        raise ExceptionGroup(f"under {backend}", errors)
    return [future.result() for future in futures]


def assert_as_gloo(workers, function, layout="shm", tolerance=0):
    """Returns our results."""
    ours, gloos = (on_ranks(workers, function, name, layout) for name in ("rankwise", "gloo"))
    torch.testing.assert_close(ours, gloos, rtol=tolerance, atol=tolerance)
    return ours


def meet(name):
    """A barrier that works whatever has become of the group."""
    store = dist.distributed_c10d._get_default_store()
    store.set(f"{name}/{dist.get_rank()}", "")
    store.wait([f"{name}/{rank}" for rank in range(3)])


@functools.cache
def _stores():
    """Kept until exit: a FileStore is collected late, and aborts if its folder goes just then."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    return folder


def _run(function, backend, rank, folder, node):
    os.environ["RANKWISE_NODE_ID"] = node
    dist.init_process_group(backend, f"file://{folder}/store", timedelta(seconds=60), 3, rank)
    try:
        result = function(rank)
        if backend == "gloo":  # a rank that leaves early can fail another's start
            dist.barrier()
        return result
    finally:
        dist.destroy_process_group()
