"""What a request waits for: news from the engine's thread, and its client's hang-up."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

from starlette.types import Receive

T = TypeVar("T")


def on_this_loop(hear: Callable[[T], None]) -> Callable[[T], None]:
    """A listener that any thread may call."""
    loop = asyncio.get_running_loop()

    def listener(news: T) -> None:
        with contextlib.suppress(RuntimeError):  # the server has stopped
            loop.call_soon_threadsafe(hear, news)

    return listener


async def until_hang_up(work: Awaitable[T], receive: Receive) -> T | None:
    """The request's body must have been read, so that a hang-up is all that is left to receive."""
    working, hanging_up = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, hanging_up], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else None
    finally:
        working.cancel()
        hanging_up.cancel()
