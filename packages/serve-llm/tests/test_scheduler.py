"""The scheduler against a model of the workers: a cache that remembers what each slot holds."""

import zlib
from collections import Counter, deque

from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise.serve._engine.protocol import EngineRequest
from rankwise.serve._engine.scheduler import Scheduler, SchedulerLimits
from rankwise.serve._engine.sequence import Sequence
from rankwise.serve._step import BLOCK_TOKENS, Sample, SamplingMetadata

CONTEXT = 5 * BLOCK_TOKENS


def fingerprint(tokens):
    return zlib.crc32(bytes(tokens))


def continuation(request):
    tokens = list(request.prompt)
    while len(tokens) < request.max_length:
        tokens.append(fingerprint(tokens) % 2)
    return tokens[len(request.prompt) :]


class Simulation:
    def __init__(self, limits):
        self.limits, self.scheduler = limits, Scheduler(limits)
        self.slots, self.under_way = {}, deque()
        self.sequences, self.updates, self.cancelled = [], {}, set()

    def add(self, prompt, count, scores=False):
        length = min(len(prompt) + count, CONTEXT)
        request = EngineRequest(
            len(self.sequences),
            prompt,
            SamplingMetadata(),
            length,
            prompt_logprobs=0 if scores else None,
        )
        self.sequences.append(Sequence(request))
        self.updates[request.id] = []
        self.scheduler.add(self.sequences[-1])

    def cancel(self, index):
        if self.sequences:
            self.cancelled.add(index % len(self.sequences))
            self.scheduler.remove(self.sequences[index % len(self.sequences)])

    def crash(self):
        self.slots, self.under_way = {}, deque()
        self.scheduler.reset()

    def step(self):
        while len(self.under_way) < self.limits.stages and (batch := self.scheduler.schedule()):
            assert sum(len(chunk.tokens) for chunk in batch.values()) <= self.limits.step_tokens
            samples = [sample for chunk in batch.values() for sample in self.compute(chunk)]
            self.under_way.append((batch, samples))
        if self.under_way:
            for update in self.scheduler.complete(*self.under_way.popleft()):
                self.updates[update.id].append(update)

    def compute(self, chunk):
        """A slot holds its token and all before it, so a wrongly shared block shows."""
        places = [(chunk.blocks[p // BLOCK_TOKENS], p % BLOCK_TOKENS) for p in range(chunk.end)]
        tokens = self.slots[places[chunk.start - 1]] if chunk.start else []
        assert [self.slots[place] for place in places[: chunk.start]] == [
            tokens[: end + 1] for end in range(chunk.start)
        ]
        scored = chunk.scoring.tokens if chunk.scoring else []
        for index, token in enumerate(chunk.tokens):
            self.slots[places[chunk.start + index]] = tokens = [*tokens, token]
            if index < len(scored):
                yield Sample(scored[index], [(scored[index], 0.0, fingerprint(tokens))])
        if chunk.sampling:
            yield Sample(fingerprint(tokens) % 2)

    def check_blocks(self):
        pool, running = self.scheduler.pool, self.scheduler.running
        assert pool.ref_counts == Counter(block for s in running for block in s.blocks)
        assert sorted([*pool.ref_counts, *pool._empty, *pool._evictable]) == list(range(pool.count))
        assert len(running) <= self.limits.sequences
        for sequence in running:  # a block that is still to be written has one holder
            unwritten = sequence.blocks[sequence.scheduled // BLOCK_TOKENS :]
            assert all(pool.ref_counts[block] == 1 for block in unwritten)

    def run_dry(self):
        for _ in range(CONTEXT * (len(self.sequences) + 1) * self.limits.stages):
            self.step()
            if all(sequence.is_over for sequence in self.sequences):
                return
        raise AssertionError("a sequence starves")


@st.composite
def limits(draw):
    chunked = draw(st.booleans())
    return SchedulerLimits(
        blocks=draw(st.integers(5, 12)),
        step_tokens=draw(st.integers(1, 200) if chunked else st.just(CONTEXT)),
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
additions = st.tuples(st.just("add"), prompts, st.integers(1, 70), st.booleans())
events = st.one_of(
    additions,
    st.tuples(st.just("step")),
    st.tuples(st.just("cancel"), st.integers(0, 9)),
    st.tuples(st.just("crash")),
)


@settings(max_examples=150)
@given(limits(), st.lists(additions, min_size=2, max_size=5), st.lists(events, max_size=20))
def test_no_block_leaks_or_is_held_twice_and_every_request_gets_its_tokens(limits, first, later):
    simulation = Simulation(limits)
    for name, *arguments in first + later:
        for _ in range(5 if name == "step" else 1):
            getattr(simulation, name)(*arguments)
            simulation.check_blocks()
    simulation.run_dry()
    simulation.check_blocks()
    assert simulation.scheduler.pool.num_free == limits.blocks
    for request in (
        s.request for s in simulation.sequences if s.request.id not in simulation.cancelled
    ):
        updates = simulation.updates[request.id]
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
    simulation.add(prompt, 10)
    for _ in range(2 * CONTEXT * limits.stages):
        if len(simulation.scheduler.waiting) < 8:
            simulation.add([0, 1], 3)
        simulation.step()
        if simulation.sequences[1].is_over:
            break
    assert simulation.sequences[1].is_over


def roomy(**changes):
    fields = {"blocks": 64, "step_tokens": 512, "sequences": 16, "stages": 1}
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
    simulation = roomy(blocks=5)
    simulation.add([0] * 30, 120)
    simulation.add([1] * 30, 120)
    while not simulation.scheduler.stats().preemptions:
        simulation.step()
    assert list(simulation.scheduler.waiting) == simulation.sequences[1:]
