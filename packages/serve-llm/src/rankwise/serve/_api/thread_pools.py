"""Threads for the work that grows with a request, which must not stall the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rankwise.comm import RankwiseError

T = TypeVar("T")

_SMALL_BYTES, _MEDIUM_BYTES = 16 * 1024, 256 * 1024


class ThreadPool:
    def __init__(self, name: str, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads, f"rankwise-{name}")

    async def run(self, work: Callable[[], T]) -> T:
        """Work that is cancelled while queued never runs, and frees its memory at once."""
        box = [work]
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, _call, box)
        finally:
            box.clear()


def _call(box: list[Callable[[], T]]) -> T:
    try:
        return box.pop()()
    except Exception:
        raise
    except BaseException as error:  # such as a Rust panic, which no exception handler would catch
        raise RankwiseError(f"{type(error).__name__}: {error}") from error


class ThreadPools:
    """A pool for each size, so small work never waits for large. Few threads spare the GIL."""

    def __init__(self) -> None:
        self._small = ThreadPool("small", 4)
        self._medium = ThreadPool("medium", 2)
        self._large = ThreadPool("large", 1)

    def for_size(self, size: int) -> ThreadPool:
        """`size` is in bytes of JSON."""
        if size <= _SMALL_BYTES:
            return self._small
        return self._medium if size <= _MEDIUM_BYTES else self._large
