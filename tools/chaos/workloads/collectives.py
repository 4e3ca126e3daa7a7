"""Ranks under `spawn` go through every kind of operation, on the seed's backend."""

import os

import torch

from chaos.job import Job, Workload
from rankwise import comm

_STEPS = 8
_RANKS = {"mp": 4, "ray": 2}  # each of Ray's workers imports torch for itself
_HOSTS = {"shm": 1, "tcp": 4, "gloo": 4, "hierarchical": 2}


def prepare() -> Workload:
    # The blamed rank gets 2 s to report, and the workers 4 s to go.
    return Workload(_drive, wind_down=6.0)


def _drive(job: Job) -> None:
    plan = job.plan
    backend, count = list(_HOSTS)[plan.variant % len(_HOSTS)], _RANKS[plan.launcher]

    def work(world: comm.Communicator) -> int:
        job.note_worker(world.rank)
        # A split looks at the hosts afresh, so its channels and Gloo's go over sockets.
        os.environ["RANKWISE_NODE_ID"] = f"host-{world.rank % _HOSTS[backend]}"
        with world.split(0) as c:
            for step in range(_STEPS):
                _step(job, c, step)
                if c.rank == step % count:
                    job.pace(step, _STEPS)
        return world.rank

    ranks = comm.spawn(work, count, backend=backend, launcher=plan.launcher, timeout=plan.timeout)
    job.expect(ranks == list(range(count)), f"spawn returned {ranks}")
    job.note("finished")


def _step(job: Job, c: comm.Communicator, step: int) -> None:
    def check(name: str, got: torch.Tensor, expected: torch.Tensor) -> None:
        job.expect(got.equal(expected), f"{name} on {c.backend}, rank {c.rank}, step {step}")

    ranks = c.world_size
    # Whole numbers, so that any order of summing gives the same. Some span several slots.
    size = ranks * (16_000 if step % 2 else 8)
    draw = torch.Generator().manual_seed(step)
    inputs = torch.randint(1000, (ranks, size), generator=draw).float()
    own, total, root = inputs[c.rank], inputs.sum(0), step % ranks

    c.allreduce(got := own.clone())
    check("allreduce", got, total)
    c.allgather(own, got := torch.empty_like(inputs))
    check("allgather", got, inputs)
    c.reducescatter(own, got := torch.empty(size // ranks))
    check("reducescatter", got, total.chunk(ranks)[c.rank])
    c.broadcast(got := own.clone(), root)
    check("broadcast", got, inputs[root])
    c.reduce(got := own.clone(), root)
    check("reduce", got, total if c.rank == root else own)
    c.alltoall(own, got := torch.empty(size))
    check("alltoall", got, inputs.chunk(ranks, 1)[c.rank].flatten())
    sending = c.send(own, (c.rank + 1) % ranks, async_op=True)
    check("recv", c.recv((size,), own.dtype, (c.rank - 1) % ranks), inputs[c.rank - 1])
    sending.wait()
    c.barrier()
