"""The workers, and the compiled graph that carries each step through them."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rankwise import dag
from rankwise.comm import RankwiseError, WorkerGroup
from rankwise.comm._collectives.meeting import Meeting
from rankwise.comm._errors import name_ranks
from rankwise.comm._workers.results import Late, gather
from rankwise.serve._models.sharding import Shard
from rankwise.serve._step import Chunk, Sample, Step
from rankwise.serve._worker.stage import Seat, Stage, StageSettings

# A worker that takes longer than this over a step, a load or a roll call counts as frozen.
STEP_SECONDS = 600.0
LOAD_SECONDS = 3600.0
ROLL_CALL_SECONDS = 60.0


class Executor:
    """Rank r is member r % tp of stage r // tp, so that a tensor group is on neighbouring ranks."""

    def __init__(
        self, settings: StageSettings, stages: list[list[Shard]], launcher: str | None
    ) -> None:
        self._width = len(stages[0])
        with contextlib.ExitStack() as owned:
            self.group = owned.enter_context(
                WorkerGroup(len(stages) * self._width, launcher=launcher or "auto")
            )
            handles = self.group.create(Stage)
            meeting = Meeting([worker._place for worker in self.group.workers])
            loads = [
                handle.execute_async(Stage.load, settings, seat)
                for handle, seat in zip(handles, self._seats(stages, meeting), strict=True)
            ]
            with _naming_the_late("load the model", LOAD_SECONDS):
                gather(loads, LOAD_SECONDS)
            self._graph = dag.compile(_pipeline(handles, self._width))
            owned.pop_all()

    def _seats(self, stages: list[list[Shard]], meeting: Meeting) -> Iterator[Seat]:
        # By host and not by node: Ray's virtual nodes on one machine share its cores.
        machines = [worker._place.host for worker in self.group.workers]
        seen: Counter[str] = Counter()
        for index, stage in enumerate(stages):
            invitations = meeting.invite(self._width, timeout=STEP_SECONDS / 2)
            for rank, invitation in enumerate(invitations):
                machine = machines[index * self._width + rank]
                own = invitation if self._width > 1 else None
                yield Seat(stage, rank, own, seen[machine], machines.count(machine))
                seen[machine] += 1

    def submit(self, chunks: list[Chunk]) -> dag.ResultRef:
        return self._graph.execute(Step(chunks))

    def collect(self, step: dag.ResultRef) -> list[Sample]:
        try:
            samples: list[Sample] = step.get(STEP_SECONDS)[0].samples
        except Exception:
            # A tensor group reports a loss by its own ranks. The launcher knows the worker.
            self.roll_call(timeout=2.0)
            raise
        return samples

    def roll_call(self, timeout: float = ROLL_CALL_SECONDS) -> None:
        """Raises if a worker is dead or frozen."""
        with _naming_the_late("answer", timeout):
            gather(self.group.execute_async(int), timeout)

    def close(self) -> None:
        self.group.shutdown()
        self._graph.teardown()


def _pipeline(handles: Sequence[object], width: int) -> dag.MultiOutputNode:
    """Every worker hears of the step from the driver, and gets its rows from the stage before."""
    with dag.InputNode() as step:
        rows: list[Any] = [None] * width
        for first in range(0, len(handles), width):
            stage = map(dag.actor, handles[first : first + width])
            rows = [
                worker.step.bind(step, given) for worker, given in zip(stage, rows, strict=True)
            ]
    return dag.MultiOutputNode(rows)


@contextlib.contextmanager
def _naming_the_late(task: str, seconds: float) -> Iterator[None]:
    try:
        yield
    except Late as late:
        raise RankwiseError(
            f"{name_ranks(late.indices)} did not {task} within {seconds:g} s; "
            "look for a frozen process or an overloaded machine"
        ) from None
