"""Sending requests on a schedule, and timing their chunks."""

import asyncio
import itertools
import math
import random
from collections.abc import Callable, Sequence
from time import perf_counter

import httpx2

from rankwise.serve._cli.benchmark.report import Measurement
from rankwise.serve._cli.client.chunks import CallError, ChunkReader
from rankwise.serve._cli.client.remote import (
    CONNECT_SECONDS,
    RemoteServer,
    explaining_failures,
    refusal,
)

_KEEP_ALIVE_SECONDS = 2  # well short of when servers close an idle connection


def arrival_times(count: int, rate: float, burstiness: float, seed: int) -> list[float]:
    """Seconds from the start. The gaps are gamma-distributed, and scaled to give `rate` exactly."""
    generator = random.Random(seed)
    is_even = math.isinf(burstiness)
    gaps = [1.0 if is_even else generator.gammavariate(burstiness, 1) for _ in range(count)]
    scale = count / rate / (sum(gaps) or 1)
    return [time * scale for time in itertools.accumulate(gaps)]


class LoadGenerator:
    def __init__(self, server: RemoteServer, url: str, max_concurrency: int | None) -> None:
        self._server, self._url, self._max_concurrency = server, url, max_concurrency
        self._tls = httpx2.create_ssl_context(server.verifies)
        # A client for each open request. One shared pool would search all of its connections for
        # each request, and with hundreds open that would show as the server's latency.
        self._idle: list[httpx2.AsyncClient] = []

    async def run(
        self, bodies: Sequence[str], times: Sequence[float], on_end: Callable[[Measurement], None]
    ) -> None:
        slots = asyncio.Semaphore(self._max_concurrency or len(bodies))

        async def send(index: int, due: float, client: httpx2.AsyncClient) -> None:
            try:
                on_end(await self._measure(client, index, due, bodies[index]))
            finally:
                self._idle.append(client)
                slots.release()

        start = perf_counter()
        try:
            async with asyncio.TaskGroup() as group:
                for index, offset in enumerate(times):
                    # Even a sleep of 0 lets the earlier requests go out and be read.
                    await asyncio.sleep(max(0, start + offset - perf_counter()))
                    await slots.acquire()
                    client = self._idle.pop() if self._idle else self._new_client()
                    group.create_task(send(index, start + offset, client))
        finally:
            while self._idle:
                await self._idle.pop().aclose()

    def _new_client(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            headers=self._server.headers,
            verify=self._tls,
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
            limits=httpx2.Limits(keepalive_expiry=_KEEP_ALIVE_SECONDS),
        )

    async def _measure(
        self, client: httpx2.AsyncClient, index: int, due: float, body: str
    ) -> Measurement:
        measurement = Measurement(index, perf_counter())
        measurement.queue_time = max(0, measurement.start - due)
        try:
            with explaining_failures(self._url):
                async with (
                    asyncio.timeout(self._server.timeout),
                    client.stream("POST", self._url, content=body) as response,
                ):
                    if not response.is_success:
                        await response.aread()
                        raise refusal(response)
                    await _read_stream(response, measurement)
        except CallError as error:
            measurement.error, measurement.end = str(error), perf_counter()
        return measurement


async def _read_stream(response: httpx2.Response, measurement: Measurement) -> None:
    reader, texts = ChunkReader(), []
    async for event in httpx2.EventSource(response):
        now = perf_counter()
        if piece := reader.read(event.data):
            measurement.end = now
            if piece.has_token:
                measurement.token_times.append(now)
                texts += [piece.thinking, piece.text]
    reader.check_whole()
    if not measurement.end:
        raise CallError("the stream had no answer in it; check --backend and --endpoint")
    measurement.text = "".join(texts)
    measurement.input_tokens = reader.usage.prompt_tokens
    measurement.output_tokens = reader.usage.completion_tokens
