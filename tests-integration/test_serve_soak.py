"""Many clients at once, some of which hang up."""

import asyncio
import collections
import random
import time

import openai
import pytest

from testkit.models import tiny_checkpoint
from testkit.processes import eventually
from testkit.servers import serving

CLIENTS = 200
KINDS = [
    {
        "prompt": f"{kind % 4} is a number. " * (1 + kind % 9),
        "max_tokens": 5 + 2 * kind,
        "seed": kind,
    }
    for kind in range(24)
]


async def crowd(server, expected, seconds):
    """Each client asks until the time is up. Every answer that it waits for must be right."""
    outcomes, end = collections.Counter(), time.monotonic() + seconds

    async def ask(client, kind, streams):
        answer = await client.completions.create(model=server.name, stream=streams, **KINDS[kind])
        if not streams:
            return answer.choices[0].text
        async with answer:
            return "".join([chunk.choices[0].text async for chunk in answer])

    async def keep_asking(client, dice):
        while time.monotonic() < end:
            kind, is_impatient = dice.randrange(len(KINDS)), dice.random() < 0.3
            try:
                async with asyncio.timeout(dice.uniform(0, 1.5) if is_impatient else None):
                    assert await ask(client, kind, dice.random() < 0.5) == expected[kind]
                outcomes["answered"] += 1
            except TimeoutError:
                outcomes["hung up"] += 1

    options = {"base_url": server.client.base_url, "api_key": "none", "max_retries": 0}
    async with openai.AsyncOpenAI(timeout=90, **options) as client:
        await asyncio.gather(*(keep_asking(client, random.Random(seed)) for seed in range(CLIENTS)))
    return outcomes


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_no_request_is_lost_and_memory_stays_flat():
    seconds, growth = 300, 0.02
    cache = ("--kv-cache-memory-bytes", 5_000_000)  # the warm-up touches all of it
    with serving(tiny_checkpoint("llama"), "-pp", 2, *cache) as server:
        expected = [server.complete(**kind).choices[0].text for kind in KINDS]
        asyncio.run(crowd(server, expected, seconds / 10))
        warm = server.memory()
        outcomes = asyncio.run(crowd(server, expected, seconds))
        assert min(outcomes["answered"], outcomes["hung up"]) > 0
        eventually(server.is_idle, seconds=5)
        assert server.memory() - warm < growth * warm
        print(outcomes, warm, server.memory())
