"""Whole rows of logits from real ranks: right by transformers, and the same on every layout."""

import functools
import itertools
from dataclasses import replace

import pytest
import torch

from rankwise import comm
from rankwise.comm.runtime.rendezvous.server import RendezvousServer
from rankwise.comm.runtime.threads import gather
from rankwise.serve._config import EngineOptions
from rankwise.serve._engine.sizing import make_plan
from rankwise.serve._models.loaders.model_info import read_model
from rankwise.serve._models.loaders.source import ModelSource
from rankwise.serve._step import Chunk
from rankwise.serve._worker.settings import WorkerContext
from rankwise.serve._worker.worker import Worker
from testkit.models import (
    DISTILGPT2,
    FAMILIES,
    SMOL,
    random_tokens,
    reference_logits,
    tiny_checkpoint,
)

TOKENS = random_tokens(100)
PROSE = (
    "The river rises in the hills north of the town and runs south for forty miles before it "
    "meets the sea. In 1871 a stone bridge was built across it, which still carries the main road."
)


@pytest.fixture(scope="module")
def group():
    with comm.WorkerGroup(4, launcher="mp") as workers:
        yield workers


@functools.cache
def model_info(model):
    return read_model(ModelSource(str(model)), trust_remote_code=True)[0]


def run_stage(settings, context, chunks, inputs):
    worker, shard = Worker(), context.stage[context.tensor_rank]
    worker.begin(settings, context, blocks=4)
    for _ in shard.layers:
        worker.load_layer()
    worker.finish()
    outputs = [worker._layers([chunk], x).clone() for chunk, x in zip(chunks, inputs, strict=True)]
    if not shard.is_last:
        return outputs
    pieces = torch.cat(outputs).split(40)
    return torch.cat([worker._gather(worker._logits((), rows)).clone() for rows in pieces])


def logits(group, model, tokens, tp=1, pp=1, chunk=128, threads=1, **options):
    """The stages run one after another on the same workers, which spares starting new ones."""
    options = EngineOptions(tensor_parallel_size=tp, pipeline_parallel_size=pp, **options)
    plan = make_plan(options, model_info(model))
    settings = replace(plan.settings, threads=threads)
    starts = range(0, len(tokens), chunk)
    chunks = [Chunk(tokens[start : start + chunk], start, [2, 0, 3, 1]) for start in starts]
    server = RendezvousServer([worker.place for worker in group.workers])
    rows = [None] * len(chunks)
    for stage in plan.stages:
        contexts = [
            WorkerContext(stage, i.rank, i if tp > 1 else None, 0, 1) for i in server.new_group(tp)
        ]
        calls = zip(group.workers, contexts, strict=False)
        rows = gather([w.execute_async(run_stage, settings, s, chunks, rows) for w, s in calls])[0]
    return rows


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers_at_every_tensor_size(group, family, eager):
    model = tiny_checkpoint(family)
    expected = reference_logits(model, TOKENS)
    for tp in (1, 2, 3, 4):
        found = logits(group, model, TOKENS, tp, chunk=45, enforce_eager=eager)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "dtype",
    ["float16", *(pytest.param(d, marks=pytest.mark.heavy) for d in ("bfloat16", "float32"))],
)
def test_logits_have_the_same_bits_on_every_layout(group, family, dtype):
    model = tiny_checkpoint(family)
    expected = logits(group, model, TOKENS, dtype=dtype)
    chunks, threads = itertools.cycle([1, 7, 32, 33, 128]), itertools.cycle([2, 1, 3, 1, 1, 5, 1])
    for layout in itertools.product((1, 2, 3, 4), (1, 2, 3)):
        found = logits(group, model, TOKENS, *layout, next(chunks), next(threads), dtype=dtype)
        assert torch.equal(found, expected), layout


def assert_as_accurate_as_transformers(group, model, tokens, dtype):
    exact = reference_logits(model, tokens)
    theirs = (reference_logits(model, tokens, getattr(torch, dtype)) - exact).abs()
    ours = (logits(group, model, tokens, tp=2, dtype=dtype) - exact).abs()
    assert ours.mean() <= theirs.mean()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_16_bit_storage_loses_no_more_than_it_does_in_transformers(group, family, dtype):
    assert_as_accurate_as_transformers(group, tiny_checkpoint(family), TOKENS, dtype)


def tokens_of_prose(model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model).encode(PROSE)


@pytest.mark.parametrize("model", [SMOL, DISTILGPT2])
def test_real_models_match_transformers(group, model):
    tokens = tokens_of_prose(model)
    found = logits(group, model, tokens, tp=4, dtype="float32")
    torch.testing.assert_close(found, reference_logits(model, tokens), atol=1e-3, rtol=0)


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("model", [SMOL, DISTILGPT2])
def test_real_models_lose_no_more_in_16_bits_than_in_transformers(group, model, dtype):
    assert_as_accurate_as_transformers(group, model, tokens_of_prose(model), dtype)


def test_a_real_models_logits_have_the_same_bits_on_every_tensor_size(group):
    tokens = tokens_of_prose(SMOL)
    expected = logits(group, SMOL, tokens, threads=2)
    for tp, pp, chunk in [(2, 3, 1), (3, 2, 5), (4, 1, 33)]:
        assert torch.equal(logits(group, SMOL, tokens, tp, pp, chunk), expected)


def test_dummy_weights_make_the_same_model_on_every_layout(group):
    model = tiny_checkpoint("qwen3")
    made_up = logits(group, model, TOKENS, load_format="dummy")
    assert torch.equal(logits(group, model, TOKENS, 3, 2, load_format="dummy"), made_up)
    assert not torch.equal(logits(group, model, TOKENS), made_up)
