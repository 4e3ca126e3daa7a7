"""A notebook executes a graph of two actors, and compiles it again if it refuses."""

import collections
import itertools
from collections.abc import Callable

import torch

from chaos import notebook
from chaos.job import Job, Workload
from chaos.workloads.graph import use_sockets
from rankwise import comm, dag


class Actor:
    def double(self, x: object, hold: Callable[[], object] = int) -> object:
        hold()
        return 2 * x


def prepare() -> Workload:
    return Workload(_drive, wind_down=10.0, catches_interrupts=True)


class _Graph:
    def __init__(self, job: Job, group: comm.WorkerGroup) -> None:
        self._job, self._numbers = job, itertools.count()
        self._actors = [dag.actor(handle) for handle in group.create(Actor)]
        self._ahead = (0, 2)[job.plan.variant % 2]
        self._compile()

    def _compile(self) -> None:
        a, b = self._actors
        with dag.InputNode() as x:  # two writes for each execution, and two reads
            outputs = [b.double.bind(a.double.bind(x[0], x[1])), b.double.bind(x[0])]
        self.compiled = dag.compile(dag.MultiOutputNode(outputs))
        self._under_way = collections.deque()

    def use(self, hold: Callable[[], object]) -> None:
        x = number = next(self._numbers)
        if self._job.plan.variant % 3 == 2:  # some are too large for a channel's ring
            x = torch.full((80_000 if number % 8 == 0 else 10,), number)
        self._under_way.append((x, self.compiled.execute(x, hold)))
        while len(self._under_way) > self._ahead:
            x, ref = self._under_way.popleft()
            got = ref.get()
            is_right = _same(got[0], 4 * x) and _same(got[1], 2 * x)
            self._job.expect(is_right, "an execution gave another's result")

    def renew(self) -> None:
        self.compiled.teardown()
        self._compile()


def _same(a: object, b: object) -> bool:
    return a.equal(b) if isinstance(a, torch.Tensor) else a == b


def _drive(job: Job) -> None:
    with comm.WorkerGroup(2, launcher=job.plan.launcher) as group:
        if job.plan.variant >= 8:
            use_sockets(group)
        graph = _Graph(job, group)
        notebook.run_cells(job, graph.use, graph.renew)
        graph.compiled.teardown()
    job.note("finished")
