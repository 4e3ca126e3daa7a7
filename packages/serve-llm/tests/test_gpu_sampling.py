"""Sampling on the GPU against sampling on the CPU."""

import random

import numpy as np
import pytest
import torch

from rankwise.serve._step import LogitsConstraints, SamplingMetadata
from rankwise.serve._worker.sampling import (
    SampleTask,
    ScoreTask,
    noise_source,
    run_task,
    uniform_noise,
)
from testkit.gpus import PLACES, gpu_worker


@pytest.fixture(scope="module", params=PLACES)
def run(request):
    with gpu_worker(request.param) as run:
        yield run


def samples_on(device, logits, tasks):
    from rankwise.serve._worker.gpu_sampling import GpuSampler

    read = GpuSampler(logits.shape[1], device).start(torch.tensor(logits, device=device), tasks)
    if device.type == "cuda":
        torch.cuda.synchronize()
    return read()


def assert_same_samples(run, logits, tasks):
    samples = run(samples_on, logits, tasks)
    for row, task, found in zip(logits, tasks, samples, strict=True):
        expected = run_task(row, task)
        assert found.token == expected.token, task
        assert found.logprobs == (
            expected.logprobs
            and [(t, pytest.approx(x, abs=2e-6), rank) for t, x, rank in expected.logprobs]
        ), task


def random_task(rng, size):
    def sometimes(*choices):
        return rng.choice(choices) if rng.random() < 0.3 else None

    def given(**fields):
        return {name: value for name, value in fields.items() if value is not None}

    if rng.random() < 0.1:
        return ScoreTask(rng.randrange(size), rng.choice([0, 1, 20]))
    common = range(min(size, 12))  # the likeliest, so that a penalty on them matters
    sampling = given(
        temperature=rng.choice([0.0, 1e-40, 0.3, 1.0, 1.0, 2.0, 1e300]),
        top_p=sometimes(1e-9, 0.51, 0.93),
        top_k=sometimes(-1, 1, 3, 40, size, 2**31),
        min_p=sometimes(0.02, 0.4, 1.0),
        seed=rng.getrandbits(64),
        choice=rng.randrange(3),
        logprobs=sometimes(0, 2, 20),
        presence_penalty=sometimes(-2.0, 1.3),
        frequency_penalty=sometimes(-0.5, 0.7),
        repetition_penalty=sometimes(0.5, 1.7),
        logit_bias=sometimes({rng.randrange(size): 6.5, 0: -100.0}),
    )
    constraints = given(
        repeated=sometimes(rng.sample(common, 4)),
        generated=sometimes(rng.choices(common, k=15)),
        banned=sometimes(rng.sample(common, 3)),
        allowed=sometimes(rng.randbytes(size // 8 + 4), rng.randbytes(1), bytes(size)),
    )
    return SampleTask(
        SamplingMetadata(**sampling),
        LogitsConstraints(**constraints) if constraints else None,
        rng.randrange(999),
    )


def random_logits(rows, size, seed=0):
    logits = np.random.default_rng(seed).normal(0, 1.5, (rows, size)).astype(np.float32)
    logits[:, :12] += 4
    logits[::3] = logits[::3].round()  # with ties
    return logits


@pytest.mark.parametrize(("rows", "size"), [(250, 301), (40, 5), (6, 3000)])
def test_every_option_in_one_batch(run, rows, size):
    rng = random.Random(size)
    tasks = [random_task(rng, size) for _ in range(rows)]
    assert_same_samples(run, random_logits(rows, size), tasks)


def test_each_question_alone(run):
    rng = random.Random(1)
    for seed in range(40):
        assert_same_samples(run, random_logits(1, 50, seed), [random_task(rng, 50)])


@pytest.mark.parametrize("broken", [np.nan, -np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_spoil_their_own_row_alone(run, broken):
    tasks = [
        SampleTask(SamplingMetadata(), None, 0),
        SampleTask(SamplingMetadata(1.0, top_p=0.5, top_k=9, logprobs=2), None, 0),
        SampleTask(SamplingMetadata(1.0), LogitsConstraints(banned=[3]), 0),
        SampleTask(SamplingMetadata(logprobs=1), LogitsConstraints(banned=[3]), 0),
        ScoreTask(3, 2),
    ]
    logits = random_logits(10, 40)
    logits[:5, 3] = broken
    assert_same_samples(run, logits, tasks * 2)


def noise_on(device, keys, count):
    from rankwise.serve._kernels.cuda.noise import Noise

    return Noise(count, device).uniform([noise_source(*key) for key in keys]).cpu().numpy()


@pytest.mark.parametrize("count", [1, 700, pytest.param(151_936, marks=pytest.mark.heavy)])
def test_the_noise_has_the_same_bits(run, count):
    keys = [
        (SamplingMetadata(), 0),
        (SamplingMetadata(seed=2**64 - 1, choice=5), 77),
        (SamplingMetadata(seed=2**32), 131_071),
    ]
    expected = [uniform_noise(*key, count) for key in keys]
    assert np.array_equal(run(noise_on, keys, count), expected)


def test_a_row_that_raises_fails_alone(run):
    logits = np.random.default_rng(0).standard_normal((3, 50), np.float32)
    plain, broken = (
        SampleTask(SamplingMetadata(1.0, logprobs=2), None, 7),
        SampleTask(SamplingMetadata(1.0, seed=-1), None, 7),
    )
    assert_same_samples(run, logits, [plain, broken, plain])
    for found in (run(samples_on, logits, [plain, broken, plain])[1], run_task(logits[1], broken)):
        assert (found.token, found.error.partition(":")[0]) == (None, "ValueError")
