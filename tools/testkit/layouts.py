"""Whole rows of logits, from real ranks in any layout or from one rank in this process."""

import functools
import math
from dataclasses import replace
from unittest import mock

import torch

from rankwise.comm.runtime.rendezvous.server import RendezvousServer
from rankwise.comm.runtime.threads import gather
from rankwise.serve._config import EngineOptions
from rankwise.serve._engine.sizing import make_plan
from rankwise.serve._kernels.cpu import ops
from rankwise.serve._models.loaders.gguf import source_of
from rankwise.serve._models.loaders.model_info import read_model
from rankwise.serve._models.loaders.weights import Weights
from rankwise.serve._step import Chunk
from rankwise.serve._worker.settings import WorkerContext
from rankwise.serve._worker.worker import Worker


def checked_model(model):
    """As the frontend reads it."""
    info = read_model(source_of(str(model)), trust_remote_code=True)[0]
    Weights(info).check()
    return info


model_info = functools.cache(checked_model)


def loaded(settings, context):
    worker = Worker()
    worker.begin(settings, context, blocks=4)
    for _ in context.stage[context.tensor_rank].layers:
        worker.load_layer()
    worker.finish()
    return worker


def run_stage(settings, context, chunks, inputs, cpu=0):
    """`cpu` picks among this machine's instruction sets."""
    names = ops.instruction_sets()
    with mock.patch.object(ops, "instruction_sets", return_value=[names[cpu % len(names)]]):
        worker = loaded(settings, context)
    outputs = [worker._layers([chunk], x).clone() for chunk, x in zip(chunks, inputs, strict=True)]
    if not context.stage[0].is_last:
        return outputs
    pieces = torch.cat(outputs).split(40)
    return torch.cat([worker._gather(worker._logits((), rows)).clone() for rows in pieces])


def _chunks(spec, tokens, size):
    starts, is_long = range(0, len(tokens), size), len(tokens) > (spec.long_rope_after or math.inf)
    return [Chunk(tokens[at : at + size], at, [2, 0, 3, 1], is_long=is_long) for at in starts]


def logits(group, model, tokens, tp=1, pp=1, chunk=128, threads=1, mixes_cpus=False, **options):
    """The stages run one after another on the same workers, which spares starting new ones."""
    options = EngineOptions(tensor_parallel_size=tp, pipeline_parallel_size=pp, **options)
    plan = make_plan(options, model_info(model))
    chunks = _chunks(plan.settings.model.spec, tokens, chunk)
    settings = replace(plan.settings, threads=threads)
    server = RendezvousServer([worker.place for worker in group.workers])
    rows = [None] * len(chunks)
    for number, stage in enumerate(plan.stages):
        calls = []
        for worker, info in zip(group.workers, server.new_group(tp), strict=False):
            context = WorkerContext(stage, info.rank, info if tp > 1 else None, 0, 1)
            cpu = (number + info.rank) * mixes_cpus
            calls.append(worker.execute_async(run_stage, settings, context, chunks, rows, cpu))
        rows = gather(calls)[0]
    return rows


def lone_logits(model, tokens, chunk=128, **options):
    plan = make_plan(EngineOptions(max_model_len=128, **options), checked_model(model))
    context = WorkerContext(plan.stages[0], 0, None, 0, 1)
    chunks = _chunks(plan.settings.model.spec, tokens, chunk)
    threads = torch.get_num_threads()
    try:
        return run_stage(replace(plan.settings, threads=1), context, chunks, [None] * len(chunks))
    finally:
        torch.set_num_threads(threads)
