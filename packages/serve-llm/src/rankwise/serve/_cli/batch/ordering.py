"""Running a batch's requests at once, and writing their results in order, in bounded memory."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable

from rankwise.serve._cli.batch.records import BatchRequest, BatchResult

# No more lines are read while this much is under way, or waits behind a slow request.
HELD_FOR_EACH_INFLIGHT = 16
MAX_HELD_BYTES = 128 * 1024 * 1024


async def run_in_order(
    lines: Iterable[BatchRequest | BatchResult],
    send: Callable[[BatchRequest], Awaitable[BatchResult]],
    write: Callable[[BatchResult], None],
    max_inflight: int,
) -> None:
    """If `send` raises or this is cancelled, the results so far are written, with gaps."""
    held: deque[asyncio.Task[BatchResult]] = deque()
    ended: asyncio.Queue[asyncio.Task[BatchResult]] = asyncio.Queue()
    inflight = size = 0

    async def settle(line: BatchRequest | BatchResult) -> BatchResult:
        nonlocal size
        result = await send(line) if isinstance(line, BatchRequest) else line
        size += _size(result) - _size(line)
        return result

    async def await_one() -> None:
        nonlocal inflight, size
        (await ended.get()).result()
        inflight -= 1
        while held and held[0].done():
            result = held.popleft().result()
            size -= _size(result)
            write(result)

    try:
        for line in lines:
            held.append(asyncio.create_task(settle(line)))
            held[-1].add_done_callback(ended.put_nowait)
            inflight, size = inflight + 1, size + _size(line)
            while (
                inflight >= max_inflight
                or len(held) >= max_inflight * HELD_FOR_EACH_INFLIGHT
                or size > MAX_HELD_BYTES
            ):
                await await_one()
        while inflight:
            await await_one()
    finally:
        for task in held:
            task.cancel()
        for outcome in await asyncio.gather(*held, return_exceptions=True):
            if isinstance(outcome, BatchResult):
                write(outcome)


def _size(line: BatchRequest | BatchResult) -> int:
    return len(line.body if isinstance(line, BatchRequest) else line.record)
