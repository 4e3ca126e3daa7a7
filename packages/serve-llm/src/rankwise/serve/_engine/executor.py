"""The workers, and the compiled graph that carries each step through them."""

import contextlib
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from tqdm import tqdm

from rankwise import dag
from rankwise.comm import RankwiseError, SetupError
from rankwise.comm.runtime.collectives import sharing
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Deadline, name_ranks
from rankwise.comm.runtime.platform import gpu_id_in_use, host_memory
from rankwise.comm.runtime.rendezvous import RendezvousServer
from rankwise.comm.runtime.threads import GatherTimeout, gather
from rankwise.serve._engine.launch import start_workers
from rankwise.serve._engine.sizing import EngineSizes, cache_blocks
from rankwise.serve._engine.watchdog import Watchdog
from rankwise.serve._log import best_effort, log
from rankwise.serve._step import Chunk, Sample, SamplingMetadata, Step
from rankwise.serve._worker.cards import room_on_card
from rankwise.serve._worker.settings import WorkerContext
from rankwise.serve._worker.stage import Worker

T = TypeVar("T")

# A step, or the load of a layer, may take this many times `worker_timeout`.
_PATIENCE_WITH_WORK = 10
_DOWNLOAD_SECONDS = 3600.0
_ROOM_SECONDS = 30.0


class StepOverdue(RankwiseError):
    pass


class Executor:
    """Rank r is member r % tp of stage r // tp, so that a tensor group is on neighbouring ranks.

    It starts the workers; `load` makes them ready. Any thread may call `close` to end both.
    """

    def __init__(self, plan: EngineSizes) -> None:
        self._plan = plan
        self._work_seconds = plan.options.worker_timeout * _PATIENCE_WITH_WORK
        self._graph: dag.CompiledGraph | None = None
        self._step_deadline: Deadline | None = None
        self._closing = threading.Lock()
        self._is_sized = False
        self.group = start_workers(plan)
        try:
            # By host, not by node: Ray's virtual nodes on one machine share its cores and memory.
            self._machines = [worker.place.host for worker in self.group.workers]
            # Each has its own memory, as a MIG slice has too.
            self._gpus = [
                (machine, *worker.metadata.accelerator_ids.get("GPU", ()))
                for machine, worker in zip(self._machines, self.group.workers, strict=True)
            ]
            self._cards = self._find_cards() if plan.settings.device == "cuda" else []
            self._shares_cards = sharing(self._cards) is not None
        except BaseException:
            self.group.shutdown()
            raise

    def _find_cards(self) -> list[str]:
        """As communicators name them. A rank that can't use its GPU is refused later."""
        found = _gather(self.group.execute_async(gpu_id_in_use), "answer", self._work_seconds)
        return [card or str(gpu) for card, gpu in zip(found, self._gpus, strict=True)]

    def size_cache(self) -> int:
        self._is_sized = True
        if self._plan.settings.device == "cuda":
            needs_nccl = len(self._cards) > 1 and not self._shares_cards
            homes, asked = self._gpus, self.group.execute_async(room_on_card, needs_nccl)
            return cache_blocks(self._plan, homes, _gather(asked, "answer", self._work_seconds))
        rooms = _gather(self.group.execute_async(host_memory), "answer", self._work_seconds)
        return cache_blocks(self._plan, self._machines, rooms)

    def _await_room(self, blocks: int) -> None:
        """After a restart, the cards may not have got the old workers' memory back yet."""
        deadline = Deadline(_ROOM_SECONDS)
        while not deadline.passed():
            with contextlib.suppress(SetupError):
                if self.size_cache() >= blocks:
                    return
            time.sleep(deadline.pause())

    def load(self, blocks: int, on_failure: Callable[[], None]) -> None:
        """From then on a lost worker ends the others too, and so every wait for a step."""
        settings, shards = self._plan.settings, self._plan.shards
        if settings.device == "cuda" and not self._is_sized:
            self._await_room(blocks)
        for line in self._describe():
            log(line)
        self._handles = handles = self.group.create(Worker)
        if not settings.dummy_weights:
            fetches = self.group.execute_async(settings.model.source.folder)
            _gather(fetches, "fetch the model", _DOWNLOAD_SECONDS)
        meeting = RendezvousServer([worker.place for worker in self.group.workers])
        # A worker takes its calls in order, so all are sent now. Each round is then awaited.
        pieces: list[list[Future[Any]]] = []
        for handle, seat, shard in zip(handles, self._seats(meeting), shards, strict=True):
            calls: list[Future[Any]] = [handle.execute_async(Worker.begin, settings, seat, blocks)]
            calls += [handle.execute_async(Worker.load_layer) for _ in shard.layers]
            expected = self._plan.checksums.get(len(pieces))
            pieces.append([*calls, handle.execute_async(Worker.finish, expected)])
        rounds = range(max(map(len, pieces)))
        stream = best_effort(sys.stderr)
        pause = 0.1 if stream.isatty() else 5.0
        for index in tqdm(rounds, "Loading weights", mininterval=pause, unit="part", file=stream):
            awaited = [calls[min(index, len(calls) - 1)] for calls in pieces]
            _gather(awaited, "load a layer", self._work_seconds)
        self._plan.checksums.update(enumerate(calls[-1].result() for calls in pieces))
        from_gpu = settings.device != "cpu" and not self._shares_cards
        self._graph = dag.compile(_pipeline(handles, len(self._plan.stages[0]), from_gpu))

        def end_all() -> None:
            self.close()
            on_failure()

        self.watchdog = Watchdog(self.group, self._plan.options.worker_timeout, end_all)

    def _describe(self) -> Iterator[str]:
        device, workers = self._plan.settings.device, self.group.workers
        for worker, shard, gpu in zip(workers, self._plan.shards, self._gpus, strict=True):
            where = f" on GPU {gpu[1]}" if device == "cuda" else ""
            yield f"{worker.name} holds {shard.describe()}{where}"
        if device == "interpreter":
            yield "TRITON_INTERPRET is set, so the GPU's kernels run on the CPU, very slowly"
        if self._shares_cards:
            yield (
                f"{len(workers)} ranks share {len(set(self._cards))} GPU(s), and talk through "
                "host memory, which rules out CUDA graphs in a tensor group. This is for trying a "
                "layout, and is slower than one rank on each GPU"
            )

    def _seats(self, meeting: RendezvousServer) -> Iterator[WorkerContext]:
        seen: Counter[str] = Counter()
        # For all stages alike, or one whose ranks have different cards would still need NCCL.
        backend = "host" if self._shares_cards else "auto"
        for index, stage in enumerate(self._plan.stages):
            invitations = meeting.new_group(len(stage), backend, self._work_seconds)
            for rank, invitation in enumerate(invitations):
                machine = self._machines[index * len(stage) + rank]
                own = invitation if len(stage) > 1 else None
                yield WorkerContext(stage, rank, own, seen[machine], self._machines.count(machine))
                seen[machine] += 1

    def submit(self, chunks: list[Chunk]) -> dag.ResultRef:
        assert self._graph is not None
        return self._graph.execute(Step(chunks))

    def collect(self, step: dag.ResultRef) -> list[Sample] | None:
        """The oldest step's samples, or None after a short pause."""
        self._step_deadline = self._step_deadline or Deadline(self._work_seconds)
        try:
            samples: list[Sample] = step.get(PAUSE_SECONDS)[0].samples
        except TimeoutError as error:
            if isinstance(error, RankwiseError):  # a worker's, and not this wait's
                raise
            if not self._step_deadline.passed():
                return None
            raise StepOverdue(
                f"a step took over {self._work_seconds:g} s, though every worker answers; "
                "lower --max-num-batched-tokens, or raise --worker-timeout"
            ) from None
        self._step_deadline = None
        return samples

    def try_step(self) -> None:
        """Raises unless the workers can compute a plain step. It overwrites a block."""
        self._step_deadline = None
        step = self.submit([Chunk([0], 0, [0], SamplingMetadata())])
        while self.collect(step) is None:
            pass

    def ask_intakes(
        self, task: str, method: Callable[..., T], *by_rank: Sequence[object]
    ) -> list[T]:
        """Calls a method of each worker's `Intake`, with the rank's item of every `by_rank`."""
        calls = [
            handle.execute_async(_on_intake, method, *arguments)
            for handle, *arguments in zip(self._handles, *by_rank, strict=True)
        ]
        return _gather(calls, task, self._work_seconds)

    def close(self) -> None:
        with self._closing:
            self.group.shutdown()
            if self._graph is not None:
                self._graph.teardown()


def _on_intake(stage: Worker, method: Callable[..., T], *arguments: object) -> T:
    return method(stage.intake, *arguments)


def _pipeline(handles: Sequence[object], width: int, from_gpu: bool) -> dag.MultiOutputNode:
    """Every worker hears of the step from the driver, and gets its rows from the stage before."""
    with dag.InputNode() as step:
        rows: list[Any] = [None] * width
        for first in range(0, len(handles), width):
            stage = map(dag.actor, handles[first : first + width])
            rows = [
                worker.step.bind(step, given) for worker, given in zip(stage, rows, strict=True)
            ]
            if from_gpu and first + width < len(handles):
                rows = [each.with_tensor_transport("auto") for each in rows]
    return dag.MultiOutputNode(rows)


def _gather(by_rank: Sequence[Future[Any]], task: str, seconds: float) -> list[Any]:
    try:
        return gather(by_rank, seconds)
    except GatherTimeout as late:
        raise RankwiseError(
            f"{name_ranks(late.indices)} did not {task} within {seconds:g} s; "
            "look for a frozen process or an overloaded machine"
        ) from None
