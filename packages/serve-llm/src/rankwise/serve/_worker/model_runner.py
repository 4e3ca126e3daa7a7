"""Running the model and sampling: all that differs between a CPU and a GPU worker."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rankwise.comm import Communicator
from rankwise.serve._kernels.cpu.ops import NativeOps, instruction_sets
from rankwise.serve._kernels.ops import Forward, Ops, Program, Storage
from rankwise.serve._kernels.reference import ReferenceOps
from rankwise.serve._step import Sample
from rankwise.serve._worker.sampling import LogitsTask, run_tasks
from rankwise.serve._worker.settings import WorkerSettings

# Returns the samples, once the step has ended.
PendingSamples = Callable[[], list[Sample]]


def describe_kernels(settings: WorkerSettings) -> str:
    if settings.device != "cpu":
        return "Triton" if settings.eager else "Triton in CUDA graphs"
    return "PyTorch" if settings.eager else f"native {instruction_sets()[0]}"


class ModelRunner(ABC):
    ops: Ops

    def compile_layers(self, forward: Forward, width: int, max_rows: int) -> Program:
        return self.ops.compile(forward, width, max_rows)

    def stepping(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds a step. On exit, the step's work has finished."""
        return contextlib.nullcontext()

    @abstractmethod
    def select(self, rows: Tensor, indices: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def sample(self, logits: Tensor, tasks: Sequence[LogitsTask]) -> PendingSamples:
        """Takes one task for each row of `logits`."""


class CpuModelRunner(ModelRunner):
    def __init__(
        self, settings: WorkerSettings, storage: Storage, group: Communicator | None, threads: int
    ) -> None:
        # Beside the native kernels, torch's idle threads would spin on their cores.
        torch.set_num_threads(threads if settings.eager else 1)
        self.ops = (
            ReferenceOps(storage, group) if settings.eager else NativeOps(storage, group, threads)
        )

    def select(self, rows: Tensor, indices: Sequence[int]) -> Tensor:
        return rows[list(indices)]

    def sample(self, logits: Tensor, tasks: Sequence[LogitsTask]) -> PendingSamples:
        samples = run_tasks(logits.numpy(), tasks)
        return lambda: samples
