"""One fault in one run of a workload."""

import atexit
import functools
import gc
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from chaos import family
from chaos.faults import SIGNALS, Fault
from chaos.job import Job, Workload
from chaos.verdict import Outcome, Victim, allowance

_TICK_SECONDS = 0.1
_EXIT_SECONDS = 5.0
_RELEASE_TICKS = 30
# For a hang that spins. No run takes nearly as long, even on a loaded machine.
_LONGEST_SECONDS = 300.0


def run(workload: Workload, fault: Fault) -> tuple[Outcome, str]:
    """Also returns what was printed. The calling process must have no children of its own."""
    family.adopt_orphans()
    while True:
        with tempfile.TemporaryDirectory(prefix="rankwise-chaos-") as folder:
            job = Job(Path(folder), fault.seed, fault.timeout)
            try:
                if outcome := _Trial(workload, fault, job).run():
                    return outcome, job.log.read_text(errors="replace")
            finally:
                family.end_all()
        fault = fault.sooner()


class _Trial:
    def __init__(self, workload: Workload, fault: Fault, job: Job) -> None:
        self._workload, self._fault, self._job = workload, fault, job
        self._known_files = set(os.listdir("/dev/shm"))
        self._own_files: set[str] = set()

    def run(self) -> Outcome | None:
        """None if the workload was over before the fault came."""
        fault, job = self._fault, self._job
        self._start()
        if (victim := self._strike()) is None:
            return None
        job.note("struck")
        outcome = Outcome(fault, victim)
        if fault.action == "delay":
            time.sleep(fault.pause)
            family.send(victim.pid, signal.SIGCONT)
        elif fault.action == "freeze" and victim.is_root:
            time.sleep(fault.timeout + 1)  # nothing can end a frozen driver but its user
            family.send(victim.pid, signal.SIGKILL)
        self._follow(outcome)
        if (
            self._workload.resumes
            and victim.is_root
            and not (job.noted("finished") or outcome.has_hung)
        ):
            self._start()
            self._follow(outcome)
        outcome.is_finished = bool(job.noted("finished"))
        outcome.errors, outcome.wrong = job.noted("error"), job.noted("wrong")
        outcome.leaks += job.noted("leak") + sorted(filter(os.path.exists, self._own_files))
        return outcome

    def _start(self) -> None:
        workload, job = self._workload, self._job
        self._driver = family.fork(functools.partial(_drive, workload, job), job.log)
        self._awaited = [self._driver]
        if workload.client:
            client = functools.partial(workload.client, job, self._driver)
            self._awaited.append(family.fork(client, job.log))

    def _strike(self) -> Victim | None:
        fault, workload = self._fault, self._workload
        give_up = time.monotonic() + _LONGEST_SECONDS
        while not self._has_reached(fault.milestone):
            if not family.runs(self._driver) or time.monotonic() > give_up:
                if self._job.noted("finished"):
                    return None
                raise RuntimeError(f"{fault}: failed with no fault:\n{self._job.log.read_text()}")
            time.sleep(0.004)
        self._note_files()
        time.sleep(fault.after)
        if not (processes := list(family.tree(self._driver))):
            return None
        pid, depth = processes[int(fault.victim * len(processes))]
        try:
            os.kill(pid, SIGNALS[fault.action])
        except ProcessLookupError:
            return None
        role = workload.roles[depth]
        rank = [each for each, level in processes if level == depth].index(pid)
        return Victim(pid, role, rank, depth == 0, workload.survives(role, self._job))

    def _has_reached(self, milestone: str) -> bool:
        if milestone == "forked":  # the first worker is there, and the others follow at once
            deepest = len(self._workload.roles) - 1
            return any(depth == deepest for _, depth in family.tree(self._driver))
        return milestone == "launched" or bool(self._job.noted(milestone))

    def _follow(self, outcome: Outcome) -> None:
        seconds = allowance(self._fault, self._workload.wind_down)
        if not self._wait(lambda: not any(map(family.runs, self._awaited)), seconds):
            outcome.has_hung = True
            self._print_stacks()
        elif not self._wait(lambda: not family.descendants(), _EXIT_SECONDS):
            outcome.leaks += [f"process {pid}" for pid in family.descendants()]
            self._print_stacks()

    def _wait(self, condition: Callable[[], bool], seconds: float) -> bool:
        """Only time in which the workload is idle counts, so a slow machine makes no hang."""
        give_up = time.monotonic() + _LONGEST_SECONDS
        while not condition():
            if seconds <= 0 or time.monotonic() > give_up:
                return False
            self._note_files()
            time.sleep(_TICK_SECONDS)
            seconds -= 0 if family.is_busy(family.descendants()) else _TICK_SECONDS
        return True

    def _note_files(self) -> None:
        """Other programs use /dev/shm too, so a file there counts if the workload holds it."""
        if set(os.listdir("/dev/shm")) - self._known_files:
            for pid in family.descendants():
                self._own_files |= family.shared_memory(pid)

    def _print_stacks(self) -> None:
        pids = family.descendants()
        for pid in pids:  # first, so that none reacts to the end of another
            family.send(pid, signal.SIGSTOP)
        for pid in reversed(pids):
            with self._job.log.open("a") as log:
                print(f"\nThe stacks of process {pid}:", file=log)
            family.send(pid, signal.SIGABRT)
            family.send(pid, signal.SIGCONT)
            self._wait(lambda pid=pid: not family.runs(pid), 1.0)


def _drive(workload: Workload, job: Job) -> None:
    atexit._clear()  # those of the tool
    inherited = family.shared_memory(os.getpid())
    try:
        workload.drive(job)
    except Exception as error:
        traceback.print_exc()
        job.note_error(error)
    # A program that goes on, such as a notebook, must be rid of it all as well.
    for _ in range(_RELEASE_TICKS):
        gc.collect()
        if not (held := [*family.descendants(), *family.shared_memory(os.getpid()) - inherited]):
            break
        time.sleep(_TICK_SECONDS)
    for each in held:
        job.note("leak", f"the driver still has {each}")
    atexit._run_exitfuncs()
