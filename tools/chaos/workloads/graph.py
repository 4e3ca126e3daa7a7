"""Three actors with an all-reduce, a tensor edge and a plain edge, kept three executions ahead."""

import collections
import os

import torch

from chaos.job import Job, Workload
from rankwise import comm, dag

_ACTORS, _STEPS, _AHEAD = 3, 30, 3


class Actor:
    def __init__(self) -> None:
        self._calls = 0

    def scale(self, x: torch.Tensor, factor: int) -> torch.Tensor:
        self._calls += 1  # so an execution that is lost or repeated shows in all later ones
        return x * factor + self._calls

    def add(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return x + y


def prepare() -> Workload:
    # A second to find the cause, 5 for teardown, and 4 for the workers to go.
    return Workload(_drive, wind_down=10.0)


def _drive(job: Job) -> None:
    with comm.WorkerGroup(_ACTORS, launcher=job.plan.launcher, timeout=job.plan.timeout) as group:
        for rank, worker in enumerate(group.workers):
            job.note_worker(rank, worker.metadata.pid)
        if job.plan.variant % 2:
            use_sockets(group)
        a, b, c = actors = [dag.actor(handle) for handle in group.create(Actor)]
        with dag.InputNode() as x:
            sums = dag.allreduce.bind([each.scale.bind(x, n + 1) for n, each in enumerate(actors)])
            first = a.add.bind(sums[0], x).with_tensor_transport()
            graph = c.add.bind(b.add.bind(first, sums[1]), sums[2])
        with dag.compile(graph) as compiled:
            under_way = collections.deque(compiled.execute(_input(n)) for n in range(_AHEAD))
            for step in range(_STEPS):
                under_way.append(compiled.execute(_input(step + _AHEAD)))
                expected = _input(step) + 3 * (6 * _input(step) + 3 * (step + 1))
                job.expect(under_way.popleft().get().equal(expected), f"execution {step}")
                job.pace(step, _STEPS)
    job.note("finished")


def use_sockets(group: comm.WorkerGroup) -> None:
    """And Gloo, in place of shared memory."""
    os.environ["RANKWISE_NODE_ID"] = "driver"
    group.execute(lambda: os.environ.update(RANKWISE_NODE_ID=str(os.getpid())))


def _input(step: int) -> torch.Tensor:
    """Every third is too large for a channel's ring."""
    return torch.arange(100 if step % 3 else 80_000) + step
