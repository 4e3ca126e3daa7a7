"""The scheduler against a model of the workers: a cache that remembers what each slot holds."""

import zlib
from collections import Counter, deque

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise.comm.runtime.channels import decode, encode
from rankwise.serve._engine.adapter_cache import AdapterCache
from rankwise.serve._engine.kv_cache import PoolShape, most_window_blocks
from rankwise.serve._engine.protocol import EngineRequest
from rankwise.serve._engine.scheduler import Scheduler, SchedulerLimits
from rankwise.serve._engine.sequence import Sequence
from rankwise.serve._engine.speculation.costs import CostModel
from rankwise.serve._engine.speculation.draft_model import DraftCache
from rankwise.serve._engine.speculation.speculator import Speculator
from rankwise.serve._speculative_config import SpeculativeConfig
from rankwise.serve._step import BLOCK_TOKENS, Sample, SamplingMetadata, Step, StepResult
from rankwise.serve._step_delta import StepDecoder, StepEncoder
from rankwise.serve._worker.drafting import propose
from rankwise.serve._worker.logits_tasks import logits_tasks
from rankwise.serve._worker.sampling import ScoreTask

CONTEXT = 5 * BLOCK_TOKENS
ADAPTERS = (1, 2, 3)


def fingerprint(tokens):
    return zlib.crc32(bytes(tokens))


def continuation(request):
    tokens = list(request.prompt)
    while len(tokens) < request.max_length:
        tokens.append(fingerprint(tokens) % 2)
    return tokens[len(request.prompt) :]


def hidden_state(tokens):
    return fingerprint(tokens) % 1000


def speculator(method, count=5, adaptive=False, blocks=64, length=CONTEXT):
    config = SpeculativeConfig(method=method, num_speculative_tokens=count, adaptive=adaptive)
    cache = DraftCache(blocks, length, True) if method == "draft_model" else None
    return Speculator(config, 2, CostModel(6), cache)


class Simulation:
    def __init__(self, limits, speculator=None):
        self.limits, self.scheduler = limits, Scheduler(limits, speculator)
        self.draft_slots, self.draft_cache = {}, speculator and speculator._draft_cache
        self.adapters = AdapterCache(limits.adapters)
        self.adapters.weights = {each: {"id": each} for each in ADAPTERS}
        self.slots, self.adapter_slots, self.under_way = {}, {}, deque()
        self.sequences, self.updates, self.cancelled = [], {}, set()
        self.encoder, self.decoder = StepEncoder(), StepDecoder()

    def add(self, prompt, count, kind=None, adapter=None):
        length = min(len(prompt) + count, CONTEXT)
        request = EngineRequest(
            len(self.sequences),
            prompt,
            SamplingMetadata(repetition_penalty=1.1, frequency_penalty=0.1),
            length,
            prompt_logprobs=0 if kind == "scores" else None,
            pooling=kind if kind in ("last", "mean") else None,
            adapter=adapter if self.limits.adapters else None,
        )
        self.sequences.append(Sequence(request))
        self.updates[request.id] = []
        self.scheduler.add(self.sequences[-1])

    def cancel(self, index):
        if self.sequences:
            self.cancelled.add(index % len(self.sequences))
            self.scheduler.remove(self.sequences[index % len(self.sequences)])

    def crash(self):
        self.slots, self.adapter_slots, self.under_way = {}, {}, deque()
        self.encoder, self.draft_slots = StepEncoder(), {}
        self.scheduler.reset()
        self.adapters.forget_slots()

    def step(self):
        while len(self.under_way) < self.limits.stages and (batch := self.scheduler.schedule()):
            assert sum(len(chunk.tokens) for chunk in batch.values()) <= self.limits.step_tokens
            self.adapter_slots |= self.adapters.assign(batch, self.scheduler.running_adapters())
            assert len(self.adapter_slots) <= self.limits.adapters
            received = self.send(batch)
            # As in the kernels, all of a step is written before any of it is read.
            for use in (self.slots.__setitem__, self.check_slot):
                for sequence, chunk in received.items():
                    self.visit(sequence, chunk, use)
            samples = [sample for pair in received.items() for sample in self.sample(*pair)]
            pooled = [self.pool(s, chunk) for s, chunk in received.items() if chunk.pooled_rows]
            proposals = propose(self.draft, 2, list(received.values()), samples)
            self.under_way.append((batch, StepResult(samples, pooled, 1.0, proposals, 0.1)))
        if self.under_way:
            for update in self.scheduler.complete(*self.under_way.popleft()):
                self.updates[update.id].append(update)

    def send(self, batch):
        """The chunks as a worker rebuilds them."""
        over = {sequence.request.id for sequence in self.sequences if sequence.is_over}
        for each in over:
            self.encoder.forget(each)
        frames = encode(self.encoder.encode(Step(list(batch.values()))))
        step = self.decoder.decode(decode(frames))
        assert over.isdisjoint(self.decoder.held)
        return dict(zip(batch, step.chunks, strict=True))

    def check_slot(self, place, content):
        assert self.slots[place] == content

    def visit(self, sequence, chunk, use):
        """A slot holds all that its key depends on, so a wrongly shared block shows."""
        adapter = None if chunk.adapter is None else self.adapter_slots[chunk.adapter]["id"]
        is_long = len(sequence.tokens) > (self.limits.long_rope_after or CONTEXT)
        assert (adapter, chunk.is_long) == (sequence.request.adapter, is_long)
        tokens, tables = bytes(sequence.tokens + chunk.draft), (chunk.blocks, chunk.window_blocks)
        assert bytes(chunk.tokens) == tokens[chunk.start : chunk.end]
        assert is_long == (len(tokens) > (self.limits.long_rope_after or CONTEXT))
        assert len(tokens) < sequence.request.max_length
        for pool, (shape, table) in enumerate(zip(self.limits.pools, tables, strict=False)):
            first_seen = max(0, chunk.start + 1 - (shape.window or CONTEXT))
            for at in range(first_seen if use == self.check_slot else chunk.start, chunk.end):
                place = pool, table[at // BLOCK_TOKENS], at % BLOCK_TOKENS
                use(place, (tokens[: at + 1], adapter, is_long))

    def sample(self, sequence, chunk):
        for row, task in logits_tasks([chunk]):
            seen = (sequence.tokens + chunk.draft)[: chunk.start + row + 1]
            if isinstance(task, ScoreTask):
                yield Sample(task.token, [(task.token, 0.0, fingerprint(seen))])
                continue
            assert (task.sampling, task.position) == (sequence.request.sampling, len(seen))
            assert set(task.constraints.repeated) == set(seen)
            assert task.constraints.generated == seen[len(sequence.request.prompt) :]
            yield Sample(fingerprint(seen) % 2)

    def draft(self, chunks):
        """A draft model that is right three times in four, if its cache holds what it should."""
        assert sum(len(chunk.tokens) for chunk in chunks) <= self.limits.step_tokens

        def place(chunk, at):
            assert at < self.draft_cache.max_length
            return chunk.blocks[at // BLOCK_TOKENS], at % BLOCK_TOKENS

        for chunk in chunks:
            for at, token in enumerate(chunk.tokens, chunk.start):
                self.draft_slots[place(chunk, at)] = token
        samples = []
        for chunk in (each for each in chunks if each.sampling):
            seen = [self.draft_slots[place(chunk, at)] for at in range(chunk.end)]
            generated = chunk.constraints.generated
            prompts = [sequence.request.prompt for sequence in self.sequences]
            assert any(seen == prompt + generated for prompt in prompts)
            token = (fingerprint(seen) + (fingerprint(seen) % 8 >= 6)) % 2
            samples.append(Sample(token, [(token, -0.1, 1)]))
        return samples

    def pool(self, sequence, chunk):
        ends = range(chunk.end, chunk.end - chunk.pooled_rows, -1)
        return np.float64(sum(hidden_state(sequence.tokens[:end]) for end in ends)).tobytes()

    def check_blocks(self):
        running = self.scheduler.running
        assert len(running) <= self.limits.sequences
        for index, pool in enumerate(self.scheduler.cache.pools):
            held = [sequence.tables[index].held for sequence in running]
            assert pool.ref_counts == Counter(block for own in held for block in own)
            everything = [*pool.ref_counts, *pool._empty, *pool._evictable]
            assert sorted(everything) == list(range(pool.count))
            window = self.limits.pools[index].window or CONTEXT
            most = most_window_blocks(window, self.limits.step_tokens, CONTEXT)
            assert max(map(len, held), default=0) <= most
            for sequence in running:  # a block that is still to be written has one holder
                unwritten = sequence.tables[index].blocks[sequence.scheduled // BLOCK_TOKENS :]
                assert all(pool.ref_counts[block] == 1 for block in unwritten)

    def run_dry(self):
        for _ in range(2 * CONTEXT * (len(self.sequences) + 1) * self.limits.stages):
            self.step()
            if all(sequence.is_over for sequence in self.sequences):
                return
        raise AssertionError("a sequence starves")


@st.composite
def limits(draw):
    chunked = draw(st.booleans())
    step_tokens = draw(st.integers(1, 200) | st.integers(1, 20) if chunked else st.just(CONTEXT))
    window = draw(st.sampled_from([1, 2, 21, 32, 33, 34, 70]))
    least = most_window_blocks(window, step_tokens, CONTEXT)
    full = PoolShape(draw(st.integers(5, 12)))
    sliding = PoolShape(draw(st.integers(least, 12)), window)
    return SchedulerLimits(
        pools=draw(st.sampled_from([[full], [sliding], [full, sliding]])),
        adapters=draw(st.integers(0, 2)),
        long_rope_after=draw(st.sampled_from([None, 33, 64])),
        step_tokens=step_tokens,
        sequences=draw(st.integers(1, 6)),
        stages=draw(st.integers(1, 4)),
        chunked=chunked,
        caches_prefixes=draw(st.booleans()),
    )


# Long runs of one token make common prefixes, and equal blocks after different ones.
runs = st.tuples(st.integers(0, 1), st.sampled_from([1, 2, 31, 32, 33, 64]))
prompts = st.lists(runs, min_size=1, max_size=4).map(
    lambda parts: [token for token, count in parts for _ in range(count)][: CONTEXT - 1]
)
kinds = st.sampled_from([None, None, "scores", "last", "mean"])
adapters = st.sampled_from([None, *ADAPTERS])
additions = st.tuples(st.just("add"), prompts, st.integers(1, 70), kinds, adapters)
events = st.one_of(
    additions,
    st.tuples(st.just("step")),
    st.tuples(st.just("cancel"), st.integers(0, 9)),
    st.tuples(st.just("crash")),
)


speculators = st.none() | st.builds(
    speculator,
    st.sampled_from(["ngram", "draft_model"]),
    st.sampled_from([1, 3, 40]),
    st.booleans(),
    st.integers(2, 12),
    st.sampled_from([70, CONTEXT]),
)


@settings(max_examples=200)
@given(
    limits(),
    speculators,
    st.lists(additions, min_size=2, max_size=5),
    st.lists(events, max_size=20),
)
def test_no_block_leaks_or_is_held_twice_and_every_request_gets_its_tokens(
    limits, speculator, first, later
):
    simulation = Simulation(limits, speculator)
    for name, *arguments in first + later:
        for _ in range(5 if name == "step" else 1):
            getattr(simulation, name)(*arguments)
            simulation.check_blocks()
    simulation.run_dry()
    simulation.check_blocks()
    assert simulation.scheduler.cache.usage == 0
    assert not simulation.draft_cache or simulation.draft_cache.manager.usage == 0
    for request in (
        s.request for s in simulation.sequences if s.request.id not in simulation.cancelled
    ):
        updates = simulation.updates[request.id]
        if request.pooling:
            ends = range(1, len(request.prompt) + 1)[-1 if request.pooling == "last" else 0 :]
            mean = np.mean([hidden_state(request.prompt[:end]) for end in ends])
            assert [update.embedding for update in updates] == [np.float32(mean).tobytes()]
            continue
        assert [update.token for update in updates] == continuation(request)
        if request.prompt_logprobs is not None:
            assert updates[0].prompt_logprobs == [
                [(request.prompt[end], 0.0, fingerprint(request.prompt[:end]))]
                for end in range(1, len(request.prompt))
            ]


@settings(max_examples=40)
@given(limits(), prompts)
def test_a_job_does_not_starve_behind_an_endless_stream_of_small_ones(limits, prompt):
    simulation = Simulation(limits)
    simulation.add([1], 20)
    simulation.add(prompt, 10, adapter=2)
    for _ in range(2 * CONTEXT * limits.stages):
        if len(simulation.scheduler.waiting) < 8:
            simulation.add([0, 1], 3, adapter=1)
        simulation.step()
        if simulation.sequences[1].is_over:
            break
    assert simulation.sequences[1].is_over


def roomy(**changes):
    fields = {"pools": [PoolShape(64)], "step_tokens": 512, "sequences": 16, "stages": 1}
    return Simulation(
        SchedulerLimits(**fields | {"chunked": True, "caches_prefixes": True} | changes)
    )


def test_every_stage_gets_a_step():
    simulation = roomy(stages=3)
    for index in range(6):
        simulation.add([index] * 40, 20)
    for _ in range(10):
        simulation.step()
        assert len(simulation.under_way) == 2  # and the third has just been collected


def test_choices_of_one_prompt_share_it_from_the_first_step():
    simulation = roomy()
    for _ in range(4):
        simulation.add([1] * 100, 5)
    assert [len(chunk.tokens) for chunk in simulation.scheduler.schedule().values()] == [
        100,
        4,
        4,
        4,
    ]


def test_a_full_cache_preempts_the_youngest():
    simulation = roomy(pools=[PoolShape(5)])
    simulation.add([0] * 30, 120)
    simulation.add([1] * 30, 120)
    while not simulation.scheduler.stats().preemptions:
        simulation.step()
    assert list(simulation.scheduler.waiting) == simulation.sequences[1:]


@pytest.mark.parametrize(("blocks", "guesses"), [(4, [1, 1]), (5, [33, 1]), (8, [40, 40])])
def test_guesses_leave_a_block_for_each_running_sequence(blocks, guesses):
    limits = roomy(pools=[PoolShape(blocks)]).limits
    scheduler = Scheduler(limits, speculator("ngram", count=40))
    for token in range(2):
        scheduler.add(Sequence(EngineRequest(token, [token] * 30, SamplingMetadata(), CONTEXT)))
    scheduler.complete(scheduler.schedule(), StepResult([Sample(0), Sample(1)]))
    assert [chunk.drafted for chunk in scheduler.schedule().values()] == guesses


def test_answers_that_another_replica_began_go_ahead_of_the_queue():
    scheduler = roomy().scheduler
    for index, output in enumerate([[], [], [1], [], [1]]):
        scheduler.add(Sequence(EngineRequest(index, [0], SamplingMetadata(), 9, output=output)))
    assert [sequence.request.id for sequence in scheduler.waiting] == [2, 4, 0, 1, 3]


def test_a_long_prompt_waits_until_its_whole_window_fits():
    simulation = roomy(pools=[PoolShape(6, window=100)], step_tokens=32, caches_prefixes=False)
    simulation.add([0] * 70, 20)
    simulation.add([1] * 150, 1)
    simulation.run_dry()
    assert simulation.scheduler.stats().preemptions == 0


def test_a_prefix_is_reused_as_far_as_the_blocks_in_its_window_are_cached():
    simulation = roomy(pools=[PoolShape(64), PoolShape(4, window=40)], step_tokens=32)

    def cached_tokens(prompt):
        simulation.add(prompt, 1)
        simulation.run_dry()
        return simulation.updates[len(simulation.sequences) - 1][0].prefill.cached_tokens

    assert cached_tokens([1] * 150) == 0
    assert cached_tokens([1] * 150) == 128
    assert cached_tokens([1] * 40) == 0  # its first block has left the window, and been reused


def test_adapters_share_a_step_in_groups_and_no_blocks():
    simulation = roomy(adapters=2)
    for adapter in (2, 0, None, 2, 3):
        simulation.add([1] * 40, 5, adapter=adapter)
    batch = simulation.scheduler.schedule()
    found = [(sequence.request.adapter, len(chunk.tokens)) for sequence, chunk in batch.items()]
    assert found == [(None, 40), (0, 40), (2, 40), (2, 8)]
