"""Helpers for the server's event loop. The timers don't count time spent suspended."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from starlette.types import Receive

from rankwise.comm.runtime.platform import now
from rankwise.serve._log import logger

T = TypeVar("T")


class Timer:
    """Like `loop.call_later`."""

    def __init__(self, seconds: float, callback: Callable[[], object]) -> None:
        self._end, self._callback = now() + seconds, callback
        self._handle = asyncio.get_running_loop().call_later(seconds, self._fire_if_due)

    def _fire_if_due(self) -> None:
        if (left := self._end - now()) > 0:
            self._handle = asyncio.get_running_loop().call_later(left, self._fire_if_due)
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


class _PendingCalls:
    """Calls from other threads. Those that come together, like a step's, wake the loop once."""

    def __init__(self) -> None:
        self.calls: deque[tuple[Callable[[Any], None], Any]] = deque()
        self.is_scheduled = False

    def run(self) -> None:
        self.is_scheduled = False  # first, so that a call which comes meanwhile is not missed
        for _ in range(len(self.calls)):
            callback, argument = self.calls.popleft()
            try:
                callback(argument)
            except Exception:  # the other calls are for other requests
                logger.exception("error: an event from the engine was not handled")


_pending: WeakKeyDictionary[asyncio.AbstractEventLoop, _PendingCalls] = WeakKeyDictionary()


def threadsafe_callback(callback: Callable[[T], None]) -> Callable[[T], None]:
    """Wraps `callback`, so that a call from any thread runs it on the current event loop."""
    loop = asyncio.get_running_loop()
    pending = _pending.setdefault(loop, _PendingCalls())

    def listener(event: T) -> None:
        pending.calls.append((callback, event))
        if not pending.is_scheduled:
            pending.is_scheduled = True
            with contextlib.suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(pending.run)

    return listener


async def until_disconnect(work: Awaitable[T], receive: Receive) -> T | None:
    """Cancels `work` and returns None if the client disconnects. Read the request's body first."""
    working, disconnecting = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, disconnecting], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else None
    finally:
        working.cancel()
        disconnecting.cancel()
