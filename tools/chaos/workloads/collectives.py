"""Four ranks under `spawn` go through every kind of operation, on the seed's backend."""

import os

import torch

from chaos.job import Job, Workload
from rankwise import comm

_RANKS, _STEPS = 4, 8
_HOSTS = {"shm": 1, "gloo": _RANKS, "hierarchical": 2}


def prepare() -> Workload:
    # The blamed rank gets 2 s to report, and the workers 4 s to go.
    return Workload(_drive, wind_down=6.0)


def _drive(job: Job) -> None:
    backend = list(_HOSTS)[job.seed // 12 % len(_HOSTS)]

    def work(world: comm.Communicator) -> int:
        # A split looks at the hosts afresh, so its channels and Gloo's go over sockets.
        os.environ["RANKWISE_NODE_ID"] = f"host-{world.rank % _HOSTS[backend]}"
        with world.split(0) as c:
            for step in range(_STEPS):
                _step(job, c, step)
                job.pace(step, _STEPS)
        return world.rank

    ranks = comm.spawn(work, _RANKS, backend=backend, launcher="mp", timeout=job.timeout)
    job.expect(ranks == list(range(_RANKS)), f"spawn returned {ranks}")
    job.note("finished")


def _step(job: Job, c: comm.Communicator, step: int) -> None:
    def check(name: str, got: torch.Tensor, expected: torch.Tensor) -> None:
        job.expect(got.equal(expected), f"{name} on {c.backend}, rank {c.rank}, step {step}")

    # Whole numbers, so that any order of summing gives the same. Some span several slots.
    size = _RANKS * (16_000 if step % 2 else 8)
    draw = torch.Generator().manual_seed(step)
    inputs = torch.randint(1000, (_RANKS, size), generator=draw).float()
    own, total, root = inputs[c.rank], inputs.sum(0), step % _RANKS

    c.allreduce(got := own.clone())
    check("allreduce", got, total)
    c.allgather(own, got := torch.empty_like(inputs))
    check("allgather", got, inputs)
    c.reducescatter(own, got := torch.empty(size // _RANKS))
    check("reducescatter", got, total.chunk(_RANKS)[c.rank])
    c.broadcast(got := own.clone(), root)
    check("broadcast", got, inputs[root])
    c.reduce(got := own.clone(), root)
    check("reduce", got, total if c.rank == root else own)
    c.alltoall(own, got := torch.empty(size))
    check("alltoall", got, inputs.chunk(_RANKS, 1)[c.rank].flatten())
    sending = c.send(own, (c.rank + 1) % _RANKS, async_op=True)
    check("recv", c.recv((size,), own.dtype, (c.rank - 1) % _RANKS), inputs[c.rank - 1])
    sending.wait()
    c.barrier()
