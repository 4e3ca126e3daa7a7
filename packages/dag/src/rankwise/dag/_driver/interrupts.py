"""Living with signal handlers, which may run between any two bytecodes and raise anything.

Code that a user's thread runs follows three rules. Each step either is one assignment or call into
C, or can be repeated. No finaliser runs Python code, since what is raised there is dropped. Work
that can't keep to this is done on another thread, where no handler ever runs.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from rankwise.comm import RankwiseError
from rankwise.comm._errors import describe
from rankwise.comm._serial import start_call
from rankwise.comm._waiting import wait_for_futures

T = TypeVar("T")

_SECONDS_AFTER_CTRL_C, _SECONDS_AFTER_OTHERS = 1.0, 10.0


def new_lock() -> Any:
    """A lock that knows its owner, so that an `except` clause can release it if it was taken."""
    return threading.RLock()


def reentered() -> RankwiseError:
    return RankwiseError(
        "a signal handler or finaliser used the graph in the middle of another call to it; "
        "there, only teardown() can be called"
    )


def raise_if_caused_by_value(
    error: BaseException, doing: str, function: Callable[[T], object], value: T
) -> None:
    """Turns a SystemExit or the like from `function(value)` into an ordinary error.

    An interrupt looks the same, but doesn't happen again on another thread.
    """
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return
    again = start_call("rankwise-dag-retry", function, value)
    seconds = _SECONDS_AFTER_CTRL_C if type(error) is KeyboardInterrupt else _SECONDS_AFTER_OTHERS
    if wait_for_futures([again], seconds) and type(again.exception()) is type(error):
        raise RankwiseError(f"{doing} raised {type(error).__name__}: {describe(error)}") from error
