"""Answering one request for generated text, whole or as a stream."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from rankwise.serve._api.encoding import EncodedLogprobs, around_choices
from rankwise.serve._api.errors import Busy, describe, error_body, error_response
from rankwise.serve._api.format import Format
from rankwise.serve._api.metrics import Metrics, Stopwatch
from rankwise.serve._api.pools import Pools
from rankwise.serve._api.schema import CompletionRequest, GenerationRequest, Json
from rankwise.serve._api.trials import Trials
from rankwise.serve._api.waiting import on_this_loop, until_hang_up
from rankwise.serve._engine.protocol import Update, version_name
from rankwise.serve._errors import RequestError
from rankwise.serve._frontend.generation import Delta, News
from rankwise.serve._frontend.service import Service

MAX_CHOICES_IN_ALL = 1024
MAX_PROMPT_LOGPROBS = 2**22  # of all choices
MAX_UNREAD = 2**21  # tokens and their logprobs, which wait for a stream's client
MAX_LOGPROB_BYTES = 512 * 1024 * 1024  # in a whole answer
_TURN_SECONDS = 0.002  # for which one answer keeps the event loop
_SHORT_ECHO_TOKENS = 64
_BYTES_A_LOGPROB = 32
_WRITE_BYTES = 1024 * 1024

T = TypeVar("T")


@dataclass
class Desk:
    """What all answers share."""

    service: Service
    metrics: Metrics
    pools: Pools
    trials: Trials
    max_open_choices: int
    names_versions: bool
    open_choices: int = 0

    def check_room(self, choices: int) -> None:
        if choices > (most := min(MAX_CHOICES_IN_ALL, self.max_open_choices)):
            raise RequestError(f"n times the number of prompts must be at most {most}", "n")
        if self.open_choices + choices > self.max_open_choices:
            raise Busy(f"the queue is at its limit of {self.max_open_choices} sequences")


class Answer(Response):
    """Made on a thread. It runs as the response, so however that ends, the sequences are freed."""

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
        self._choices = prompts * max(request.n or 1, 1)
        desk.check_room(self._choices)  # before the time goes into tokenizing
        self._stopwatch = Stopwatch(desk.metrics)
        self._format = make_format()
        self._prompt_tokens = sum(len(each.prompt) for each in self._format.requests)
        self._echoes = isinstance(request, CompletionRequest) and bool(request.echo)
        self._check_echo()
        self._untried: list[tuple[str, str]] = []
        self._generation = desk.service.prepare(
            self._format.requests, lambda *grammar: self._untried.append(grammar)
        )
        self._seated: set[int] = set()  # jobs that count towards the queue's limit
        self._news: asyncio.Queue[News] = asyncio.Queue()
        self._generated = self._unread = 0
        self._turn_end = 0.0

    def _check_echo(self) -> None:
        params = self._format.requests[0].params
        if params.prompt_logprobs is None:
            return
        if params.n * self._prompt_tokens * (1 + params.prompt_logprobs) > MAX_PROMPT_LOGPROBS:
            raise RequestError(
                f"echo asks for over {MAX_PROMPT_LOGPROBS} logprobs of the prompts; lower n or "
                "logprobs, or send fewer prompts",
                "echo",
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await until_hang_up(self._answer(scope, receive, send), receive)
        finally:
            self._leave_queue()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        for grammar, field in self._untried:
            await self._desk.trials.check(grammar, field)
        self._desk.check_room(self._choices)
        self._seated.update(self._generation.open)
        self._desk.open_choices += len(self._seated)
        self._desk.service.start(self._generation, on_this_loop(self._hear))
        self._desk.metrics.prompt_tokens.inc(self._prompt_tokens)
        if self._request.stream:
            stream = StreamingResponse(self._events(), media_type="text/event-stream")
            await stream.stream_response(send)
            return
        try:
            parts = await self._whole()
        except Exception as error:
            self._leave_queue()
            await error_response(*describe(error))(scope, receive, send)
        else:
            await _send_json(parts, send)

    def _hear(self, news: News) -> None:
        """As the engine goes on, whether or not the client reads."""
        self._news.put_nowait(news)
        if isinstance(news, Update):
            self._unread += _weight(news)
            if news.finish_reason:
                self._unseat(news.id)
            if self._unread > MAX_UNREAD and self._request.stream and self._seated:
                self._leave_queue()
                behind = f"the client fell {MAX_UNREAD} tokens and logprobs behind the stream"
                self._news.put_nowait(RequestError(f"{behind}; read it faster", "stream"))

    def _unseat(self, job: int) -> None:
        if job in self._seated:
            self._seated.remove(job)
            self._desk.open_choices -= 1

    def _leave_queue(self) -> None:
        self._desk.service.cancel(self._generation)
        self._desk.open_choices -= len(self._seated)
        self._seated.clear()

    async def _take_turns(self) -> None:
        """Neither a full queue nor a client that keeps up ever lets other tasks run."""
        if time.monotonic() > self._turn_end:
            await asyncio.sleep(0)
            self._turn_end = time.monotonic() + _TURN_SECONDS

    async def _deltas(self, present: Callable[[Delta], T]) -> AsyncIterator[T]:
        """What `present` makes of each. An echo may be long, and so is presented on a thread."""
        jobs, begun = self._generation.order.jobs, set[int]()
        while self._generation.open:
            if self._news.empty():
                news = await self._news.get()
                self._turn_end = time.monotonic() + _TURN_SECONDS
            else:
                await self._take_turns()
                news = self._news.get_nowait()
            if (delta := self._desk.service.absorb(self._generation, news)) is not None:
                self._generated += delta.token is not None
                self._stopwatch.record(delta)
                job = jobs[delta.index]
                if delta.finish_reason:
                    self._unseat(job.id)
                if self._echoes and job.id not in begun and len(job.prompt) > _SHORT_ECHO_TOKENS:
                    begun.add(job.id)
                    size = len(job.prompt) * (1 + (job.prompt_logprobs or 0)) * _BYTES_A_LOGPROB
                    yield await self._desk.pools.for_size(size).run(partial(present, delta))
                else:
                    yield present(delta)
            assert isinstance(news, Update)  # or `absorb` has raised it
            self._unread -= _weight(news)

    async def _whole(self) -> list[bytes]:
        pieces: list[list[Json]] = [[] for _ in range(self._choices)]
        logprobs, size = [EncodedLogprobs() for _ in pieces], 0

        def keep(delta: Delta) -> None:
            nonlocal size
            for piece in self._format.pieces(delta):
                size += logprobs[delta.index].take_from(piece)
                pieces[delta.index].append(piece)

        async for _ in self._deltas(keep):
            if size > MAX_LOGPROB_BYTES:
                raise RequestError(
                    f"the answer's logprobs are over the limit of {MAX_LOGPROB_BYTES} bytes; "
                    "stream it, or ask for fewer",
                    "logprobs",
                )
        envelope = self._envelope(self._format.whole_object)
        before, after = around_choices({**envelope, **self._version(), "usage": self._usage()})
        parts = [before]
        while pieces:
            await self._take_turns()
            parts.append(logprobs.pop(0).choice(self._format.join(pieces.pop(0))))
            parts.append(b", " if pieces else after)
        return parts

    async def _events(self) -> AsyncIterator[bytes]:
        envelope, options = self._envelope(self._format.chunk_object), self._request.stream_options

        def events_of(delta: Delta) -> list[bytes]:
            fields = {**envelope, **self._version()}
            return [_chunk(fields, piece, delta) for piece in self._format.pieces(delta)]

        try:
            async for events in self._deltas(events_of):
                for event in events:
                    yield event
            if options and options.include_usage:
                yield _event({**envelope, **self._version(), "choices": [], "usage": self._usage()})
        except Exception as error:
            self._leave_queue()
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


def _weight(update: Update) -> int:
    return 1 + len(update.logprobs or ())


def _event(body: Json) -> bytes:
    return f"data: {json.dumps(body)}\n\n".encode()


def _chunk(fields: Json, piece: Json, delta: Delta) -> bytes:
    if not delta.prompt_logprobs:
        return _event({**fields, "choices": [piece]})
    (before, after), logprobs = around_choices(fields), EncodedLogprobs()
    logprobs.take_from(piece)
    return b"data: %b%b%b\n\n" % (before, logprobs.choice(piece), after)


async def _send_json(parts: list[bytes], send: Send) -> None:
    size = sum(map(len, parts))
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % size)]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    if size > _WRITE_BYTES:  # joining them would copy all at once
        while len(parts) > 1:
            await send({"type": "http.response.body", "body": parts.pop(0), "more_body": True})
            await asyncio.sleep(0)
    await send({"type": "http.response.body", "body": b"".join(parts)})
