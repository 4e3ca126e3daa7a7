"""How much is guessed: the scheduler against a machine whose steps take a known time."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.serve._engine.kv_cache import PoolShape
from rankwise.serve._engine.protocol import EngineRequest
from rankwise.serve._engine.scheduler import Scheduler, SchedulerLimits
from rankwise.serve._engine.sequence import Sequence
from rankwise.serve._engine.speculation.costs import CostModel
from rankwise.serve._engine.speculation.draft_model import DraftCache
from rankwise.serve._engine.speculation.ngram import NgramDrafter, longest_match
from rankwise.serve._engine.speculation.speculator import Speculator
from rankwise.serve._speculative_config import speculative_config
from rankwise.serve._step import Sample, SamplingMetadata, StepResult
from rankwise.serve._worker.drafting import propose

PROMPT, LENGTH, VOCABULARY = 300, 600, 5000
NGRAM, MODEL = {"method": "ngram"}, {"model": "small"}


def quoted(rng):
    return rng.choices(range(VOCABULARY), k=PROMPT) * 2


def unrelated(rng):
    """Pairs of tokens recur all the time, and say nothing of what follows."""
    return rng.choices(range(16), k=LENGTH)


def run(config, texts, free_rows=8, draft_rate=0.75):
    """The simulated time and the statistics. Rows are nearly free up to `free_rows`."""
    rng, speculator, clock = random.Random(0), None, 0.0
    if config:
        cache = DraftCache(2000, LENGTH, False) if "model" in config else None
        speculator = Speculator(speculative_config(config), VOCABULARY, CostModel(6), cache)
    limits = SchedulerLimits([PoolShape(2000)], 8192, 64, 1, True, False)
    scheduler, texts = Scheduler(limits, speculator), [text(rng) for text in texts]
    for id, text in enumerate(texts):
        request = EngineRequest(id, text[:PROMPT], SamplingMetadata(choice=id), LENGTH)
        scheduler.add(Sequence(request))

    def seconds(chunks):
        rows = sum(len(chunk.tokens) for chunk in chunks)
        return max(1 + 0.01 * rows, rows / free_rows) * rng.uniform(0.95, 1.05)

    def draft(chunks):
        result.draft_seconds += 0.08 * seconds(chunks)
        right = [texts[chunk.sampling.choice][chunk.end] for chunk in chunks if chunk.sampling]
        guesses = [token if rng.random() < draft_rate else token + 1 for token in right]
        return [Sample(token, [(token, -0.5, 1)]) for token in guesses]

    while chunks := list((batch := scheduler.schedule()).values()):
        rows = ((x, at) for x in chunks for at in range(x.end - x.drafted, x.end + 1))
        result = StepResult([Sample(texts[x.sequence][at]) for x, at in rows], [], seconds(chunks))
        result.proposals = propose(draft, 10**6, chunks, result.samples)
        clock += (result.seconds + result.draft_seconds) * all(x.decodes for x in chunks)
        scheduler.complete(batch, result)
    return clock, scheduler.stats().drafts


def speedup(config, texts, **machine):
    return run(None, texts, **machine)[0] / run(config, texts, **machine)[0]


def test_a_quotation_is_guessed_as_far_as_rows_are_cheap():
    assert speedup(NGRAM, [quoted]) > 7
    assert speedup(NGRAM, [quoted], free_rows=64) > 11


@pytest.mark.parametrize("free_rows", [1, 2, 8])
@pytest.mark.parametrize("count", [1, 4, 16])
def test_guesses_that_fail_cost_no_more_than_the_few_rows_that_show_it(count, free_rows):
    plain, guessing = (run(each, [unrelated] * count, free_rows)[0] for each in (None, NGRAM))
    assert guessing - plain < 20 / free_rows + 0.005 * plain


def test_a_draft_model_pays_while_rows_are_cheap_and_rests_when_they_are_not():
    assert speedup(MODEL, [unrelated]) > 2
    assert run(MODEL, [unrelated] * 16)[1].tokens == 0
    assert speedup(MODEL, [unrelated] * 4, free_rows=64) > 1.6  # at best about 2
    assert speedup(MODEL, [unrelated], draft_rate=0) > 0.9


def test_each_request_has_its_own_length():
    _, drafts = run(NGRAM, [quoted, unrelated], free_rows=3)
    assert sum(drafts.accepted) > 0.5 * (LENGTH - PROMPT)
    assert drafts.tokens < 2 * sum(drafts.accepted)


def test_the_limits_that_a_user_sets_hold():
    _, drafts = run(NGRAM | {"num_speculative_tokens": 2}, [quoted])
    assert (len(drafts.accepted), drafts.tokens > 190) == (2, True)
    assert drafts.tokens <= 2 * drafts.drafts
    fixed = NGRAM | {"adaptive": False}
    assert run(fixed | {"disable_by_batch_size": 3}, [quoted] * 3)[1].drafts == 0
    assert run(fixed | {"disable_by_batch_size": 3}, [quoted] * 2)[1].drafts > 0
    assert run(fixed | {"prompt_lookup_min": 8}, [unrelated])[1].drafts == 0


@given(st.text("ab\ud800", min_size=1, max_size=30), st.integers(1, 6))
def test_the_match_is_the_latest_of_the_longest(text, longest):
    matches = [
        (length, end)
        for end in range(len(text))
        for length in range(min(end, longest) + 1)
        if text.endswith(text[end - length : end])
    ]
    assert longest_match(text, longest) == max(matches)[::-1]


def test_a_loop_is_guessed_to_go_round_again():
    drafter = NgramDrafter([9, 1, 2, 3, 1], 1, 4)
    drafter.observe(2)
    assert [token for token, _ in itertools.islice(drafter.guesses(), 7)] == [3, 1, 2, 3, 1, 2, 3]
