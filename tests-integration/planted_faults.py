"""Workloads that go wrong on purpose. Prints the chaos tool's complaints about the named one."""

import json
import mmap
import os
import subprocess
import sys
import time
from dataclasses import replace

from chaos import trial
from chaos.faults import Fault
from chaos.job import Workload
from chaos.verdict import complaints

FILE = f"/dev/shm/rankwise-planted-{os.getpid()}"


def sound(job):
    job.note("working")
    while not job.noted("struck"):
        time.sleep(0.01)
    job.note("finished")


def hang(job):
    job.note("working")
    time.sleep(999)


def wrong_result(job):
    sound(job)
    job.expect(2 + 2 == 5, "the sum")


def needless_error(job):
    sound(job)
    raise TimeoutError("too slow")


def leaked_process(job):
    sound(job)
    subprocess.run(["sh", "-c", "sleep 999 &"], start_new_session=True)


def leaked_segment(job):
    sound(job)
    os.memfd_create("rankwise-planted")


def leaked_file(job):
    with open(FILE, "w+b", buffering=0) as file:
        file.write(b"1")
        with mmap.mmap(file.fileno(), 1):
            sound(job)


if __name__ == "__main__":
    fault = replace(Fault.of(0), action="delay", milestone="working", after=0, victim=0, pause=0.1)
    try:
        outcome, log = trial.run(Workload(globals()[sys.argv[1]], wind_down=0), fault)
    finally:
        if os.path.exists(FILE):
            os.remove(FILE)
    print(json.dumps([complaints(outcome), log]))
