"""Runs torch's own distributed tests on three CPU ranks: `python torch_suite.py BACKEND [TEST...]`.

Prints each test's outcome as JSON. torch's launcher imports torch anew for every rank of every
test; this one imports it once, and forks.
"""

import datetime
import json
import os
import signal
import sys
import tempfile
import traceback
import unittest

RANKS, SKIPPED, SECONDS = 3, 77, 120

# The suite chooses its tests as it is imported, and we are to pass all that it gives to Gloo.
os.environ |= {
    "BACKEND": "gloo",
    "WORLD_SIZE": str(RANKS),
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "INIT_METHOD": "file://",
}

import torch._dynamo  # noqa: E402, F401 (or else each rank of each DDP test would)
import torch.distributed as dist  # noqa: E402
from torch.testing._internal import common_distributed  # noqa: E402

# These want eight ranks, and need only three.
common_distributed.skip_if_small_worldsize = lambda test: test

from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

import rankwise.comm  # noqa: E402, F401


class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    pass


class Backend(str):
    """A backend's name, which takes Gloo's branches inside the tests."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in (str(self), "gloo")


def run_rank(name, rank, store):
    """Gives the exit code."""
    signal.alarm(SECONDS)
    case = Case(name)
    case.rank, case.file_name = rank, store
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group(suite.BACKEND, case.init_method, timeout, RANKS, rank)
    assert dist.group.WORLD.name() == sys.argv[1]
    case._barrier(timeout=SECONDS)
    try:
        getattr(case, name)()
    except (unittest.SkipTest, SystemExit):  # the suite skips by exiting, too
        return SKIPPED
    case._barrier(timeout=SECONDS)
    dist.destroy_process_group()
    return 0


def run_test(name):
    common_distributed.initialize_temp_directories()
    suite.INIT_METHOD = os.environ["INIT_METHOD"]
    suite.Barrier.init()
    with tempfile.TemporaryDirectory() as folder:
        ranks = set()
        for rank in range(RANKS):
            if (pid := os.fork()) == 0:
                os.dup2(2, 1)
                try:
                    os._exit(run_rank(name, rank, f"{folder}/store"))
                finally:
                    print(f"{name}, rank {rank}: {traceback.format_exc()}", flush=True)
                    os._exit(1)
            ranks.add(pid)
        code = 0
        while ranks:
            pid, status = os.wait()
            ranks.remove(pid)
            code = code or os.waitstatus_to_exitcode(status)
            for other in ranks if code else ():
                os.kill(other, signal.SIGKILL)
    common_distributed.cleanup_temp_dir()
    return {0: "passed", SKIPPED: "skipped"}.get(code, "failed")


def wants_gpu(test):
    """Whether a decorator would skip it, which is cheaper to see here than in three ranks."""
    while test is not None:
        if {"skip_if_lt_x_gpu", "skip_if_no_gpu"} & set(test.__code__.co_qualname.split(".")):
            return True
        test = getattr(test, "__wrapped__", None)
    return False


def runs_here(test):
    return not (getattr(test, "__unittest_skip__", False) or wants_gpu(test))


suite.BACKEND = Backend(sys.argv[1])
names = sys.argv[2:] or [
    name for name in dir(Case) if name.startswith("test_") and runs_here(getattr(Case, name))
]
print(json.dumps({name: run_test(name) for name in names}))
