"""The model runner for a GPU. Importing this imports Triton."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from rankwise.comm import Communicator
from rankwise.comm.runtime.collectives import ManagedCommunicator
from rankwise.serve._kernels.cuda.ops import CudaOps
from rankwise.serve._kernels.cuda.program import GraphedProgram, graph_sizes
from rankwise.serve._kernels.cuda.transfer import upload
from rankwise.serve._kernels.ops import Forward, Program, Storage
from rankwise.serve._worker.gpu_checks import select_gpu
from rankwise.serve._worker.gpu_sampling import GpuSampler
from rankwise.serve._worker.model_runner import ModelRunner, PendingSamples
from rankwise.serve._worker.sampling import LogitsTask
from rankwise.serve._worker.settings import WorkerContext, WorkerSettings


class GpuModelRunner(ModelRunner):
    """A step only queues work, and the host waits once, at its end."""

    ops: CudaOps

    def __init__(
        self,
        settings: WorkerSettings,
        context: WorkerContext,
        storage: Storage,
        group: Communicator | None,
    ) -> None:
        assert group is None or isinstance(group, ManagedCommunicator)
        self._settings, self._group = settings, group
        self._is_cuda = settings.device == "cuda"
        self._device, processors = torch.device("cpu"), 1
        if self._is_cuda:
            self._device = select_gpu()
            processors = torch.cuda.get_device_properties(self._device).multi_processor_count
        self.ops = CudaOps(storage, group, self._device, processors)
        if context.tensor_rank == 0 and context.stage[0].is_last:
            self._sampler = GpuSampler(settings.model.spec.vocab_size, self._device)

    def compile_layers(self, forward: Forward, width: int, max_rows: int) -> Program:
        program = self.ops.compile(forward, width, max_rows)
        if not self._uses_graphs():
            return program
        sizes = graph_sizes(min(self._settings.max_sequences, max_rows))
        with self.stepping():
            return GraphedProgram(program, sizes, self._wait)

    def _uses_graphs(self) -> bool:
        """A collective that goes through host memory can't be captured."""
        is_capturable = self._group is None or self._group.backend == "nccl"
        return self._is_cuda and is_capturable and not self._settings.eager

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        # All ranks are given the same step, so they need not compare their calls.
        with self._group.unchecked() if self._group else contextlib.nullcontext():
            yield
        self._wait()

    def _wait(self) -> None:
        if self._group is not None:
            self._group.synchronize()
        elif self._is_cuda:
            torch.cuda.current_stream(self._device).synchronize()

    def select(self, rows: Tensor, indices: Sequence[int]) -> Tensor:
        return rows[upload(np.array(indices, np.int64), self._device)]

    def sample(self, logits: Tensor, tasks: Sequence[LogitsTask]) -> PendingSamples:
        return self._sampler.start(logits, tasks)
