"""Results that have arrived but are unread: counts their size, and logs dropped failures."""

import atexit
import logging
import os
import weakref
from collections.abc import Callable

from rankwise.comm.runtime.channels import decode, holds
from rankwise.comm.runtime.failures import Failure, root_cause

logger = logging.getLogger("rankwise.dag")

# The unread failures of all graphs, by result, each with its graph's `BufferedResults`.
_failures: dict[weakref.ref[object], tuple[Failure, "BufferedResults"]] = {}


class BufferedResults:
    """The callbacks of its weak references are C functions, which can't swallow an interrupt."""

    def __init__(self, on_failure_dropped: Callable[[object], None]) -> None:
        self._on_failure_dropped = on_failure_dropped
        self.sizes: dict[weakref.ref[object], int] = {}
        self._added_bytes = self._released_bytes = 0

    def add(self, result: object, messages: list[list[bytearray]]) -> None:
        """Idempotent, so it can be repeated after an interrupt."""
        size = 0
        for frames in messages:
            size += sum(map(len, frames))
        self.sizes[weakref.ref(result, self.sizes.pop)] = size
        self._added_bytes += size
        if (failure := first_failure(messages)) is not None:
            _failures[weakref.ref(result, self._on_failure_dropped)] = failure, self

    def remove(self, result: object) -> None:
        key = weakref.ref(result)
        _failures.pop(key, None)
        self.sizes.pop(key, None)

    def size_if_over(self, limit: int) -> int:
        """The total bytes if over `limit`, else 0. Sums them only when they may be over."""
        added = self._added_bytes
        if added - self._released_bytes <= limit:
            return 0
        size = sum(self.sizes.values())
        self._released_bytes = added - size
        return size if size > limit else 0

    def log_if_failed(self, dropped: weakref.ref[object]) -> None:
        if (entry := _failures.pop(dropped, None)) is not None:
            log_unread(entry[0])

    def holds_failures(self) -> bool:
        return any(owner is self for _, owner in _failures.copy().values())


def first_failure(messages: list[list[bytearray]]) -> Failure | None:
    return root_cause(decode(frames) for frames in messages if holds(frames, Failure))


def log_unread(failure: Failure) -> None:
    logger.warning(
        "a result that was never read had failed on %s: %s", failure.origin, failure.message
    )


@atexit.register
def _log_the_rest() -> None:
    while _failures:
        log_unread(_failures.popitem()[1][0])


os.register_at_fork(after_in_child=_failures.clear)
