"""Steps that travel as differences. `test_scheduler.py` sends a real scheduler's this way too."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from rankwise.comm import RankwiseError
from rankwise.comm.runtime.channels import decode, encode
from rankwise.serve import LLM, SamplingParams
from rankwise.serve._engine.kv_cache import PoolShape
from rankwise.serve._engine.protocol import EngineRequest
from rankwise.serve._engine.scheduler import Scheduler, SchedulerLimits
from rankwise.serve._engine.sequence import Sequence
from rankwise.serve._step import (
    Chunk,
    LogitsConstraints,
    Sample,
    SamplingMetadata,
    Scoring,
    Step,
    StepResult,
)
from rankwise.serve._step_delta import StepDecoder, StepEncoder
from testkit.models import tiny_checkpoint


def plain(chunk):
    return replace(chunk, blocks=list(chunk.blocks), window_blocks=list(chunk.window_blocks or []))


class ChangingSequence:
    """Its lists grow in place, or give way to copies, parts of them and others."""

    def __init__(self, id, rng):
        self.id, self.rng, self.lists = id, rng, [[] for _ in range(5)]

    def changed(self, items):
        rng = self.rng
        if rng.random() < 0.3:
            items = rng.choice([items[:], items[: rng.randrange(4)], items[::-1]])
        items += rng.choices(range(3), k=rng.randrange(3))
        return items

    def next_chunk(self):
        pick = self.rng.choice
        blocks, window_blocks, *penalised = self.lists = list(map(self.changed, self.lists))
        chunk = Chunk([pick(range(9))] * pick([1, 3]), pick(range(99)), blocks, sequence=self.id)
        chunk.window_blocks, chunk.scoring = (
            pick([None, window_blocks]),
            pick([None, Scoring([4], 1)]),
        )
        chunk.adapter, chunk.is_long, chunk.pooled_rows = (
            pick([None, 0]),
            pick([True, False]),
            pick([0, 2]),
        )
        chunk.sampling = pick([None, SamplingMetadata(), SamplingMetadata(logit_bias={3: 0.5})])
        constraints = LogitsConstraints(*penalised, pick([None, b"\0", b"\7"]))
        if chunk.sampling and constraints != LogitsConstraints():
            chunk.constraints = pick([None, constraints, constraints])
        return chunk


@settings(max_examples=200)
@given(st.integers(0, 2**32))
def test_each_stage_rebuilds_the_very_step_or_refuses_and_holds_only_open_sequences(seed):
    rng, encoder, stages = random.Random(seed), StepEncoder(), [StepDecoder(), StepDecoder()]
    sequences = [ChangingSequence(id, rng) for id in range(4)]
    sent, has_missed = set(), False
    for _ in range(40):
        if rng.random() < 0.2:  # its id is used again
            encoder.forget(id := rng.randrange(4))
            sequences[id] = ChangingSequence(id, rng)
            sent.discard(id)
        if has_missed and rng.random() < 0.5:
            encoder, sent, has_missed = StepEncoder(), set(), False
        chunks = [each.next_chunk() for each in rng.sample(sequences, rng.randint(1, 4))]
        sent.update(chunk.sequence for chunk in chunks)
        delta = encoder.encode(Step(chunks))
        reached = stages
        if has_missed:
            with pytest.raises(RankwiseError, match="failed before this worker"):
                stages[1].decode(delta)
        if has_missed or (delta.number and rng.random() < 0.1):  # the first stage fails
            reached, has_missed = stages[:1], True
        for stage in reached:
            step = stage.decode(decode(encode(delta)))
            assert list(map(plain, step.chunks)) == list(map(plain, chunks))
            assert set(stage.held) == sent


@pytest.mark.parametrize("length", [10, 100_000])
def test_a_decoded_token_takes_a_few_dozen_bytes_however_long_its_sequence_is(length):
    pools, count = [PoolShape(30_000), PoolShape(30_000, window=4096)], 8
    scheduler, encoder = (
        Scheduler(SchedulerLimits(pools, 8192, count, 1, True, True)),
        StepEncoder(),
    )
    biases = dict.fromkeys(range(300), 1.0)
    sampling = SamplingMetadata(0.7, repetition_penalty=1.1, presence_penalty=1, logit_bias=biases)
    prompt, sizes = random.Random(0).choices(range(100_000), k=length), []
    for id in range(count):
        request = EngineRequest(10**6 + id, prompt, sampling, length + 100, length + 50)
        request.allowed, request.bad_words = b"\xff" * 12_500, [[each] for each in range(500)]
        scheduler.add(Sequence(request))
    token = 100_000
    while batch := scheduler.schedule():
        size = len(encode(encoder.encode(Step(list(batch.values()))))[0])
        if len(batch) == count and all(chunk.start >= length for chunk in batch.values()):
            sizes.append(size)
        token += 1
        samples = [Sample(token) for chunk in batch.values() if chunk.sampling]
        scheduler.complete(batch, StepResult(samples))
    assert len(sizes) > 90
    assert max(sizes) < 64 * (count + 1)


def test_a_worker_forgets_the_requests_that_have_ended():
    with LLM(tiny_checkpoint("llama"), device="cpu") as llm:
        for count in (5, 1):
            llm.generate(["a"] * count, SamplingParams(max_tokens=3), use_tqdm=False)
        (worker,) = llm._service.engine_client.engine.executor._handles
        assert worker.execute(lambda worker: len(worker._steps.held)) == 1
