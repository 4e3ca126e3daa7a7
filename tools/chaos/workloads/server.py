"""`rankwise serve -tp 2 -pp 2` streams to the `openai` client, and is then told to stop."""

import functools

import torch

from chaos import serving
from chaos.job import Job, Workload


def prepare() -> Workload:
    model, references = serving.prepare()
    return Workload(
        functools.partial(serving.serve, model, "-tp 2 -pp 2"),
        wind_down=serving.WIND_DOWN,
        roles=serving.ROLES,
        survives=lambda role, job: "worker" in role and bool(job.noted("working")),
        client=functools.partial(_use, references),
    )


def _use(references: list[torch.Tensor], job: Job, frontend: int) -> None:
    if url := serving.await_url(job, frontend):
        serving.stream_through_faults(job, url, references)
        serving.stop(job, frontend)
