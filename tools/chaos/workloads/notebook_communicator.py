"""A notebook is rank 0 of three, which form a new communicator if theirs refuses.

The others are in its process group, as under a shell script, so Ctrl-C reaches them too.
"""

import contextlib
import itertools
import os
import signal
import traceback
from typing import NoReturn

import torch
import torch.distributed as dist

from chaos import notebook
from chaos.job import Job, Workload
from rankwise import comm

_RANKS = 3
_HOSTS = {"shm": 1, "tcp": _RANKS, "gloo": _RANKS, "hierarchical": 2}


def prepare() -> Workload:
    torch.set_num_threads(1)  # a pool of threads would not survive the forks
    return Workload(_drive, wind_down=4.0, roles=("driver", "worker"), catches_interrupts=True)


class _Rank:
    """An interrupted rank can't know whether its call took place, so ranks' counts may differ.

    Each all-reduce therefore carries every rank's count, from which the rest of it follows.
    """

    def __init__(self, job: Job, rank: int) -> None:
        self._job, self._rank = job, rank
        self._backend = list(_HOSTS)[job.plan.variant % len(_HOSTS)]
        self._size = (16, 100_000)[job.plan.variant // len(_HOSTS) % 2]
        self._counts, self._generations = itertools.count(1), itertools.count()
        self._last_counts = torch.zeros(_RANKS)
        os.environ["RANKWISE_NODE_ID"] = f"host-{rank % _HOSTS[self._backend]}"
        self._join()

    def _join(self) -> None:
        store = dist.FileStore(str(self._job.folder / f"store-{next(self._generations)}"))
        self.communicator = comm.init(
            self._backend, rank=self._rank, world_size=_RANKS, store=store
        )

    def renew(self) -> None:
        self.communicator.destroy()
        self._join()

    def reduce(self, is_last: bool = False) -> bool:
        """Returns whether rank 0 called it the last."""
        count = next(self._counts)
        x = torch.full((self._size,), float(count))
        x[:_RANKS], x[self._rank], x[-1] = 0, count, is_last
        if count % 4:
            self.communicator.allreduce(x)
        else:
            self.communicator.allreduce(x, async_op=True).wait()
        counts = x[:_RANKS]
        is_fresh = counts[self._rank] == count and (counts > self._last_counts).all()
        is_whole = (x[_RANKS:-1] == counts.sum()).all()
        self._job.expect(is_fresh and is_whole, f"allreduce on {self._backend}, rank {self._rank}")
        self._last_counts = counts
        return bool(x[-1])


def _drive(job: Job) -> None:
    peers = [os.fork() or _follow(job, rank) for rank in range(1, _RANKS)]
    own = _Rank(job, 0)
    notebook.run_cells(job, lambda _: own.reduce(), own.renew)
    own.reduce(is_last=True)
    own.communicator.destroy()
    for peer in peers:
        os.waitpid(peer, 0)
    job.note("finished")


def _follow(job: Job, rank: int) -> NoReturn:
    is_armed = is_over = False

    def interrupt(*_: object) -> None:
        nonlocal is_armed
        if is_armed:
            is_armed = False
            raise KeyboardInterrupt

    try:
        signal.signal(signal.SIGINT, interrupt)
        own = _Rank(job, rank)
        while not is_over:
            try:
                with contextlib.suppress(KeyboardInterrupt):
                    try:
                        is_armed = True
                        is_over = own.reduce()
                    finally:
                        is_armed = False
            except comm.RankwiseError as refusal:
                job.note_error(refusal, "refusal")
                own.renew()
        own.communicator.destroy()
    except Exception as error:
        traceback.print_exc()
        job.note_error(error)
    finally:
        os._exit(0)
