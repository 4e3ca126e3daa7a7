"""One worker: its shard of one pipeline stage."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from rankwise.comm import Communicator
from rankwise.comm._collectives.meeting import Invitation
from rankwise.comm._cores import share_of_cores, usable_cores
from rankwise.serve._kernels.native import NativeOps
from rankwise.serve._kernels.ops import Storage
from rankwise.serve._kernels.reference import ReferenceOps
from rankwise.serve._models.checkpoint import Checkpoint
from rankwise.serve._models.llama import Llama
from rankwise.serve._models.sharding import Shard
from rankwise.serve._models.source import ModelSource
from rankwise.serve._models.spec import ModelSpec
from rankwise.serve._step import Step, StepResult
from rankwise.serve._worker.sampling import sample


@dataclass(frozen=True)
class StageSettings:
    """What all workers share."""

    source: ModelSource
    spec: ModelSpec
    weight_dtype: str
    cache_dtype: str
    blocks: int
    max_length: int
    max_step_tokens: int
    max_step_samples: int
    eager: bool


@dataclass(frozen=True)
class Seat:
    """What is particular to one worker."""

    stage: list[Shard]
    tensor_rank: int
    invitation: Invitation | None  # to the stage's tensor group, if it has several ranks
    index_on_machine: int
    workers_on_machine: int


class Stage:
    def load(self, settings: StageSettings, seat: Seat) -> None:
        self._seat, self._shard = seat, seat.stage[seat.tensor_rank]
        self._group: Communicator | None = seat.invitation.accept() if seat.invitation else None
        threads = share_of_cores(usable_cores(), seat.index_on_machine, seat.workers_on_machine)
        torch.set_num_threads(threads)
        storage = Storage(
            getattr(torch, settings.weight_dtype),
            getattr(torch, settings.cache_dtype),
            settings.blocks,
        )
        ops = (
            ReferenceOps(storage, self._group)
            if settings.eager
            else NativeOps(storage, self._group, threads)
        )
        checkpoint, width = Checkpoint(settings.source.folder()), settings.spec.hidden_size
        model = Llama(ops, settings.spec, self._shard, checkpoint, settings.max_length)
        self._layers = ops.compile(model.forward, width, settings.max_step_tokens)
        if self._shard.is_last:
            self._logits = ops.compile(model.logits, width, settings.max_step_samples)
        if not settings.eager:
            torch.set_num_threads(1)  # its idle threads would spin on the kernels' cores

    def step(self, step: Step, rows: Tensor | None = None) -> Tensor | StepResult | None:
        """The rows for the next stage or, from the last stage's first rank, the samples."""
        try:
            rows = self._layers(step.chunks, rows)
            return self._sample(step, rows) if self._shard.is_last else rows
        except BaseException:
            if self._group is not None:
                self._group.abort()  # the other ranks are waiting for this one
            raise

    def _sample(self, step: Step, rows: Tensor) -> StepResult | None:
        ends = itertools.accumulate(len(chunk.tokens) for chunk in step.chunks)
        wanted = [
            (end - 1, c.draw, c.end) for end, c in zip(ends, step.chunks, strict=True) if c.draw
        ]
        if not wanted:
            return StepResult([])
        if len(wanted) < len(rows):
            rows = rows[[row for row, _, _ in wanted]]
        logits = self._gather(self._logits((), rows)).numpy()
        if self._seat.tensor_rank != 0:
            return None
        return StepResult(
            [
                sample(row, draw, position)
                for row, (_, draw, position) in zip(logits, wanted, strict=True)
            ]
        )

    def _gather(self, own: Tensor) -> Tensor:
        """Whole rows of logits on the first rank, so that its softmax is that of a lone rank."""
        if self._group is None:
            return own
        if self._seat.tensor_rank != 0:
            self._group.send(own, 0)
            return own
        parts = [own]
        for rank, shard in enumerate(self._seat.stage[1:], start=1):
            parts.append(torch.empty(len(own), len(shard.vocab)))
            self._group.recv(parts[-1].shape, own.dtype, rank, lambda *_: parts[-1])
        return torch.cat(parts, dim=1)
