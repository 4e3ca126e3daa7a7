"""A private Ray cluster for one trial. It is no child of the driver's, and so outlasts it."""

import contextlib
import importlib
import logging
import os
import signal
import tempfile
from collections.abc import Iterator

from chaos import family
from chaos.job import Job


def prepare() -> None:
    for module in ("ray.cluster_utils", "testkit.clusters"):  # once, and not in each trial
        importlib.import_module(module)


def keep(job: Job, nodes: int) -> None:
    """Runs the cluster until this process is killed."""
    from testkit.clusters import ray_cluster

    tempfile.tempdir = str(job.folder)
    node = {"num_cpus": 4, "include_log_monitor": False, "no_monitor": True}
    with ray_cluster(*[node] * nodes) as cluster:
        for each in cluster.worker_nodes:
            job.note("node", each.all_processes["raylet"][0].process.pid)
        job.note("cluster", [cluster.address, os.environ["RAY_TMPDIR"]])
        while True:
            signal.pause()


@contextlib.contextmanager
def addressed(job: Job) -> Iterator[None]:
    from rankwise.comm.runtime.workers.ray.ray_runtime import private_cluster

    ((os.environ["RAY_ADDRESS"], os.environ["RAY_TMPDIR"]),) = job.noted("cluster")
    with private_cluster():
        yield


@contextlib.contextmanager
def joined(job: Job) -> Iterator[None]:
    import ray

    with addressed(job):
        ray.init(address=os.environ["RAY_ADDRESS"], logging_level=logging.ERROR)
        try:
            yield
        finally:
            ray.shutdown()


def is_worker(pid: int) -> bool:
    """Any of Ray's, also one that is starting or idle."""
    command = family.command(pid)
    return command.startswith("ray::") or (
        "default_worker.py" in command and "--python_worker_command" not in command
    )


def is_actor(pid: int) -> bool:
    return family.command(pid).startswith("ray::Rankwise")
