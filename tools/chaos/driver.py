"""The process that runs a workload, as a user's program would."""

import atexit
import contextlib
import gc
import os
import signal
import time
import traceback

from chaos import cluster, family
from chaos.job import Job, Workload

_TICK_SECONDS = 0.1
_RELEASE_SECONDS = {"mp": 3.0, "ray": 10.0}


def drive(workload: Workload, job: Job) -> None:
    atexit._clear()  # those of the tool
    on_ray = cluster.addressed if workload.is_command else cluster.joined
    with on_ray(job) if job.plan.launcher == "ray" else contextlib.nullcontext():
        inherited = family.shared_memory(os.getpid())
        _run(workload, job)
        job.note("ended")
        for each in _await_release(job, inherited):
            job.note("leak", f"the driver still has {each}")
        atexit._run_exitfuncs()


def _run(workload: Workload, job: Job) -> None:
    try:
        try:
            job.note("launched")
            workload.drive(job)
        finally:
            signal.signal(signal.SIGINT, lambda *_: job.note("interrupted too late"))
    except KeyboardInterrupt:
        traceback.print_exc()
        job.note("interrupted")
    except Exception as error:
        traceback.print_exc()
        job.note_error(error)


def _await_release(job: Job, inherited: set[str]) -> list[str]:
    """A program that goes on, such as a notebook, must be rid of it all as well."""
    seconds = _RELEASE_SECONDS[job.plan.launcher]
    while True:
        gc.collect()
        actors = [pid for pid, _ in job.noted("worker") if cluster.is_actor(pid)]
        pids = family.descendants() + actors
        held = [f"process {pid}" for pid in pids]
        held += family.shared_memory(os.getpid()) - inherited
        if not held or seconds <= 0:
            return held
        time.sleep(_TICK_SECONDS)
        seconds -= _TICK_SECONDS / (10 if family.is_busy(pids) else 1)
