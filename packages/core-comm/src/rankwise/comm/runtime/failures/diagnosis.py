"""Telling the cause of a failure from its echoes.

When one rank fails, its peers fail too, with errors that only say that they lost a peer or a
channel. Those are echoes. They often reach the driver first, so it waits briefly for the cause.
"""

from collections.abc import Callable, Iterable
from typing import TypeVar

from rankwise.comm._errors import is_echo
from rankwise.comm.runtime.failures.deadlines import Deadline
from rankwise.comm.runtime.failures.failure import Failure

E = TypeVar("E", bound=BaseException | Failure)

DIAGNOSIS_SECONDS = 2.0


def root_cause(errors: Iterable[E]) -> E | None:
    """The first error that is not an echo or, failing that, the first echo."""
    return min(errors, key=_is_echo, default=None)


def diagnose(
    poll: Callable[[float], Iterable[E]],
    is_complete: Callable[[], bool] = bool,
    seconds: float = DIAGNOSIS_SECONDS,
) -> E | None:
    """Waits for an error that is not an echo, until `is_complete()` or `seconds` pass.

    `poll(pause)` waits up to `pause` seconds for a new error, and returns all errors so far.
    """
    deadline, pause = Deadline(seconds), 0.0
    while True:
        is_last = is_complete() or deadline.passed()  # first, so that no error comes in between
        cause = root_cause(poll(0.0 if is_last else pause))
        if is_last or (cause is not None and not _is_echo(cause)):
            return cause
        pause = deadline.pause()


def _is_echo(error: BaseException | Failure) -> bool:
    return error.is_echo if isinstance(error, Failure) else is_echo(error)
