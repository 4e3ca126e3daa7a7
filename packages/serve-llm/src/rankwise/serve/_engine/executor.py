"""The workers, and the compiled graph that carries each step through them."""

import contextlib
import operator
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from tqdm import tqdm

from rankwise import dag
from rankwise.comm import RankwiseError, SetupError, WorkerGroup
from rankwise.comm.runtime.collectives import sharing
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Deadline, name_ranks
from rankwise.comm.runtime.platform import gpu_id_in_use, host_memory
from rankwise.comm.runtime.rendezvous import RendezvousServer
from rankwise.comm.runtime.threads import GatherTimeout, gather
from rankwise.serve._engine.cache_sizing import CacheSize, cache_size
from rankwise.serve._engine.launch import start_workers
from rankwise.serve._engine.sizing import EnginePlan
from rankwise.serve._engine.survey import WorkerSurvey
from rankwise.serve._engine.watchdog import Watchdog
from rankwise.serve._log import best_effort, log
from rankwise.serve._step import SamplingMetadata, Step, StepResult, trial_chunk
from rankwise.serve._step_delta import StepEncoder
from rankwise.serve._worker.gpu_checks import gpu_memory
from rankwise.serve._worker.model_runner import describe_kernels
from rankwise.serve._worker.settings import WorkerContext
from rankwise.serve._worker.worker import Worker

T = TypeVar("T")

# A step, or the load of a layer, may take this many times `worker_timeout`.
_WORK_TIMEOUT_FACTOR = 10
_DOWNLOAD_SECONDS = 3600.0
_FREE_MEMORY_SECONDS = 30.0
# In one pause. A worker's death shows when a wait ends, and until then its streams stand still.
_WAITS_OF_A_REPLICA = 4


class StepOverdue(RankwiseError):
    pass


class Executor:
    """Rank r is member r % tp of stage r // tp, so that a tensor group is on neighbouring ranks.

    It starts the workers; `load` makes them ready. Any thread may call `close` to end both.
    """

    def __init__(self, plan: EnginePlan, started: WorkerGroup | None = None) -> None:
        self._plan = plan
        self._work_seconds = plan.options.worker_timeout * _WORK_TIMEOUT_FACTOR
        self._graph: dag.CompiledGraph | None = None
        self._encoder = StepEncoder()
        self._step_deadline: Deadline | None = None
        self._closing = threading.Lock()
        self._is_sized = False
        self.group = started or start_workers(plan)
        try:
            # By host, not by node: Ray's virtual nodes on one machine share its cores and memory.
            self._machines = [worker.place.host for worker in self.group.workers]
            # Identifies each rank's GPU memory. A MIG slice counts as a GPU.
            self._gpus = [
                (machine, *worker.metadata.accelerator_ids.get("GPU", ()))
                for machine, worker in zip(self._machines, self.group.workers, strict=True)
            ]
            self._gpu_ids = self._find_gpu_ids() if plan.settings.device == "cuda" else []
            self._shares_gpus = sharing(self._gpu_ids) is not None
        except BaseException:
            self.group.shutdown()
            raise

    def _find_gpu_ids(self) -> list[str]:
        """The GPUs' ids as communicators see them. A rank with no usable GPU is refused later."""
        found = self._ask_all(gpu_id_in_use)
        return [gpu_id or str(gpu) for gpu_id, gpu in zip(found, self._gpus, strict=True)]

    def survey(self) -> WorkerSurvey:
        found = self._plan, [each.place.node_id for each in self.group.workers], self._machines
        if self._plan.settings.device == "cuda":
            needs_nccl = len(self._gpu_ids) > 1 and not self._shares_gpus
            return WorkerSurvey(*found, self._gpus, self._ask_all(gpu_memory, needs_nccl))
        return WorkerSurvey(*found, self._machines, self._ask_all(host_memory))

    def size_cache(self) -> CacheSize:
        if self._plan.replica is not None:
            return CacheSize(*self._plan.replica.cache_size)
        self._is_sized = True
        return self._largest_cache()

    def _largest_cache(self) -> CacheSize:
        survey = self.survey()
        return cache_size(self._plan, survey.places, survey.memory)

    def _ask_all(self, function: Callable[..., T], *arguments: object) -> list[T]:
        return _gather(self.group.execute_async(function, *arguments), "answer", self._work_seconds)

    def _await_free_memory(self, size: CacheSize) -> None:
        """After a restart, the GPUs may not have freed the old workers' memory yet."""
        deadline = Deadline(_FREE_MEMORY_SECONDS)
        while not deadline.passed():
            with contextlib.suppress(SetupError):
                if all(map(operator.ge, self._largest_cache(), size)):
                    return
            time.sleep(deadline.pause())

    def load(self, size: CacheSize, on_failure: Callable[[], None]) -> None:
        """Loads the model. From then on, a lost worker ends all workers and pending steps."""
        settings, shards = self._plan.settings, self._plan.shards
        if settings.device == "cuda" and not self._is_sized:
            self._await_free_memory(size)
        for line in self._describe():
            log(line)
        self._handles = handles = self.group.create(Worker)
        if not settings.dummy_weights:
            fetches = self.group.execute_async(settings.model.source.folder)
            _gather(fetches, "fetch the model", _DOWNLOAD_SECONDS)
        server = RendezvousServer([worker.place for worker in self.group.workers])
        # A worker takes its calls in order, so all are sent now. Each round is then awaited.
        load_calls: list[list[Future[Any]]] = []
        for handle, context, shard in zip(handles, self._contexts(server), shards, strict=True):
            begun: Future[Any] = handle.execute_async(Worker.begin, settings, context, *size)
            layers = [handle.execute_async(Worker.load_layer) for _ in shard.layers]
            expected = self._plan.checksums.get(len(load_calls))
            load_calls.append([begun, *layers, handle.execute_async(Worker.finish, expected)])
        rounds = range(max(map(len, load_calls)))
        stream = best_effort(sys.stderr)
        pause = 0.1 if stream.isatty() else 5.0
        bar: dict[str, Any] = {"mininterval": pause, "unit": "part", "file": stream}
        is_hidden = self._plan.replica is not None and self._plan.replica.index > 0  # one bar
        for index in tqdm(rounds, "Loading weights", disable=is_hidden, **bar):
            awaited = [calls[min(index, len(calls) - 1)] for calls in load_calls]
            _gather(awaited, "load a layer", self._work_seconds)
        self._plan.checksums.update(enumerate(calls[-1].result() for calls in load_calls))
        if self._plan.draft is not None:
            self._load_draft(self._plan.draft, size.blocks)
        from_gpu = settings.device != "cpu" and not self._shares_gpus
        self._graph = dag.compile(_pipeline(handles, len(self._plan.stages[0]), from_gpu))

        def end_all() -> None:
            self.close()
            on_failure()

        self.watchdog = Watchdog(self.group, self._plan.options.worker_timeout, end_all)

    def _load_draft(self, draft: EnginePlan, blocks: int) -> None:
        rank = len(self._handles) - len(self._plan.stages[-1])
        arguments = draft.settings, *draft.shards, blocks
        loaded = self._handles[rank].execute_async(Worker.load_draft, *arguments)
        try:
            gather([loaded], _DOWNLOAD_SECONDS)  # its machine may have to fetch it
        except GatherTimeout:
            raise RankwiseError(
                f"rank {rank} did not load the draft model within {_DOWNLOAD_SECONDS:g} s; "
                "look for a frozen process or a slow download"
            ) from None

    def kernels(self) -> list[str]:
        return self._ask_all(describe_kernels, self._plan.settings)

    def _describe(self) -> Iterator[str]:
        device, workers = self._plan.settings.device, self.group.workers
        for worker, shard, gpu in zip(workers, self._plan.shards, self._gpus, strict=True):
            where = f" on GPU {gpu[1]}" if device == "cuda" else ""
            yield f"{worker.name} holds {shard.describe()}{where}"
        if device == "interpreter":
            yield "TRITON_INTERPRET is set, so the GPU's kernels run on the CPU, very slowly"
        if self._shares_gpus:
            yield (
                f"{len(workers)} ranks share {len(set(self._gpu_ids))} GPU(s), and talk through "
                "host memory, which rules out CUDA graphs in a tensor group. This is for trying a "
                "layout, and is slower than one rank on each GPU"
            )

    def _contexts(self, server: RendezvousServer) -> Iterator[WorkerContext]:
        seen, place = Counter[str](), self._plan.replica
        # The same for all stages, or a stage whose ranks have their own GPUs would need NCCL.
        backend = "host" if self._shares_gpus else "auto"
        for index, stage in enumerate(self._plan.stages):
            infos = server.new_group(len(stage), backend, self._work_seconds)
            for rank, rendezvous in enumerate(infos):
                machine = self._machines[index * len(stage) + rank]
                own = rendezvous if len(stage) > 1 else None
                before, others = place.workers_beside(machine) if place else (0, 0)
                workers = others + self._machines.count(machine)
                yield WorkerContext(stage, rank, own, before + seen[machine], workers)
                seen[machine] += 1

    def submit(self, step: Step) -> dag.ResultRef:
        assert self._graph is not None
        return self._graph.execute(self._encoder.encode(step))

    def forget(self, sequence: int) -> None:
        self._encoder.forget(sequence)

    def collect(self, step: dag.ResultRef) -> StepResult | None:
        """The oldest step's result, or None after a short pause."""
        self._step_deadline = self._step_deadline or Deadline(self._work_seconds)
        waits = 1 if self._plan.replica is None else _WAITS_OF_A_REPLICA
        for _ in range(waits):
            try:
                result: StepResult = step.get(PAUSE_SECONDS / waits)[0]
            except TimeoutError as error:
                if isinstance(error, RankwiseError):  # a worker's timeout, not this wait's
                    raise
            else:
                self._step_deadline = None
                return result
        if not self._step_deadline.passed():
            return None
        raise StepOverdue(
            f"a step took over {self._work_seconds:g} s, though every worker answers; "
            "lower --max-num-batched-tokens, or raise --worker-timeout"
        )

    def try_step(self) -> None:
        """Raises unless the workers can compute a plain step. It overwrites a block.

        They forget all sequences, so none is left behind by a failed step that it never got.
        """
        self._encoder, self._step_deadline = StepEncoder(), None
        has_head = self._plan.settings.model.spec.has_head
        chunk = trial_chunk(1, SamplingMetadata() if has_head else None)
        step = self.submit(Step([chunk]))
        self.forget(chunk.sequence)
        while self.collect(step) is None:
            pass

    def call_receivers(
        self, task: str, method: Callable[..., T], *by_rank: Sequence[object]
    ) -> list[T]:
        """Calls a `WeightReceiver` method on each rank, with its item of every `by_rank`."""
        calls = [
            handle.execute_async(_call_receiver, method, *arguments)
            for handle, *arguments in zip(self._handles, *by_rank, strict=True)
        ]
        return _gather(calls, task, self._work_seconds)

    def close(self) -> None:
        with self._closing:
            self.group.shutdown()
            if self._graph is not None:
                self._graph.teardown()


def _call_receiver(worker: Worker, method: Callable[..., T], *arguments: object) -> T:
    return method(worker.weight_receiver, *arguments)


def _pipeline(handles: Sequence[object], width: int, from_gpu: bool) -> dag.MultiOutputNode:
    """Each worker gets the step from the driver, and its input rows from the previous stage."""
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
