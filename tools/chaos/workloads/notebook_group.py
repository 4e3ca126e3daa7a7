"""A notebook calls a WorkerGroup, and starts another if it refuses."""

import itertools
from collections.abc import Callable

from chaos import notebook
from chaos.job import Job, Workload
from rankwise import comm

_WORKERS = 2


def prepare() -> Workload:
    return Workload(_drive, wind_down=6.0, catches_interrupts=True)


def _echo(value: object, hold: Callable[[], object]) -> object:
    hold()
    return value


def _drive(job: Job) -> None:
    group, numbers = comm.WorkerGroup(_WORKERS, launcher=job.plan.launcher), itertools.count()

    def use(hold: Callable[[], object]) -> None:
        number = next(numbers)
        value = (number, bytes(0 if number % 8 else 300_000))  # some take several writes
        if number % 2:
            answers = group.execute(_echo, value, hold)
        else:
            answers = [worker.execute(_echo, value, hold) for worker in group.workers]
        job.expect(answers == [value] * _WORKERS, "a call gave another's result")

    def renew() -> None:
        nonlocal group
        group.shutdown()
        group = comm.WorkerGroup(_WORKERS, launcher=job.plan.launcher)

    try:
        notebook.run_cells(job, use, renew)
    finally:
        group.shutdown()
    job.note("finished")
