"""Waiting for several workers, and telling the cause of a failure from its echoes."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import TypeVar

from rankwise.comm._errors import is_echo
from rankwise.comm._waiting import Deadline, wait_for_any

T = TypeVar("T")

# How long the rank that others blame gets to report its own error.
_ECHO_SECONDS = 2.0


class Late(Exception):
    def __init__(self, indices: list[int]) -> None:
        self.indices = indices


def gather(futures: Sequence[Future[T]], timeout: float | None = None) -> list[T]:
    """All results, or the first real error as soon as there is one, or else `Late`."""
    pending, echo, deadline = list(futures), None, Deadline(timeout)
    while pending and not deadline.passed():
        wait_for_any(pending, deadline.pause())
        for future in [future for future in pending if future.done()]:
            pending.remove(future)
            if (error := future.exception()) is None:
                continue
            if not is_echo(error):
                raise error
            if echo is None:
                echo, deadline = error, Deadline(_ECHO_SECONDS)
    if echo is not None:
        raise echo
    if pending:
        raise Late([index for index, future in enumerate(futures) if future in pending])
    return [future.result() for future in futures]
