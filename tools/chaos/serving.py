"""What the serving workloads share: their ways to speculate, the command, and its client."""

import functools
import importlib
import json
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import torch

from chaos import family
from chaos.faults import INTERRUPTS
from chaos.job import Job
from rankwise.comm import RankwiseError
from testkit import greedy, models

ROLES = ("frontend", "supervisor", "engine", "workers' supervisor", "worker")
WIND_DOWN = 2.0 + 5.0 + 4.0 + 4.0  # to find the cause, for the engine, and for two groups

_PROMPTS = [models.random_tokens(40, seed) for seed in range(3)]
_TOKENS, _TOKENS_PER_NOTE = 40, 20


def speculation(model: Path, job: Job) -> dict[str, object]:
    """Drafts are always made. The model's quantised copy is often right, and sometimes wrong."""
    draft = {"model": str(model), "quantization": "q4_0"}
    ways = [{"method": "none"}, {"method": "ngram"}, draft]
    return ways[job.plan.variant % len(ways)] | {"adaptive": False}


def prepare() -> tuple[Path, list[torch.Tensor]]:
    """A model, and its logprobs for each prompt."""
    torch.set_num_threads(1)  # a pool of threads would not survive the forks
    for module in ("_cli", "_api.server"):  # once, and not in each frontend
        importlib.import_module(f"rankwise.serve.{module}")
    model = models.tiny_checkpoint("llama")
    return model, [greedy.reference(model, each, _TOKENS) for each in _PROMPTS]


def serve(model: Path, layout: str, job: Job) -> None:
    from rankwise._cli import main

    flags = f"{layout} --port 0 --served-model-name tiny --worker-timeout {job.plan.timeout}"
    drafts = ["--speculative-config", json.dumps(speculation(model, job))]
    sys.argv = ["rankwise", "serve", str(model), *flags.split(), *drafts]
    try:
        main()
    except SystemExit as ending:
        if ending.code == 128 + signal.SIGINT:
            raise KeyboardInterrupt from None
        if ending.code:
            raise RankwiseError(ending.code) from None


def await_url(job: Job, frontend: int) -> str | None:
    """None if the server never comes up."""
    while not (found := re.search(r"Serving tiny at (\S+)/v1\n", job.log.read_text())):
        if not family.runs(frontend):
            return None
        time.sleep(0.05)
    return found[1]


def faults_before_stopping(job: Job) -> int:
    return sum(fault.milestone != "stopping" for fault in job.plan.faults)


def stream_through_faults(
    job: Job, url: str, references: list[torch.Tensor], await_recovery: Callable[[], object] = int
) -> None:
    """Greedy streams and a seeded one, again and again, and once more after the recovery.

    If the server fails, this raises, and the verdict goes by the error that the server exits with.
    """
    with (
        openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
        ThreadPoolExecutor() as pool,
    ):

        def answers() -> list[list[float]]:
            sample = pool.submit(_sampled, client)
            streams = pool.map(functools.partial(_greedy, job, client), _PROMPTS, references)
            return [*streams, sample.result()]

        rounds, is_last = [], False
        while not is_last:
            is_last = len(job.noted("striking")) >= faults_before_stopping(job)
            rounds.append(answers())
        await_recovery()
        last = answers()
    job.expect(all(each == last for each in rounds), "the bits of a repeated request's logprobs")


def stop(job: Job, frontend: int) -> None:
    job.note("finished")
    job.note("stopping")
    if not set(job.noted("striking")) & set(INTERRUPTS):  # or that alone must stop it
        os.kill(frontend, signal.SIGTERM)


def _greedy(
    job: Job, client: openai.OpenAI, prompt: list[int], expected: torch.Tensor
) -> list[float]:
    logprobs: list[float] = []
    for logprob in greedy.streamed(client, "tiny", prompt, _TOKENS):
        if len(logprobs) % _TOKENS_PER_NOTE == 0:
            job.note("working")
        logprobs.append(logprob)
        is_close = torch.tensor(logprobs).allclose(expected[: len(logprobs)], atol=1e-3)
        job.expect(is_close, f"the logprobs up to token {len(logprobs)}")
    job.expect(len(logprobs) == _TOKENS, f"a stream ended after {len(logprobs)} tokens")
    return logprobs


def _sampled(client: openai.OpenAI) -> list[float]:
    """Its penalty depends on the tokens so far, which must outlive a restart or a move."""
    options = {"temperature": 0.8, "seed": 1, "frequency_penalty": 0.3}
    return list(greedy.streamed(client, "tiny", _PROMPTS[0], _TOKENS, **options))
