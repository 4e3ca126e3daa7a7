"""A request that breaks the engine or a worker fails alone, and costs none of the restarts."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from testkit.breaking import sitecustomize as planted
from testkit.processes import eventually
from testkit.servers import breakable

heavy = pytest.mark.heavy
RESTART = "Restarting the workers"


@pytest.fixture(scope="module")
def server():
    with breakable("-pp", 2, "--max-restarts", 0) as server:
        yield server


@contextlib.contextmanager
def bystander(server):
    """A stream that is open throughout, and must get the bits that it gets alone."""
    options = {"seed": 3, "logprobs": 1, "extra_body": {"ignore_eos": True}}
    before = server.metric("generation_tokens_total")
    with server.complete("Hello", stream=True, max_tokens=90_000, **options) as chunks:
        received = [next(chunks)]
        yield
        enough = int(server.metric("generation_tokens_total") - before) + 20
        received += itertools.islice(chunks, enough)
    (alone,) = server.complete("Hello", max_tokens=len(received), **options).choices
    found = [chunk.choices[0].logprobs.token_logprobs[0] for chunk in received]
    assert found == alone.logprobs.token_logprobs
    eventually(server.is_idle)


def assert_fails(server, prompt, seed, cause, **options):
    with pytest.raises(openai.InternalServerError, match=cause):
        server.complete(prompt, seed=seed, timeout=150, **options)


@pytest.mark.parametrize(
    "place", ["SAMPLER", "STEP", "CHUNK", "ADVANCE", "ADMISSION", "SUBMISSION", "FIRST_STAGE"]
)
def test_an_exception_fails_its_request_with_no_restart(server, place):
    seed = getattr(planted, place)
    with bystander(server), ThreadPoolExecutor() as pool:
        failures = [
            pool.submit(assert_fails, server, prompt, seed, f"planted {seed}", n=n)
            for prompt, n in [("a", 1), ("b" * 100, 3), ("a", 1)]
        ]
        for failure in failures:
            failure.result()
    assert RESTART not in server.log
    if place in ("STEP", "ADMISSION", "SUBMISSION", "FIRST_STAGE"):  # which break a whole step
        assert f"run alone: planted {seed}" in server.log


@heavy
def test_an_exception_that_breaks_a_tensor_group_costs_no_restart_of_the_budget():
    with breakable("-tp", 2, "--max-restarts", 0) as server, bystander(server):
        assert_fails(server, "a", planted.SAMPLER, "planted")
        assert RESTART not in server.log
        for _ in range(3):
            assert_fails(server, "a", planted.STEP, "planted", n=4)
        assert server.complete("a", timeout=150).choices
        assert server.log.count(RESTART) == 2  # and none for the repeats


@heavy
@pytest.mark.timeout(600)
def test_a_request_that_kills_a_worker_cannot_use_up_the_restarts():
    with breakable("--max-restarts", 1) as server:
        with server.complete("hangs up", seed=planted.DEATH, stream=True):
            server.await_log(RESTART)
        server.await_log("a request was ended")
        with bystander(server):
            for _ in range(3):
                assert_fails(server, "a", planted.DEATH, "rank 0")
            assert server.complete("a", timeout=150).choices
        assert server.log.count(RESTART) == 6
        server.workers()[0].kill()  # the one restart is still there
        eventually(lambda: server.log.count(RESTART) == 7)
        assert server.complete("a", timeout=150).choices


@heavy
def test_workers_that_fail_every_step_are_no_requests_fault(tmp_path):
    with breakable("--max-restarts", 1, **{planted.BROKEN_IF_EXISTS: tmp_path / "x"}) as server:
        (tmp_path / "x").touch()
        with pytest.raises(openai.APIError, match=r"failed 2 times.*planted for all"):
            server.complete("a", timeout=150)
        assert server.program.wait(30) == 1
