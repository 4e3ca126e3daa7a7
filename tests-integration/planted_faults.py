"""Workloads that go wrong on purpose. Prints what the chaos tool makes of the named one."""

import contextlib
import itertools
import json
import mmap
import os
import shutil
import signal
import subprocess
import sys
import time

from chaos import cluster, disk, notebook, trial
from chaos.faults import Fault, Plan
from chaos.job import Workload
from chaos.verdict import complaints

FILE = f"/dev/shm/rankwise-planted-{os.getpid()}"
DELAY = Fault("delay", "working", pause=0.1)
PLANTED = {}


class RankwiseError(Exception):
    """The verdicts go by its name, and the real one would cost each plant an import of torch."""


def planted(*faults, launcher="mp", **options):
    def register(drive):
        plan = Plan(0, drive.__name__, launcher, 0, faults or (DELAY,))
        PLANTED[drive.__name__] = (Workload(drive, wind_down=0, **options), plan)
        return drive

    return register


def await_strikes(job):
    job.note("working")
    while len(job.noted("struck")) < len(job.plan.faults):
        time.sleep(0.01)


def sleep_for_good():
    while True:  # in naps, or a signal just before the sleep would wait for its end
        time.sleep(0.5)


@planted()
def sound(job):
    await_strikes(job)
    job.note("finished")


@planted()
def hang(job):
    job.note("working")
    sleep_for_good()


@planted()
def wrong_result(job):
    sound(job)
    job.expect(2 + 2 == 5, "the sum")


@planted()
def needless_error(job):
    sound(job)
    raise TimeoutError("too slow")


@planted()
def leaked_process(job):
    sound(job)
    subprocess.run(["sh", "-c", "sleep 999 &"], start_new_session=True)


@planted()
def leaked_segment(job):
    sound(job)
    os.memfd_create("rankwise-planted")


@planted()
def leaked_file(job):
    with open(FILE, "w+b", buffering=0) as file:
        file.write(b"1")
        with mmap.mmap(file.fileno(), 1):
            sound(job)


@planted(Fault("interrupt", "working"))
def swallowed_interrupt(job):
    with contextlib.suppress(KeyboardInterrupt):
        hang(job)
    sound(job)


@planted(Fault("interrupt", "working"), catches_interrupts=True)
def interrupt_lost_in_a_finalizer(job):
    class Slow:
        def __del__(self):
            hang(job)

    Slow()
    sound(job)


@planted(Fault("ctrl-c", "working"))
def child_in_the_terminals_group(job):
    child = subprocess.Popen(["sleep", "999"])
    try:
        hang(job)
    finally:
        job.expect(child.wait() != -signal.SIGINT, "Ctrl-C ended the child")


@planted(Fault("interrupt-worker", "working", victim=0.9), roles=("driver", "worker"))
def wrong_rank_blamed(job):
    first, second = (subprocess.Popen(["sleep", "999"]) for _ in range(2))
    await_strikes(job)
    second.wait()
    first.kill()
    first.wait()
    raise RankwiseError("rank 0 died")


@planted(Fault("suspend", "working", pause=1.0))
def timeout_by_the_wall_clock(job):
    """Its child is in a session of its own, as Rankwise's workers are, and must stand still too."""
    script = "import time\nwhile True: print(time.monotonic(), flush=True); time.sleep(0.05)"
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as child:
        ticks = [float(child.stdout.readline())]
        await_strikes(job)
        resumed = time.monotonic()
        while ticks[-1] < resumed:
            ticks.append(float(child.stdout.readline()))
        child.kill()
    if max(later - earlier for earlier, later in itertools.pairwise(ticks)) >= 1:
        raise TimeoutError("rank 1 is late")
    job.note("finished")


@planted(DELAY, Fault("delay", "struck", pause=0.1), Fault("kill", "struck"), resumes=True)
def no_second_start(job):
    if job.noted("working"):
        raise RankwiseError("the folder is locked")
    hang(job)


def write_checkpoint(job):
    await_strikes(job)
    (job.storage / "checkpoint").write_bytes(bytes(10_000))
    job.note("finished")


@planted(Fault("fill", "working"), resumes=True)
def bare_disk_error(job):
    write_checkpoint(job)


@planted(Fault("fill", "working"), resumes=True)
def named_disk_error(job):
    try:
        write_checkpoint(job)
    except OSError as error:
        raise RankwiseError(f"cannot write {job.storage}/checkpoint ({error})") from error


@planted(Fault("fill-briefly", "working", pause=0.01))
def disk_freed_in_time(job):
    write_checkpoint(job)


def in_a_notebook(afterwards):
    """An object that calls `afterwards` whenever it is used between an interrupt and renewal."""

    def drive(job):
        renewals = []

        def use(_):
            if len(job.noted("interrupted")) > len(renewals):
                afterwards(job)

        notebook.run_cells(job, use, lambda: renewals.append(None))
        job.note("finished")

    drive.__name__ = afterwards.__name__
    faults = Fault("interrupt", "armed"), Fault("ctrl-c", "armed")
    return planted(*faults, catches_interrupts=True)(drive)


@in_a_notebook
def sound_refusal(job):
    raise RankwiseError("it was interrupted; make another")


@in_a_notebook
def wrong_refusal(job):
    raise RankwiseError("worker 1 is stuck")


@in_a_notebook
def stale_answer(job):
    job.expect(False, "another call's result")


@in_a_notebook
def hang_after_interrupt(job):
    sleep_for_good()


@planted(Fault("kill", "published"), resumes=True)
def lost_checkpoint(job):
    """The real training workload, whose run folder is gone when it is run again."""
    from chaos.workloads import training

    if job.noted("published"):
        shutil.rmtree(job.storage)
    training.prepare().drive(job)


@planted(launcher="ray")
def leaked_actor(job):
    import ray

    class RankwisePlanted:
        pass

    actor = ray.remote(RankwisePlanted).options(name="planted", lifetime="detached").remote()
    ray.get(actor.__ray_ready__.remote())
    sound(job)


if __name__ == "__main__":
    workload, plan = PLANTED[sys.argv[1]]
    if plan.launcher == "ray":
        cluster.prepare()
    try:
        outcome, log = trial.run(workload, plan)
        report = {"complaints": complaints(outcome), "strikes": len(outcome.strikes), "log": log}
    except disk.Unavailable as reason:
        report = {"unavailable": str(reason)}
    finally:
        if os.path.exists(FILE):
            os.remove(FILE)
    print(json.dumps(report))
