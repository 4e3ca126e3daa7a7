"""Waiting for the results of several workers at once."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import TypeVar

from rankwise.comm.runtime.failures import diagnose, wait_until
from rankwise.comm.runtime.threads.futures import wait_for_any

T = TypeVar("T")


class GatherTimeout(Exception):
    def __init__(self, indices: list[int]) -> None:
        self.indices = indices  # of the futures that were not done


def gather(futures: Sequence[Future[T]], timeout: float | None = None) -> list[T]:
    """Returns all results. If any future fails, raises the root cause as soon as it is known."""
    pending, errors = list(futures), list[BaseException]()

    def collect(pause: float) -> list[BaseException]:
        if pending:
            wait_for_any(pending, pause)
        for future in [future for future in pending if future.done()]:
            pending.remove(future)
            if (error := future.exception()) is not None:
                errors.append(error)
        return errors

    wait_until(lambda pause: collect(pause) or not pending, timeout)
    if errors and (cause := diagnose(collect, lambda: not pending)) is not None:
        raise cause
    if pending:
        raise GatherTimeout([index for index, future in enumerate(futures) if future in pending])
    return [future.result() for future in futures]
