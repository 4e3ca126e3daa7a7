"""Safety under signal handlers, which may run between any two bytecodes and raise anything.

Code on a user's thread follows three rules. Each step is atomic (one assignment or call into C) or
idempotent. No finaliser runs Python code, since an exception raised there is dropped. Any other
work is done on a helper thread, where no handler ever runs.
"""

import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from rankwise.comm import RankwiseError
from rankwise.comm.runtime.failures import describe
from rankwise.comm.runtime.threads import start_call, wait_for_futures

T = TypeVar("T")

_SECONDS_AFTER_CTRL_C, _SECONDS_AFTER_OTHERS = 1.0, 10.0


class HelperThread:
    """A `SerialExecutor` without the cost of futures, for calls that raise nothing."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[..., None], Any] | None] = queue.SimpleQueue()
        self._ended = start_call(name, self._serve)

    def post(self, function: Callable[..., None], *args: Any) -> None:
        self._calls.put((function, args))

    def stop(self, wait_seconds: float) -> None:
        self._calls.put(None)
        wait_for_futures([self._ended], wait_seconds)

    def _serve(self) -> None:
        while (call := self._calls.get()) is not None:
            call[0](*call[1])
            del call  # its arguments would keep the graph alive


# An RLock knows its owner, so an `except` clause can release it only if it was taken.
new_lock: Callable[[], Any] = threading.RLock


def reentrancy_error() -> RankwiseError:
    return RankwiseError(
        "a signal handler or finaliser used the graph in the middle of another call to it; "
        "only teardown() is allowed there"
    )


def raise_if_caused_by_value(
    error: BaseException, doing: str, function: Callable[[T], object], value: T
) -> None:
    """Turns a SystemExit or the like from `function(value)` into an ordinary error.

    An interrupt looks the same, so the call is repeated on another thread to tell the two apart.
    """
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return
    again = start_call("rankwise-dag-retry", function, value)
    seconds = _SECONDS_AFTER_CTRL_C if type(error) is KeyboardInterrupt else _SECONDS_AFTER_OTHERS
    if wait_for_futures([again], seconds) and type(again.exception()) is type(error):
        raise RankwiseError(f"{doing} raised {type(error).__name__}: {describe(error)}") from error
