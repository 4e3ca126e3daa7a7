"""Using an object as a notebook does: a cell is interrupted, and the next goes on with it."""

import functools
import time
from collections.abc import Callable

from chaos.job import Job

# Makes one call and checks its answer. If it can, it has its workers call the argument first.
Use = Callable[[Callable[[], object]], None]

_USES_AFTERWARDS = 4
_BURST_SECONDS = 0.02
_BURSTS_AFTER_SIGNAL = 50  # by when an interrupt that has not been raised is lost


def run_cells(job: Job, use: Use, renew: Callable[[], None]) -> None:
    """One for each fault. `renew` replaces an object that has refused to go on."""
    use(int)
    for cell in range(len(job.plan.faults)):
        # Most cells make quick calls, to be struck between any two bytecodes, and some just wait.
        hold = functools.partial(_await_interrupt, job, cell) if cell % 4 == 3 else int
        try:
            _use_until_interrupted(job, cell, functools.partial(use, hold))
        except KeyboardInterrupt:
            job.note("interrupted")
        try:
            for _ in range(_USES_AFTERWARDS):
                use(int)
        except Exception as refusal:  # the verdict says whether it is a proper one
            job.note_error(refusal, "refusal")
            renew()
            use(int)


def _use_until_interrupted(job: Job, cell: int, use: Callable[[], None]) -> None:
    job.note("armed")
    bursts = _BURSTS_AFTER_SIGNAL
    while bursts:
        end = time.monotonic() + _BURST_SECONDS
        while time.monotonic() < end:
            use()
        bursts -= len(job.noted("struck")) > cell
    job.note("not interrupted")


def _await_interrupt(job: Job, cell: int) -> None:
    while len(job.noted("interrupted") + job.noted("not interrupted")) <= cell:
        time.sleep(_BURST_SECONDS)
