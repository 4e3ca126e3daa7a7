"""Running a coroutine that Ctrl-C or SIGTERM stops in good order."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any

import uvloop

_STOPS = (signal.SIGINT, signal.SIGTERM)


def run_until_signal(work: Coroutine[Any, Any, None]) -> int:
    """A signal cancels `work`. Returns the exit status for that signal, or 0 if none came."""
    before = {number: signal.getsignal(number) for number in _STOPS}
    status = 0

    async def main() -> None:
        task = asyncio.ensure_future(work)

        def stop(number: int) -> None:
            nonlocal status
            status = 128 + number
            task.cancel()

        for number, handler in before.items():
            if handler != signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, stop, number)
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()

    try:
        uvloop.run(main())
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return status
