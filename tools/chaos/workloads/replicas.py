"""`rankwise serve -dp 2` streams, stays healthy while a replica serves, and replaces a lost one."""

import contextlib
import functools
import re
import threading
import time
from pathlib import Path

import requests
import torch

from chaos import family, serving
from chaos.faults import INTERRUPTS
from chaos.job import Job, Workload

_LAYOUTS = ["", "", "-tp 2", "-pp 2"]
_POLL_SECONDS = 0.05
_STARTED = re.compile(
    r"Replica (\d+)"
    r"(?:: rank (\d+) \(pid (\d+) on \S+\) holds| serves, with its engine in pid (\d+))"
)


def prepare() -> Workload:
    model, references = serving.prepare()
    return Workload(
        functools.partial(_serve, model),
        wind_down=serving.WIND_DOWN,
        roles=serving.ROLES,
        survives=lambda role, job: role != "frontend" and bool(job.noted("working")),
        client=functools.partial(_use, references),
        nodes=2,
        is_command=True,
    )


def _serve(model: Path, job: Job) -> None:
    layout = _LAYOUTS[job.plan.variant % len(_LAYOUTS)]
    serving.serve(model, f"-dp 2 {layout} --distributed-executor-backend {job.plan.launcher}", job)


def _use(references: list[torch.Tensor], job: Job, frontend: int) -> None:
    if url := serving.await_url(job, frontend):
        _processes_by_replica(job)
        threading.Thread(target=_watch_health, args=(job, url), daemon=True).start()
        recovery = functools.partial(_await_replacement, job, url)
        serving.stream_through_faults(job, url, references, recovery)
        serving.stop(job, frontend)


def _processes_by_replica(job: Job) -> dict[str, set[int]]:
    """Each one's engine and workers, when it last began to serve. It tells the striker of them."""
    workers: dict[str, dict[str, int]] = {}
    found, known = {}, dict(job.noted("worker"))
    for replica, rank, worker, engine in _STARTED.findall(job.log.read_text()):
        if engine:
            found[replica] = {int(engine), *workers[replica].values()}
            continue
        workers.setdefault(replica, {})[rank] = int(worker)
        if int(worker) not in known:
            job.note_worker(int(rank), int(worker))
    return found


def _watch_health(job: Job, url: str) -> None:
    with contextlib.suppress(requests.RequestException):  # the server has ended
        while True:
            replicas = _processes_by_replica(job)
            status = requests.get(f"{url}/health").status_code
            if job.noted("finished") or set(job.noted("striking")) & set(INTERRUPTS):
                return
            harmed = {pid for pids in job.noted("harming") for pid in pids}
            spared = [name for name, pids in replicas.items() if not pids & harmed]
            job.expect(status == 200 or not spared, f"/health gave {status} while {spared} served")
            time.sleep(_POLL_SECONDS)


def _await_replacement(job: Job, url: str) -> None:
    """If it never comes, the verdict is a hang."""
    while True:
        is_over = len(job.noted("struck")) >= serving.faults_before_stopping(job)
        pids = set().union(*_processes_by_replica(job).values())
        all_run = all(family.runs(pid) and not family.is_stopped(pid) for pid in pids)
        metrics = requests.get(f"{url}/metrics").text
        if is_over and all_run and len(re.findall(r"replica_serving\{.*\} 1", metrics)) == 2:
            return
        time.sleep(4 * _POLL_SECONDS)
