"""One run of a workload, under a plan's faults."""

import contextlib
import functools
import os
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from chaos import cluster, disk, driver, family
from chaos.faults import FILLS, INTERRUPTS, Plan
from chaos.job import Job, Workload
from chaos.striker import Striker
from chaos.verdict import Outcome, allowance, complaints

_TICK_SECONDS = 0.1
_MILESTONE_TICK_SECONDS = 0.005
_EXIT_SECONDS = 5.0
_CLUSTER_START_SECONDS = 60.0
# For a hang that spins. No run takes nearly as much, even on a loaded machine.
_MOST_CPU_SECONDS, _LONGEST_SECONDS = 120.0, 600.0


def run(workload: Workload, plan: Plan) -> tuple[Outcome, str]:
    """Also returns what was printed. The calling process must have no children of its own."""
    family.adopt_orphans()
    while True:
        with contextlib.ExitStack() as owned:
            # A short name, because the paths of Ray's sockets must fit in 107 bytes.
            job = Job(Path(owned.enter_context(tempfile.TemporaryDirectory(prefix="chaos"))), plan)
            small = owned.enter_context(disk.mounted(job.storage)) if plan.count(*FILLS) else None
            owned.callback(family.end_all)
            outcome = _Trial(workload, job, small).run()
            if outcome.strikes or complaints(outcome) or not (sooner := plan.sooner()):
                return outcome, job.log.read_text(errors="replace")
        plan = sooner


class _Trial:
    def __init__(self, workload: Workload, job: Job, small: disk.Disk | None) -> None:
        self._workload, self._job, self._disk = workload, job, small
        self._outcome = Outcome(job.plan, str(job.storage), workload.catches_interrupts)
        self._known_files = set(os.listdir("/dev/shm"))
        self._own_files: set[str] = set()
        self._cluster: int | None = None
        self._client: int | None = None

    def run(self) -> Outcome:
        job, outcome = self._job, self._outcome
        if job.plan.launcher == "ray":
            self._start_cluster()
        self._start()
        self._strike()
        self._follow()
        outcome.errors, outcome.interrupts = job.noted("error"), len(job.noted("interrupted"))
        if job.noted("interrupted too late"):
            outcome.strikes = [each for each in outcome.strikes if each.action not in INTERRUPTS]
        if self._workload.resumes and not (job.noted("finished") or outcome.has_hung):
            self._resume()
        outcome.is_finished = bool(job.noted("finished"))
        outcome.wrong, outcome.lost = job.noted("wrong"), job.noted("lost")
        outcome.refusals = job.noted("refusal")
        outcome.leaks += job.noted("leak") + sorted(filter(os.path.exists, self._own_files))
        return outcome

    def _start_cluster(self) -> None:
        job = self._job
        keep = functools.partial(cluster.keep, job, self._workload.nodes)
        self._cluster = keeper = family.fork(keep, job.log)
        self._wait(lambda: job.noted("cluster") or not family.runs(keeper), _CLUSTER_START_SECONDS)
        if not job.noted("cluster"):
            raise RuntimeError(f"Ray's cluster did not start:\n{job.log.read_text()}")

    def _start(self) -> None:
        workload, job = self._workload, self._job
        self._driver = family.fork(functools.partial(driver.drive, workload, job), job.log)
        if workload.client:
            client = functools.partial(workload.client, job, self._driver)
            self._client = family.fork(client, job.log)

    def _strike(self) -> None:
        outcome = self._outcome
        striker = Striker(self._workload, self._job, self._disk, self._driver, self._client)
        for fault in self._job.plan.faults:
            if not self._await_milestone(striker.milestone(fault)):
                return
            self._note_files()
            time.sleep(fault.after)
            if strike := striker.strike(fault):
                outcome.strikes.append(strike)
                if strike.loses_driver:
                    return

    def _await_milestone(self, is_reached: Callable[[], bool]) -> bool:
        self._outcome.has_hung = not self._wait(
            lambda: is_reached() or not family.runs(self._driver),
            allowance(self._outcome, self._workload.wind_down),
            _MILESTONE_TICK_SECONDS,
        )
        return not self._outcome.has_hung

    def _follow(self) -> None:
        outcome = self._outcome
        awaited = [pid for pid in (self._driver, self._client) if pid]
        seconds = allowance(outcome, self._workload.wind_down)
        if outcome.has_hung or not self._wait(lambda: not any(map(family.runs, awaited)), seconds):
            outcome.has_hung = True
            self._print_stacks()
        elif not self._wait(lambda: not self._processes(), _EXIT_SECONDS):
            outcome.leaks += [f"process {pid}" for pid in self._processes()]
            self._print_stacks()

    def _resume(self) -> None:
        """As its user would: makes room, and runs it again."""
        if self._disk:
            self._disk.free()
        self._start()
        self._follow()
        self._outcome.rerun_errors = self._job.noted("error")[len(self._outcome.errors) :]

    def _processes(self, counts: Callable[[int], bool] = cluster.is_actor) -> list[int]:
        """The workload's. Of the cluster's, only those that `counts`."""
        rays = dict(family.tree(self._cluster)) if self._cluster else {}
        return [pid for pid in family.descendants() if pid not in rays or counts(pid)]

    def _wait(
        self, condition: Callable[[], object], seconds: float, tick: float = _TICK_SECONDS
    ) -> bool:
        """Only time in which the workload is idle counts, so a slow machine makes no hang."""
        give_up = time.monotonic() + _LONGEST_SECONDS
        while seconds > 0 and time.monotonic() < give_up:
            for _ in range(round(_TICK_SECONDS / tick)):
                if condition():
                    return True
                time.sleep(tick)
            self._note_files()
            # Ray's own servers are never quite idle, so they count only while they start.
            is_up = self._cluster and self._job.noted("cluster")
            pids = self._processes(cluster.is_worker) if is_up else family.descendants()
            if family.cpu_seconds(pids) > _MOST_CPU_SECONDS:
                break
            seconds -= 0 if family.is_busy(pids) else _TICK_SECONDS
        return bool(condition())

    def _note_files(self) -> None:
        """Other programs use /dev/shm too, so a file there counts if the workload holds it."""
        if set(os.listdir("/dev/shm")) - self._known_files:
            for pid in self._processes():
                self._own_files |= family.shared_memory(pid)

    def _print_stacks(self) -> None:
        pids = self._processes()
        family.send(signal.SIGSTOP, *pids)  # first, so that none reacts to the end of another
        for pid in reversed(pids):
            with self._job.log.open("a") as log:
                print(f"\nThe stacks of process {pid}:", file=log)
            family.send(signal.SIGABRT, pid)
            family.send(signal.SIGCONT, pid)
            self._wait(lambda pid=pid: not family.runs(pid), 1.0)
