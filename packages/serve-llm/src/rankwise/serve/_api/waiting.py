"""Noticing a client that has gone, even while there is nothing to send it."""

import asyncio
from collections.abc import Awaitable

from starlette.types import Receive


async def until_hang_up(work: Awaitable[None], receive: Receive) -> None:
    """The request's body must have been read, so that a hang-up is all that is left to receive."""
    working, hanging_up = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, hanging_up], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        hanging_up.cancel()
