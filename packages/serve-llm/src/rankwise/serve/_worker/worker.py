"""One worker: its shard of one pipeline stage."""

import os
import time
from dataclasses import replace

import torch
from torch import Tensor

from rankwise.comm import Communicator
from rankwise.comm.runtime.collectives import join
from rankwise.comm.runtime.platform import share_of_cores, usable_cores
from rankwise.serve._kernels.ops import Storage
from rankwise.serve._models.layers.decoder import Decoder
from rankwise.serve._models.loaders.checkpoint import Checksums
from rankwise.serve._models.loaders.quantizer import Quantizer
from rankwise.serve._models.loaders.weights import Weights
from rankwise.serve._models.sharding import ModelShard
from rankwise.serve._step import Chunk, Sample, SamplingMetadata, Step, StepResult, trial_chunk
from rankwise.serve._step_delta import StepDecoder, StepDelta, StepEncoder
from rankwise.serve._weight_update.receiver import WeightReceiver
from rankwise.serve._worker.drafting import propose
from rankwise.serve._worker.gpu_checks import require_triton
from rankwise.serve._worker.logits_tasks import logits_tasks
from rankwise.serve._worker.model_runner import CpuModelRunner, ModelRunner, PendingSamples
from rankwise.serve._worker.pooling import pooled_sums
from rankwise.serve._worker.settings import WorkerContext, WorkerSettings


class Worker:
    """Loads in pieces, so that the driver sees progress: `begin`, each `load_layer`, `finish`."""

    def begin(
        self, settings: WorkerSettings, context: WorkerContext, blocks: int, window_blocks: int = 0
    ) -> None:
        self._settings, self._context = settings, context
        self._shard = context.stage[context.tensor_rank]
        self._steps = StepDecoder()
        self._draft: Worker | None = None
        self._group: Communicator | None = join(context.rendezvous) if context.rendezvous else None
        dtypes = getattr(torch, settings.weight_dtype), getattr(torch, settings.cache_dtype)
        adapters = settings.adapter_slots, settings.adapter_rank
        storage = Storage(*dtypes, blocks, settings.keeps_floats, window_blocks, *adapters)
        self._runner = self._make_runner(storage)
        quantizer = None
        if settings.quantize_to:
            dtype = torch.float32 if storage.keeps_floats else storage.weights
            quantizer = Quantizer(settings.quantize_to, dtype)
        self._weights = weights = Weights(settings.model, settings.dummy_weights, quantizer)
        self._decoder = Decoder(
            self._runner.ops, settings.model.spec, self._shard, weights, settings.max_length
        )
        self.weight_receiver = WeightReceiver(
            weights, self._decoder.reloads, storage.weights, context.workers_on_machine
        )

    def _make_runner(self, storage: Storage) -> ModelRunner:
        settings, context = self._settings, self._context
        threads = settings.threads or share_of_cores(
            usable_cores(), context.index_on_machine, context.workers_on_machine
        )
        if settings.device == "cpu":
            return CpuModelRunner(settings, storage, self._group, threads)
        require_triton()
        # Triton reads this on import, and Ray's workers don't inherit the driver's.
        os.environ["TRITON_INTERPRET"] = str(int(settings.device == "interpreter"))
        from rankwise.serve._worker.gpu_model_runner import GpuModelRunner

        torch.set_num_threads(threads)
        return GpuModelRunner(settings, context, storage, self._group)

    def load_layer(self) -> None:
        self._decoder.load_layer()

    def finish(self, expected: Checksums | None = None) -> Checksums:
        """Returns checksums of the weights read. A restarted worker gets them as `expected`."""
        checksums = self._weights.verify(expected)
        width, rows = self._settings.model.spec.hidden_size, self._settings.max_step_tokens
        self._layers = self._runner.compile_layers(self._decoder.forward, width, rows)
        if self._shard.is_last:
            logit_rows = self._settings.logit_rows
            self._hidden = self._runner.ops.compile(self._decoder.hidden_states, width, logit_rows)
            if self._settings.model.spec.has_head:
                self._logits = self._runner.ops.compile(self._decoder.logits, width, logit_rows)
        if self._settings.device != "cpu":
            self._warm_up()
        return checksums

    def load_draft(self, settings: WorkerSettings, shard: ModelShard, blocks: int) -> None:
        """The draft model is a worker within this one, with the same cores or GPU."""
        self._draft = Worker()
        context = replace(self._context, stage=[shard], tensor_rank=0, rendezvous=None)
        self._draft.begin(replace(settings, threads=self._settings.threads), context, blocks)
        for _ in shard.layers:
            self._draft.load_layer()
        self._draft.finish()

    def _warm_up(self) -> None:
        """Has Triton compile every kernel now, and not for the first request."""
        sampling = SamplingMetadata(1.0, top_p=0.5, logprobs=1)
        length = min(2, self._settings.max_length)
        has_head = self._settings.model.spec.has_head
        chunks = [trial_chunk(count, sampling if has_head else None) for count in (length, 1)]
        rows = torch.zeros(length + 1, self._settings.model.spec.hidden_size)
        self.step(StepEncoder().encode(Step(chunks)), None if self._shard.is_first else rows)
        self._steps = StepDecoder()  # the engine's steps begin at 0

    def step(self, delta: StepDelta, rows: Tensor | None = None) -> Tensor | StepResult:
        try:
            return self.compute(self._steps.decode(delta), rows)
        except BaseException:
            if self._group is not None:
                self._group.abort()  # the other ranks are waiting for this one
            raise

    def compute(self, step: Step, rows: Tensor | None = None) -> Tensor | StepResult:
        """The rows for the next stage or, from the last stage, the samples."""
        began = time.perf_counter()
        with self._runner.stepping():
            for slot, adapter in step.adapters.items():
                self._decoder.adapters.write(slot, adapter)
            rows = self._layers(step.chunks, rows)
            if not self._shard.is_last:
                return rows
            pending, sums = self._sample(step, rows), self._pool(step, rows)
        samples = [sample for read in pending for sample in read()]
        pooled = [total.cpu().numpy().tobytes() for total in sums]
        result = StepResult(samples, pooled, time.perf_counter() - began)
        if self._draft is not None:
            vocab_size = self._draft._settings.model.spec.vocab_size
            result.proposals = propose(self._draft._samples_of, vocab_size, step.chunks, samples)
            result.draft_seconds = time.perf_counter() - began - result.seconds
        return result

    def _samples_of(self, chunks: list[Chunk]) -> list[Sample]:
        result = self.compute(Step(chunks))
        assert isinstance(result, StepResult)
        return result.samples

    def _sample(self, step: Step, rows: Tensor) -> list[PendingSamples]:
        """Only the tensor group's first rank samples; the others return an empty list."""
        wanted, pending, most = list(logits_tasks(step.chunks)), [], self._settings.logit_rows
        for first in range(0, len(wanted), most):
            indices, tasks = zip(*wanted[first : first + most], strict=True)
            asked = rows if len(indices) == len(rows) else self._runner.select(rows, indices)
            logits = self._gather(self._logits((), asked))
            if self._context.tensor_rank == 0:
                pending.append(self._runner.sample(logits, tasks))
        return pending

    def _pool(self, step: Step, rows: Tensor) -> list[Tensor]:
        if self._context.tensor_rank != 0:
            return []
        return list(pooled_sums(step.chunks, rows, self._hidden, self._settings.logit_rows))

    def _gather(self, own: Tensor) -> Tensor:
        """Gathers whole rows of logits on the first rank, so its softmax equals a lone rank's."""
        if self._group is None:
            return own
        if self._context.tensor_rank != 0:
            self._group.send(own, 0)
            return own
        parts = [own]
        for rank, shard in enumerate(self._context.stage[1:], start=1):
            parts.append(own.new_empty(len(own), len(shard.vocab)))
            self._group.recv(parts[-1].shape, own.dtype, rank, lambda *_: parts[-1])
        return torch.cat(parts, dim=1)
