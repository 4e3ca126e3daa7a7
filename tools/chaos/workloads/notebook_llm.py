"""A notebook generates with an `LLM` on two workers, and loads it again if it refuses."""

import functools
import itertools
from pathlib import Path

import torch

from chaos import notebook, serving
from chaos.job import Job, Workload
from rankwise.serve import LLM, SamplingParams
from testkit import models

_PROMPTS = [models.random_tokens(10, seed) for seed in range(5)]
_TOKENS, _BATCH = 3, 2


def prepare() -> Workload:
    torch.set_num_threads(1)  # a pool of threads would not survive the forks
    model = models.tiny_checkpoint("llama")
    references = [_continuation(model, each) for each in _PROMPTS]
    drive = functools.partial(_drive, model, references)
    return Workload(drive, wind_down=11.0, catches_interrupts=True)


def _continuation(model: Path, prompt: list[int]) -> list[int]:
    tokens = list(prompt)
    for _ in range(_TOKENS):
        tokens.append(int(models.reference_logits(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def _drive(model: Path, references: list[list[int]], job: Job) -> None:
    drafts = serving.speculation(model, job)
    load = functools.partial(LLM, model, tensor_parallel_size=2, speculative_config=drafts)
    llm, turns = load(), itertools.cycle(range(len(_PROMPTS)))
    params = SamplingParams(max_tokens=_TOKENS, temperature=0, ignore_eos=True)

    def use(_: object) -> None:
        picks = list(itertools.islice(turns, _BATCH))
        prompts = [{"prompt_token_ids": _PROMPTS[pick]} for pick in picks]
        results = llm.generate(prompts, params, use_tqdm=False)
        got = [result.outputs[0].token_ids for result in results]
        job.expect(got == [references[pick] for pick in picks], f"the prompts {picks} gave {got}")

    def renew() -> None:
        nonlocal llm
        llm.shutdown()
        llm = load()

    try:
        notebook.run_cells(job, use, renew)
    finally:
        llm.shutdown()
    job.note("finished")
