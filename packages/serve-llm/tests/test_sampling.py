"""The sampler against transformers' logits processors, and against the odds."""

import os
import subprocess

import numpy as np
import pytest
import torch
import transformers

from rankwise.serve._step import LogitsConstraints, SamplingMetadata
from rankwise.serve._worker.sampling import sample, score, uniform_noise
from testkit.processes import python

LOGITS = np.random.default_rng(0).normal(0, 1.5, 40).astype(np.float32)


def odds(sampling):
    warpers = [transformers.TemperatureLogitsWarper(sampling.temperature)]
    warpers += [transformers.MinPLogitsWarper(sampling.min_p)]
    warpers += [transformers.TopKLogitsWarper(sampling.top_k or len(LOGITS))]
    warpers += [transformers.TopPLogitsWarper(sampling.top_p)]
    scores = torch.tensor(LOGITS)[None]
    for warper in warpers:
        scores = warper(None, scores)
    return scores[0].double().softmax(0).numpy()


@pytest.mark.parametrize(
    "sampling",
    [
        SamplingMetadata(1.0),
        SamplingMetadata(0.5, seed=2**64 - 1),
        SamplingMetadata(2.0, top_k=5),
        SamplingMetadata(1.0, top_p=0.6),
        SamplingMetadata(1.0, min_p=0.1),
        SamplingMetadata(1.5, top_k=20, top_p=0.8, min_p=0.05),
        SamplingMetadata(1.0, top_p=1e-9),
    ],
)
def test_tokens_come_up_as_often_as_they_should(sampling):
    expected, trials = odds(sampling), 4000
    tokens = [sample(LOGITS, sampling, None, position).token for position in range(trials)]
    counts = np.bincount(tokens, minlength=len(LOGITS))
    assert not counts[expected == 0].any()
    assert (abs(counts - trials * expected) <= 4 * np.sqrt(trials * expected) + 1).all()


def test_a_draw_is_the_gumbel_max_of_its_noise():
    for position in range(200):
        gumbel = -np.log(-np.log1p(-uniform_noise(SamplingMetadata(seed=7), position, len(LOGITS))))
        assert (
            sample(LOGITS, SamplingMetadata(0.8, seed=7), None, position).token
            == (LOGITS / 0.8 + gumbel).argmax()
        )


def test_seed_choice_and_position_each_change_the_noise():
    keys = [
        (SamplingMetadata(), 0),
        (SamplingMetadata(seed=1), 0),
        (SamplingMetadata(seed=2**32), 0),
        (SamplingMetadata(choice=1), 0),
        (SamplingMetadata(), 1),
    ]
    assert len({uniform_noise(sampling, position, 1)[0] for sampling, position in keys}) == len(
        keys
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [5e-324, 1e-40, 1e-6])
def test_a_tiny_temperature_is_greedy(temperature):
    assert sample(LOGITS * 1e9, SamplingMetadata(temperature), None, 0).token == LOGITS.argmax()


@pytest.mark.parametrize(
    ("sampling", "constraints", "winner"),
    [
        (SamplingMetadata(), None, 0),
        (SamplingMetadata(logit_bias={3: 4.5}), None, 3),
        (SamplingMetadata(presence_penalty=0.9), LogitsConstraints(generated=[0, 0, 0]), 0),
        (SamplingMetadata(presence_penalty=1.1), LogitsConstraints(generated=[0]), 1),
        (SamplingMetadata(frequency_penalty=0.4), LogitsConstraints(generated=[0, 0]), 0),
        (SamplingMetadata(frequency_penalty=0.4), LogitsConstraints(generated=[0, 0, 0]), 1),
        (SamplingMetadata(repetition_penalty=1.6), LogitsConstraints(repeated=[0]), 1),
        (
            SamplingMetadata(repetition_penalty=3.0),
            LogitsConstraints(repeated=[3], banned=[0, 1]),
            2,
        ),
        (SamplingMetadata(), LogitsConstraints(allowed=bytes([0b1100])), 3),
        (SamplingMetadata(), LogitsConstraints(allowed=bytes([0])), None),
    ],
)
def test_constraints(sampling, constraints, winner):
    assert sample(np.array([3, 2, -2, -1], np.float32), sampling, constraints, 0).token == winner


def test_logprobs_are_those_of_the_models_own_distribution():
    expected = torch.tensor(LOGITS).log_softmax(0)
    worst = int(LOGITS.argmin())
    chosen, *top = sample(
        LOGITS, SamplingMetadata(logprobs=3, logit_bias={worst: 100.0}), None, 0
    ).logprobs
    assert chosen == (worst, pytest.approx(expected[worst].item()), len(LOGITS))
    assert top == [
        (token, pytest.approx(expected[token].item()), rank)
        for rank, token in enumerate(expected.topk(3).indices.tolist(), start=1)
    ]


@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_logits_that_are_not_finite_give_no_token(broken):
    logits = np.array([1, broken, 2], np.float32)
    assert sample(logits, SamplingMetadata(1.0), None, 0).token is None
    assert score(logits, 0, 1).token is None


LIBRARY_RESULTS = """
    import hashlib
    import numpy as np
    from rankwise.serve._models.rope import rotation_table
    from rankwise.serve._worker.sampling import score

    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    print(hashlib.sha256(rotation_table(rope, 128, 9000).numpy()).hexdigest())
    rows = np.random.default_rng(0).integers(-9999, 9999, (200, 20)).astype(np.float32) / 4000
    print([score(row, 0, 1).logprobs for row in rows])
"""


def test_rotations_and_logprobs_dont_depend_on_the_libraries_choice_of_instructions():
    features = " ".join(np._core._multiarray_umath.__cpu_dispatch__)
    plainest = {"ATEN_CPU_CAPABILITY": "default", "NPY_DISABLE_CPU_FEATURES": features}
    first, second = (
        subprocess.check_output(python(LIBRARY_RESULTS), env=os.environ | each)
        for each in ({}, plainest)
    )
    assert first == second
