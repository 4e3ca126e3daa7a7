"""`rankwise serve -tp 2 -pp 2` streams to the `openai` client, and is then told to stop."""

import functools
import importlib
import os
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import torch

from chaos import family
from chaos.faults import INTERRUPTS
from chaos.job import Job, Workload
from rankwise.comm import RankwiseError
from testkit import greedy, models

_PROMPTS = [models.random_tokens(40, seed) for seed in range(3)]
_TOKENS, _TOKENS_PER_NOTE = 40, 20


def prepare() -> Workload:
    torch.set_num_threads(1)  # a pool of threads would not survive the forks
    for module in ("_cli", "_api.server"):  # once, and not in each frontend
        importlib.import_module(f"rankwise.serve.{module}")
    model = models.tiny_checkpoint("llama")
    return Workload(
        functools.partial(_serve, model),
        wind_down=2.0 + 5.0 + 4.0 + 4.0,  # to find the cause, for the engine, and for two groups
        roles=("frontend", "supervisor", "engine", "workers' supervisor", "worker"),
        survives=lambda role, job: "worker" in role and bool(job.noted("working")),
        client=functools.partial(
            _use, [greedy.reference(model, each, _TOKENS) for each in _PROMPTS]
        ),
    )


def _serve(model: Path, job: Job) -> None:
    from rankwise._cli import main

    flags = f"--port 0 -tp 2 -pp 2 --served-model-name tiny --worker-timeout {job.plan.timeout}"
    sys.argv = ["rankwise", "serve", str(model), *flags.split()]
    try:
        main()
    except SystemExit as ending:
        if ending.code == 128 + signal.SIGINT:
            raise KeyboardInterrupt from None
        if ending.code:
            raise RankwiseError(ending.code) from None


def _use(references: list[torch.Tensor], job: Job, frontend: int) -> None:
    while not (found := re.search(r"Serving tiny at (\S+)\n", job.log.read_text())):
        if not family.runs(frontend):
            return
        time.sleep(0.05)
    with (
        openai.OpenAI(base_url=found[1], api_key="none", max_retries=0) as client,
        ThreadPoolExecutor() as pool,
    ):
        due = sum(fault.milestone != "stopping" for fault in job.plan.faults)
        while True:
            is_last = len(job.noted("striking")) >= due
            list(pool.map(functools.partial(_stream, job, client), _PROMPTS, references))
            if is_last:
                break
    job.note("finished")
    job.note("stopping")
    if not set(job.noted("striking")) & set(INTERRUPTS):  # or that alone must stop it
        os.kill(frontend, signal.SIGTERM)


def _stream(job: Job, client: openai.OpenAI, prompt: list[int], expected: torch.Tensor) -> None:
    """If the server fails, the verdict goes by the error that it exits with."""
    logprobs: list[float] = []
    for logprob in greedy.streamed(client, "tiny", prompt, _TOKENS):
        if len(logprobs) % _TOKENS_PER_NOTE == 0:
            job.note("working")
        logprobs.append(logprob)
        is_close = torch.tensor(logprobs).allclose(expected[: len(logprobs)], atol=1e-3)
        job.expect(is_close, f"the logprobs up to token {len(logprobs)}")
    job.expect(len(logprobs) == _TOKENS, f"a stream ended after {len(logprobs)} tokens")
