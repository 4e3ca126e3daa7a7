"""One worker: its shard of one pipeline stage."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rankwise.comm import Communicator
from rankwise.comm._collectives.meeting import Invitation
from rankwise.comm._cores import share_of_cores, usable_cores
from rankwise.serve._kernels.native import NativeOps
from rankwise.serve._kernels.ops import Ops, Storage
from rankwise.serve._kernels.reference import ReferenceOps
from rankwise.serve._models.decoder import Decoder
from rankwise.serve._models.model import Model
from rankwise.serve._models.sharding import Shard
from rankwise.serve._models.weights import Weights
from rankwise.serve._step import Chunk, Sample, Step, StepResult
from rankwise.serve._worker.intake import Intake
from rankwise.serve._worker.sampling import Floats, sample, score

# Rows of logits that exist at a time. Each is as wide as the vocabulary.
_LOGIT_ROWS = 48


@dataclass(frozen=True)
class StageSettings:
    """What all workers share."""

    model: Model
    weight_dtype: str
    cache_dtype: str
    max_length: int
    max_step_tokens: int
    eager: bool
    dummy_weights: bool
    threads: int | None  # None: a share of the machine's cores


@dataclass(frozen=True)
class Seat:
    """What is particular to one worker."""

    stage: list[Shard]
    tensor_rank: int
    invitation: Invitation | None  # to the stage's tensor group, if it has several ranks
    index_on_machine: int
    workers_on_machine: int


class Stage:
    """Loads in pieces, so that the driver sees progress: `begin`, each `load_layer`, `finish`."""

    def begin(self, settings: StageSettings, seat: Seat, blocks: int) -> None:
        self._settings, self._seat, self._shard = settings, seat, seat.stage[seat.tensor_rank]
        self._group: Communicator | None = seat.invitation.accept() if seat.invitation else None
        threads = settings.threads or share_of_cores(
            usable_cores(), seat.index_on_machine, seat.workers_on_machine
        )
        # Beside the native kernels, torch's idle threads would spin on their cores.
        torch.set_num_threads(threads if settings.eager else 1)
        storage = Storage(
            getattr(torch, settings.weight_dtype), getattr(torch, settings.cache_dtype), blocks
        )
        self._ops: Ops = (
            ReferenceOps(storage, self._group)
            if settings.eager
            else NativeOps(storage, self._group, threads)
        )
        weights = Weights(settings.model, settings.dummy_weights)
        self._decoder = Decoder(
            self._ops, settings.model.spec, self._shard, weights, settings.max_length
        )
        self.intake = Intake(
            weights, self._decoder.reloads, storage.weights, seat.workers_on_machine
        )

    def load_layer(self) -> None:
        self._decoder.load_layer()

    def finish(self) -> None:
        width, rows = self._settings.model.spec.hidden_size, self._settings.max_step_tokens
        self._layers = self._ops.compile(self._decoder.forward, width, rows)
        if self._shard.is_last:
            self._logits = self._ops.compile(self._decoder.logits, width, _LOGIT_ROWS)

    def step(self, step: Step, rows: Tensor | None = None) -> Tensor | StepResult | None:
        """The rows for the next stage or, from the last stage, the samples."""
        try:
            rows = self._layers(step.chunks, rows)
            return self._sample(step, rows) if self._shard.is_last else rows
        except BaseException:
            if self._group is not None:
                self._group.abort()  # the other ranks are waiting for this one
            raise

    def _sample(self, step: Step, rows: Tensor) -> StepResult:
        """Only the first rank's result has any."""
        wanted, samples = list(_wanted(step.chunks)), []
        for first in range(0, len(wanted), _LOGIT_ROWS):
            indices, readers = zip(*wanted[first : first + _LOGIT_ROWS], strict=True)
            own = self._logits((), rows if len(indices) == len(rows) else rows[list(indices)])
            logits = self._gather(own)
            if self._seat.tensor_rank == 0:
                samples += [read(row) for read, row in zip(readers, logits.numpy(), strict=True)]
        return StepResult(samples)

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


def _wanted(chunks: Sequence[Chunk]) -> Iterator[tuple[int, Callable[[Floats], Sample]]]:
    """The rows whose logits are needed, each with what to make of them."""
    first = 0
    for chunk in chunks:
        if chunk.scoring:
            for row, token in enumerate(chunk.scoring.tokens, first):
                yield row, partial(score, token=token, count=chunk.scoring.likeliest)
        first += len(chunk.tokens)
        if chunk.draw:
            pick = partial(sample, draw=chunk.draw, restraints=chunk.restraints, position=chunk.end)
            yield first - 1, pick
