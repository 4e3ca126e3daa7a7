"""What a stage computes on: all that differs between a CPU and a GPU."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rankwise.comm import Communicator
from rankwise.serve._kernels.cpu.ops import NativeOps
from rankwise.serve._kernels.ops import Forward, Ops, Program, Storage
from rankwise.serve._kernels.reference import ReferenceOps
from rankwise.serve._step import Sample
from rankwise.serve._worker.sampling import Question, answer
from rankwise.serve._worker.settings import StageSettings

# Gives the answers, once the step has ended.
Pending = Callable[[], list[Sample]]


class Processor(ABC):
    ops: Ops

    @abstractmethod
    def compile_layers(self, forward: Forward, width: int, max_rows: int) -> Program: ...

    @abstractmethod
    def stepping(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds a step. When it is left, the work is done."""

    @abstractmethod
    def select(self, rows: Tensor, indices: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def ask(self, logits: Tensor, questions: Sequence[Question]) -> Pending:
        """One question for each row."""


class Cpu(Processor):
    def __init__(
        self, settings: StageSettings, storage: Storage, group: Communicator | None, threads: int
    ) -> None:
        # Beside the native kernels, torch's idle threads would spin on their cores.
        torch.set_num_threads(threads if settings.eager else 1)
        self.ops = (
            ReferenceOps(storage, group) if settings.eager else NativeOps(storage, group, threads)
        )

    def compile_layers(self, forward: Forward, width: int, max_rows: int) -> Program:
        return self.ops.compile(forward, width, max_rows)

    def stepping(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def select(self, rows: Tensor, indices: Sequence[int]) -> Tensor:
        return rows[list(indices)]

    def ask(self, logits: Tensor, questions: Sequence[Question]) -> Pending:
        samples = [answer(*pair) for pair in zip(logits.numpy(), questions, strict=True)]
        return lambda: samples
