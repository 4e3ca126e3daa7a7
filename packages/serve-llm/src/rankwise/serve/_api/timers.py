"""The event loop's timers, on the clock that stands still while the process is suspended."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from rankwise.comm.runtime.platform import now


class Timer:
    """Like `loop.call_later`."""

    def __init__(self, seconds: float, callback: Callable[[], object]) -> None:
        self._end, self._callback = now() + seconds, callback
        self._handle = asyncio.get_running_loop().call_later(seconds, self._look)

    def _look(self) -> None:
        if (left := self._end - now()) > 0:
            self._handle = asyncio.get_running_loop().call_later(left, self._look)
        else:
            self._callback()

    def cancel(self) -> None:
        self._handle.cancel()


@contextlib.asynccontextmanager
async def timeout(seconds: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`."""
    async with asyncio.timeout(None) as scope:
        timer = Timer(seconds, lambda: scope.reschedule(0))
        try:
            yield
        finally:
            timer.cancel()
