"""Many chat streams at once, from a client that takes little of the server's cores."""

import asyncio
import itertools
import json
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import uvloop

_TEXT = "the of and to in is that for it with as was on be by at this have from or"

Json = dict[str, Any]


@dataclass
class Stream:
    """What a client got: the events, and when each read ended. They are parsed only later."""

    data: bytearray = field(default_factory=bytearray)
    times: list[float] = field(default_factory=list)

    def _chunks(self) -> list[Json]:
        assert self.data.endswith(b"data: [DONE]\n\n"), bytes(self.data[-500:])
        *events, _, _ = self.data.split(b"\n\n")
        chunks = [json.loads(event.removeprefix(b"data: ")) for event in events]
        assert "error" not in chunks[-1], chunks[-1]
        return chunks

    @property
    def text(self) -> str:
        choices = (choice for chunk in self._chunks() for choice in chunk["choices"])
        return "".join(choice["delta"].get("content", "") for choice in choices)

    @property
    def usage(self) -> Json:
        return self._chunks()[-1]["usage"]


def message(role: str, seed: object, words: int) -> Json:
    """Each word is a token. The first are its own, so it shares no cached block with another."""
    text = " ".join(random.Random(f"{role} {seed}").choices(_TEXT.split(), k=words))
    return {"role": role, "content": f"{seed}: {text}"}


def chat(messages: list[Json], tokens: int) -> Json:
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    sampling = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return {"messages": messages} | streaming | sampling


def stream_all(
    urls: list[str], bodies: list[Json], at_once: int = 0, on_all_open: Callable[[], object] = int
) -> list[Stream]:
    """The servers get the requests in turn. An `at_once` of 0 is no limit."""
    opened = itertools.count(1)

    async def read(session: aiohttp.ClientSession, index: int, body: Json) -> Stream:
        stream, url = Stream(), urls[index % len(urls)]
        async with session.post(f"{url}/v1/chat/completions", json=body) as response:
            if next(opened) == len(bodies):
                on_all_open()
            async for data in response.content.iter_any():
                stream.data += data
                stream.times.append(time.monotonic())
        return stream

    async def read_all() -> list[Stream]:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=at_once)) as session:
            return await asyncio.gather(*(read(session, *each) for each in enumerate(bodies)))

    return uvloop.run(read_all())
