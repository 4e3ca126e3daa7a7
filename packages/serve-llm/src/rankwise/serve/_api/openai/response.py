"""The response to one generation request, whole or streamed."""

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

from rankwise.serve._api.errors import Busy, describe, error_body, error_response
from rankwise.serve._api.grammar_checker import GrammarChecker
from rankwise.serve._api.metrics import Metrics, RequestTimer
from rankwise.serve._api.openai.formatter import EncodedLogprobs, ResponseFormatter, around_choices
from rankwise.serve._api.openai.schema import CompletionRequest, GenerationRequest, Json
from rankwise.serve._api.thread_pools import ThreadPools
from rankwise.serve._engine.protocol import TokenUpdate
from rankwise.serve._errors import RequestError
from rankwise.serve._event_loop import threadsafe_callback, until_disconnect
from rankwise.serve._frontend.output_processor import Delta, RequestEvent
from rankwise.serve._frontend.service import Service
from rankwise.serve._weight_update.protocol import version_name

MAX_CHOICES_IN_ALL = 1024
MAX_PROMPT_LOGPROBS = 2**22  # of all choices
MAX_UNREAD = 2**21  # tokens and logprobs that a stream's client has yet to read
MAX_LOGPROB_BYTES = 512 * 1024 * 1024  # in a response that is not streamed
_TIME_SLICE_SECONDS = 0.002  # for how long one response may keep the event loop
_SHORT_ECHO_TOKENS = 64
_BYTES_A_LOGPROB = 32
_WRITE_BYTES = 1024 * 1024

T = TypeVar("T")


@dataclass
class ServerState:
    service: Service
    metrics: Metrics
    pools: ThreadPools
    grammar_checker: GrammarChecker
    max_open_choices: int
    reports_version: bool
    open_choices: int = 0

    def check_capacity(self, choices: int) -> None:
        if choices > (most := min(MAX_CHOICES_IN_ALL, self.max_open_choices)):
            raise RequestError(f"n times the number of prompts must be at most {most}", "n")
        if self.open_choices + choices > self.max_open_choices:
            raise Busy(f"the queue is at its limit of {self.max_open_choices} sequences")


class OpenAIResponse(Response):
    """Built on a thread. It generates while it is sent, so any ending frees its sequences."""

    def __init__(
        self,
        state: ServerState,
        model: str,
        request: GenerationRequest,
        prompts: int,
        make_formatter: Callable[[], ResponseFormatter],
    ) -> None:
        super().__init__()
        self._state, self._model, self._request = state, model, request
        self._choices = prompts * max(request.n or 1, 1)
        state.check_capacity(self._choices)  # before spending time on tokenizing
        self._timer = RequestTimer(state.metrics)
        self._formatter = make_formatter()
        self._prompt_tokens = sum(len(each.prompt) for each in self._formatter.requests)
        self._echoes = isinstance(request, CompletionRequest) and bool(request.echo)
        self._check_echo()
        self._unchecked_grammars: list[tuple[str, str]] = []
        self._generation = state.service.prepare(
            self._formatter.requests, lambda *grammar: self._unchecked_grammars.append(grammar)
        )
        self._queued: set[int] = set()  # ids that count towards the queue's limit
        self._events: asyncio.Queue[RequestEvent] = asyncio.Queue()
        self._generated = self._unread = 0
        self._slice_end = 0.0

    def _check_echo(self) -> None:
        params = self._formatter.requests[0].params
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
            await until_disconnect(self._answer(scope, receive, send), receive)
        finally:
            self._leave_queue()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        for grammar, field in self._unchecked_grammars:
            await self._state.grammar_checker.check(grammar, field)
        self._state.check_capacity(self._choices)
        self._queued.update(self._generation.open)
        self._state.open_choices += len(self._queued)
        self._state.service.start(self._generation, threadsafe_callback(self._on_event))
        self._state.metrics.prompt_tokens.inc(self._prompt_tokens)
        if self._request.stream:
            stream = StreamingResponse(self._stream(), media_type="text/event-stream")
            await stream.stream_response(send)
            return
        try:
            parts = await self._full_body()
        except Exception as error:
            self._leave_queue()
            await error_response(*describe(error))(scope, receive, send)
        else:
            await _send_json(parts, send)

    def _on_event(self, event: RequestEvent) -> None:
        """Runs for each event from the engine, whether or not the client is reading."""
        self._events.put_nowait(event)
        if isinstance(event, TokenUpdate):
            self._unread += _unread_size(event)
            if event.finish_reason:
                self._dequeue(event.id)
            if self._unread > MAX_UNREAD and self._request.stream and self._queued:
                self._leave_queue()
                behind = f"the client fell {MAX_UNREAD} tokens and logprobs behind the stream"
                self._events.put_nowait(RequestError(f"{behind}; read it faster", "stream"))

    def _dequeue(self, request_id: int) -> None:
        if request_id in self._queued:
            self._queued.remove(request_id)
            self._state.open_choices -= 1

    def _leave_queue(self) -> None:
        self._state.service.cancel(self._generation)
        self._state.open_choices -= len(self._queued)
        self._queued.clear()

    async def _yield_if_due(self) -> None:
        """Lets other tasks run. Awaiting a non-empty queue or a fast client never does."""
        if time.monotonic() > self._slice_end:
            await asyncio.sleep(0)
            self._slice_end = time.monotonic() + _TIME_SLICE_SECONDS

    async def _deltas(self, present: Callable[[Delta], T]) -> AsyncIterator[T]:
        """Yields `present(delta)` for each delta. A long echo is presented on a thread."""
        requests, begun = self._generation.command.requests, set[int]()
        while self._generation.open:
            if self._events.empty():
                event = await self._events.get()
                self._slice_end = time.monotonic() + _TIME_SLICE_SECONDS
            else:
                await self._yield_if_due()
                event = self._events.get_nowait()
            if (delta := self._state.service.process(self._generation, event)) is not None:
                self._generated += delta.token is not None
                self._timer.record(delta)
                request = requests[delta.index]
                if delta.finish_reason:
                    self._dequeue(request.id)
                length = len(request.prompt)
                if self._echoes and request.id not in begun and length > _SHORT_ECHO_TOKENS:
                    begun.add(request.id)
                    size = length * (1 + (request.prompt_logprobs or 0)) * _BYTES_A_LOGPROB
                    yield await self._state.pools.for_size(size).run(partial(present, delta))
                else:
                    yield present(delta)
            assert isinstance(event, TokenUpdate)  # or `process` has raised it
            self._unread -= _unread_size(event)

    async def _full_body(self) -> list[bytes]:
        pieces: list[list[Json]] = [[] for _ in range(self._choices)]
        logprobs, size = [EncodedLogprobs() for _ in pieces], 0

        def keep(delta: Delta) -> None:
            nonlocal size
            for piece in self._formatter.pieces(delta):
                size += logprobs[delta.index].take_from(piece)
                pieces[delta.index].append(piece)

        async for _ in self._deltas(keep):
            if size > MAX_LOGPROB_BYTES:
                raise RequestError(
                    f"the answer's logprobs are over the limit of {MAX_LOGPROB_BYTES} bytes; "
                    "stream it, or ask for fewer",
                    "logprobs",
                )
        envelope = self._envelope(self._formatter.whole_object)
        before, after = around_choices({**envelope, **self._version(), "usage": self._usage()})
        parts = [before]
        while pieces:
            await self._yield_if_due()
            parts.append(logprobs.pop(0).choice(self._formatter.join(pieces.pop(0))))
            parts.append(b", " if pieces else after)
        return parts

    async def _stream(self) -> AsyncIterator[bytes]:
        envelope = self._envelope(self._formatter.chunk_object)
        options = self._request.stream_options

        def events_of(delta: Delta) -> list[bytes]:
            fields = {**envelope, **self._version()}
            return [_chunk(fields, piece, delta) for piece in self._formatter.pieces(delta)]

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
        name = f"{self._formatter.id_prefix}-{uuid.uuid4().hex}"
        return {"id": name, "object": kind, "created": int(time.time()), "model": self._model}

    def _version(self) -> Json:
        name = version_name(self._generation.version)
        return {"system_fingerprint": name} if self._state.reports_version else {}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": self._prompt_tokens + self._generated,
        }


def _unread_size(update: TokenUpdate) -> int:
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
