"""Answering one request for generated text, whole or as a stream."""

import asyncio
import contextlib
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass

from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from rankwise.serve._api.errors import describe, error_body, error_response, json_response
from rankwise.serve._api.format import Format
from rankwise.serve._api.metrics import Metrics, Stopwatch
from rankwise.serve._api.schema import GenerationRequest, Json
from rankwise.serve._api.waiting import on_this_loop, until_hang_up
from rankwise.serve._engine.protocol import version_name
from rankwise.serve._errors import RequestError
from rankwise.serve._frontend.generation import News
from rankwise.serve._frontend.service import Service

MAX_CHOICES_IN_ALL = 1024


@dataclass
class Desk:
    """What all answers share."""

    service: Service
    metrics: Metrics
    max_open_choices: int
    names_versions: bool
    open_choices: int = 0

    @contextlib.contextmanager
    def seats(self, choices: int) -> Iterator[None]:
        if choices > (most := min(MAX_CHOICES_IN_ALL, self.max_open_choices)):
            raise RequestError(f"n times the number of prompts must be at most {most}", "n")
        if self.open_choices + choices > self.max_open_choices:
            raise HTTPException(
                429,
                f"the queue is at its limit of {self.max_open_choices} sequences; try again soon",
                {"Retry-After": "1"},
            )
        self.open_choices += choices
        try:
            yield
        finally:
            self.open_choices -= choices


class Answer(Response):
    """It runs as the response, so that however that ends, the sequences are freed."""

    def __init__(
        self,
        desk: Desk,
        model: str,
        request: GenerationRequest,
        prompts: int,
        make_format: Callable[[], Format],
    ) -> None:
        super().__init__()
        self._desk, self._model, self._request = desk, model, request
        self._choices, self._make_format = prompts * max(request.n or 1, 1), make_format
        self._stopwatch = Stopwatch(desk.metrics)
        self._generated = 0
        self._news: asyncio.Queue[News] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._desk.seats(self._choices):
            await asyncio.to_thread(self._prepare)
            try:
                await until_hang_up(self._answer(scope, receive, send), receive)
            finally:
                self._desk.service.cancel(self._generation)

    def _prepare(self) -> None:
        self._format = self._make_format()
        self._generation = self._desk.service.prepare(self._format.requests)
        self._prompt_tokens = sum(len(request.prompt) for request in self._format.requests)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._desk.service.start(self._generation, on_this_loop(self._news.put_nowait))
        self._desk.metrics.prompt_tokens.inc(self._prompt_tokens)
        if self._request.stream:
            stream = StreamingResponse(self._events(), media_type="text/event-stream")
            await stream.stream_response(send)
            return
        try:
            response = json_response(await self._whole())
        except Exception as error:
            response = error_response(*describe(error))
        await response(scope, receive, send)

    async def _pieces(self) -> AsyncIterator[Json]:
        while self._generation.open:
            if delta := self._desk.service.absorb(self._generation, await self._news.get()):
                self._generated += delta.token is not None
                self._stopwatch.record(delta)
                for piece in self._format.pieces(delta):
                    yield piece

    async def _whole(self) -> Json:
        pieces: list[list[Json]] = [[] for _ in range(self._choices)]
        async for piece in self._pieces():
            pieces[piece["index"]].append(piece)
        choices = [self._format.join(own) for own in pieces]
        envelope = self._envelope(self._format.whole_object)
        return {**envelope, **self._version(), "choices": choices, "usage": self._usage()}

    async def _events(self) -> AsyncIterator[bytes]:
        envelope, options = self._envelope(self._format.chunk_object), self._request.stream_options
        try:
            async for piece in self._pieces():
                yield _event({**envelope, **self._version(), "choices": [piece]})
            if options and options.include_usage:
                yield _event({**envelope, **self._version(), "choices": [], "usage": self._usage()})
        except Exception as error:
            yield _event(error_body(*describe(error)))
        yield b"data: [DONE]\n\n"

    def _envelope(self, kind: str) -> Json:
        name = f"{self._format.id_prefix}-{uuid.uuid4().hex}"
        return {"id": name, "object": kind, "created": int(time.time()), "model": self._model}

    def _version(self) -> Json:
        name = version_name(self._generation.version)
        return {"system_fingerprint": name} if self._desk.names_versions else {}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": self._prompt_tokens + self._generated,
        }


def _event(body: Json) -> bytes:
    return f"data: {json.dumps(body)}\n\n".encode()
