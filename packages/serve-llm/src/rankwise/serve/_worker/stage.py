"""One worker: its shard of one pipeline stage."""

import os
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rankwise.comm import Communicator
from rankwise.comm.runtime.collectives import join
from rankwise.comm.runtime.platform import share_of_cores, usable_cores
from rankwise.serve._kernels.ops import Storage
from rankwise.serve._models.layers.decoder import Decoder
from rankwise.serve._models.loaders.safetensors import Checksums
from rankwise.serve._models.loaders.weights import Weights
from rankwise.serve._step import Chunk, SamplingMetadata, Step, StepResult
from rankwise.serve._worker.cards import require_triton
from rankwise.serve._worker.intake import Intake
from rankwise.serve._worker.processor import Cpu, Pending, Processor
from rankwise.serve._worker.sampling import Pick, Question, Score
from rankwise.serve._worker.settings import StageSettings, WorkerContext


class Worker:
    """Loads in pieces, so that the driver sees progress: `begin`, each `load_layer`, `finish`."""

    def begin(self, settings: StageSettings, seat: WorkerContext, blocks: int) -> None:
        self._settings, self._seat, self._shard = settings, seat, seat.stage[seat.tensor_rank]
        self._group: Communicator | None = join(seat.invitation) if seat.invitation else None
        storage = Storage(
            getattr(torch, settings.weight_dtype), getattr(torch, settings.cache_dtype), blocks
        )
        self._processor = self._open_processor(storage)
        self._weights = weights = Weights(settings.model, settings.dummy_weights)
        self._decoder = Decoder(
            self._processor.ops, settings.model.spec, self._shard, weights, settings.max_length
        )
        self.intake = Intake(
            weights, self._decoder.reloads, storage.weights, seat.workers_on_machine
        )

    def _open_processor(self, storage: Storage) -> Processor:
        settings, seat = self._settings, self._seat
        threads = settings.threads or share_of_cores(
            usable_cores(), seat.index_on_machine, seat.workers_on_machine
        )
        if settings.device == "cpu":
            return Cpu(settings, storage, self._group, threads)
        require_triton()
        # Triton reads this on import, and Ray's workers don't inherit the driver's.
        os.environ["TRITON_INTERPRET"] = str(int(settings.device == "interpreter"))
        from rankwise.serve._worker.gpu import Gpu

        torch.set_num_threads(threads)
        return Gpu(settings, seat, storage, self._group)

    def load_layer(self) -> None:
        self._decoder.load_layer()

    def finish(self, expected: Checksums | None = None) -> Checksums:
        """The checksums of what it read. A worker that replaces it is given them as `expected`."""
        checksums = self._weights.verify(expected)
        width, rows = self._settings.model.spec.hidden_size, self._settings.max_step_tokens
        self._layers = self._processor.compile_layers(self._decoder.forward, width, rows)
        if self._shard.is_last:
            logit_rows = self._settings.logit_rows
            self._logits = self._processor.ops.compile(self._decoder.logits, width, logit_rows)
        if self._settings.device != "cpu":
            self._warm_up()
        return checksums

    def _warm_up(self) -> None:
        """Has Triton compile every kernel now, and not for the first request."""
        draw, length = (
            SamplingMetadata(1.0, top_p=0.5, logprobs=1),
            min(2, self._settings.max_length),
        )
        chunks = [Chunk([0] * count, 0, [0], draw) for count in (length, 1)]
        rows = torch.zeros(length + 1, self._settings.model.spec.hidden_size)
        self.step(Step(chunks), None if self._shard.is_first else rows)

    def step(self, step: Step, rows: Tensor | None = None) -> Tensor | StepResult:
        """The rows for the next stage or, from the last stage, the samples."""
        try:
            with self._processor.stepping():
                rows = self._layers(step.chunks, rows)
                if not self._shard.is_last:
                    return rows
                pending = self._sample(step, rows)
            return StepResult([sample for read in pending for sample in read()])
        except BaseException:
            if self._group is not None:
                self._group.abort()  # the other ranks are waiting for this one
            raise

    def _sample(self, step: Step, rows: Tensor) -> list[Pending]:
        """Only the first rank has any."""
        wanted, pending, most = list(_wanted(step.chunks)), [], self._settings.logit_rows
        for first in range(0, len(wanted), most):
            indices, questions = zip(*wanted[first : first + most], strict=True)
            asked = rows if len(indices) == len(rows) else self._processor.select(rows, indices)
            logits = self._gather(self._logits((), asked))
            if self._seat.tensor_rank == 0:
                pending.append(self._processor.ask(logits, questions))
        return pending

    def _gather(self, own: Tensor) -> Tensor:
        """Whole rows of logits on the first rank, so that its softmax is that of a lone rank."""
        if self._group is None:
            return own
        if self._seat.tensor_rank != 0:
            self._group.send(own, 0)
            return own
        parts = [own]
        for rank, shard in enumerate(self._seat.stage[1:], start=1):
            parts.append(own.new_empty(len(own), len(shard.vocab)))
            self._group.recv(parts[-1].shape, own.dtype, rank, lambda *_: parts[-1])
        return torch.cat(parts, dim=1)


def _wanted(chunks: Sequence[Chunk]) -> Iterator[tuple[int, Question]]:
    """The rows whose logits are needed, each with what to make of them."""
    first = 0
    for chunk in chunks:
        if chunk.scoring:
            for row, token in enumerate(chunk.scoring.tokens, first):
                yield row, Score(token, chunk.scoring.likeliest)
        first += len(chunk.tokens)
        if chunk.draw:
            yield first - 1, Pick(chunk.draw, chunk.restraints, chunk.end)
