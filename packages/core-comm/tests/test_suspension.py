"""Time for which the whole job was suspended counts against nobody."""

import ctypes
import threading
import time

import pytest
import torch

from rankwise import comm
from rankwise.comm.runtime.platform import now
from testkit import processes
from testkit.ranks import WITH_NCCL, start_ranks

TIMEOUT = 3


@pytest.fixture(scope="module")
def workers():
    with comm.WorkerGroup(2 * len(WITH_NCCL), launcher="mp") as group:
        yield group.workers


def test_the_clock_runs_while_another_thread_holds_the_gil():
    hog = threading.Thread(target=ctypes.PyDLL(None).usleep, args=(900_000,))
    start = now()
    hog.start()
    hog.join()
    assert now() - start > 0.6


@pytest.mark.parametrize(
    ("place", "seconds"),
    [
        ("before", TIMEOUT + 1),
        # Longer than any timeout that Gloo has for itself.
        pytest.param("inside", 2 * 60 + 11, marks=[pytest.mark.heavy, pytest.mark.timeout(400)]),
    ],
)
def test_a_wait_goes_on_after_a_longer_suspension(workers, tmp_path, place, seconds):
    """Rank 1 is held up before its call, or inside the backend. All backends run at once."""
    resumed, ranks = tmp_path / "resumed", len(workers)

    def hold_up(c):
        (tmp_path / f"waits-{c.backend}").touch()
        processes.eventually(resumed.exists, 300)

    def work(c):
        if c.rank == 1 and place == "inside" and c.backend == "gloo":
            move = c._transport.backend.collective
            c._transport.backend.collective = lambda *args: hold_up(c) or move(*args)
        elif c.rank == 1:
            hold_up(c)
        c.allreduce(value := torch.ones(1))
        return value.item()

    def once_all_have_formed(c):
        (tmp_path / f"formed-{c.backend}-{c.rank}").touch()
        processes.eventually(lambda: len(list(tmp_path.glob("formed-*"))) == ranks, 120)
        return work(c)

    futures = [
        future
        for index, backend in enumerate(WITH_NCCL)
        for future in start_ranks(
            workers[2 * index : 2 * index + 2], backend, once_all_have_formed, timeout=TIMEOUT
        )
    ]
    processes.eventually(lambda: len(list(tmp_path.glob("waits-*"))) == len(WITH_NCCL), 120)
    time.sleep(0.3)
    with processes.suspended([worker.metadata.pid for worker in workers]):
        time.sleep(seconds)
    time.sleep(0.3)
    resumed.touch()
    assert [future.result() for future in futures] == [2.0] * len(workers)
