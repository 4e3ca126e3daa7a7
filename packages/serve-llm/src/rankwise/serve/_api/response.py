"""The response to one generation request, of any route, whole or streamed."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from rankwise.serve._api.errors import Busy, describe, error_response
from rankwise.serve._api.formatter import ResponseFormatter
from rankwise.serve._api.grammar_checker import GrammarChecker
from rankwise.serve._api.metrics import Metrics, RequestTimer
from rankwise.serve._api.request_log import HUNG_UP, record_of
from rankwise.serve._api.thread_pools import ThreadPools
from rankwise.serve._api.throughput_log import ThroughputLog
from rankwise.serve._engine.protocol import EngineRequest, TokenUpdate
from rankwise.serve._errors import RequestError
from rankwise.serve._event_loop import threadsafe_callback, until_disconnect
from rankwise.serve._frontend.adapters import Adapter
from rankwise.serve._frontend.output_processor import Delta, RequestEvent
from rankwise.serve._frontend.service import Service
from rankwise.serve._weight_update.protocol import version_name

MAX_PROMPT_LOGPROBS = 2**22  # of all choices
MAX_UNREAD = 2**21  # tokens and logprobs that a stream's client has yet to read
_TIME_SLICE_SECONDS = 0.002  # for how long one response may keep the event loop
_SHORT_PROMPT_TOKENS = 64
_BYTES_A_LOGPROB = 32
_WRITE_BYTES = 1024 * 1024

T = TypeVar("T")


@dataclass
class ServerState:
    service: Service
    metrics: Metrics
    throughput: ThroughputLog | None
    pools: ThreadPools
    grammar_checker: GrammarChecker
    max_open_choices: int
    reports_version: bool
    open_choices: int = 0

    def check_size(self, choices: int, limit: int, what: str, field: str) -> None:
        if choices > (most := min(limit, self.max_open_choices)):
            raise RequestError(f"{what} must be at most {most}", field)

    def check_capacity(self, choices: int) -> None:
        if self.open_choices + choices > self.max_open_choices:
            raise Busy(f"the queue is at its limit of {self.max_open_choices} sequences")


class GenerationResponse(Response):
    """Built on a thread. It generates while it is sent, so any ending frees its sequences."""

    def __init__(
        self,
        state: ServerState,
        make_formatter: Callable[[], ResponseFormatter],
        choices: int,
        is_streamed: bool,
        request_id: str | None,
        adapter: Adapter | None,
    ) -> None:
        super().__init__()
        self._state, self._choices = state, choices
        self._is_streamed, self._request_id = is_streamed, request_id
        state.check_capacity(choices)  # before spending time on tokenizing
        self._timer = RequestTimer(state.metrics)
        self._formatter = make_formatter()
        self._facts = self._formatter.facts
        self._facts.prompt_tokens = sum(len(each.prompt) for each in self._formatter.requests)
        self._check_prompt_logprobs()
        self._unchecked_grammars: list[tuple[str, str]] = []
        self._generation = state.service.prepare(
            self._formatter.requests, lambda *grammar: self._unchecked_grammars.append(grammar)
        )
        self._generation.adapters = [adapter] * len(self._generation.adapters)
        self._about = {"adapter": self._facts.model} if adapter else {}
        self._queued: set[int] = set()  # ids that count towards the queue's limit
        self._events: asyncio.Queue[RequestEvent] = asyncio.Queue()
        self._unread, self._slice_end = 0, 0.0

    def _check_prompt_logprobs(self) -> None:
        params = self._formatter.requests[0].params
        if params.prompt_logprobs is None:
            return
        if (
            params.n * self._facts.prompt_tokens * (1 + params.prompt_logprobs)
            > MAX_PROMPT_LOGPROBS
        ):
            field = self._formatter.scoring_field
            raise RequestError(
                f"{field} asks for over {MAX_PROMPT_LOGPROBS} logprobs of the prompts; ask for "
                "fewer choices or logprobs, or send fewer prompts",
                field,
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record, facts = record_of(scope), self._facts
        record.adopt_id(self._request_id)
        facts.id = self._formatter.id_prefix + record.id
        try:
            await until_disconnect(self._answer(scope, receive, send), receive)
        finally:
            self._leave_queue()
            if self._generation.open and record.status < 400:
                record.status = HUNG_UP
            record.details |= {
                "response": facts.id,
                **self._about,
                "prompt_tokens": facts.prompt_tokens,
                "cached_tokens": facts.cached_tokens,
                "output_tokens": facts.output_tokens,
                **self._timer.finish(),
            }

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        for grammar, field in self._unchecked_grammars:
            await self._state.grammar_checker.check(grammar, field)
        self._state.check_capacity(self._choices)
        self._queued.update(self._generation.open)
        self._state.open_choices += len(self._queued)
        self._state.service.start(self._generation, threadsafe_callback(self._on_event))
        if self._state.throughput is not None:
            self._state.throughput.wake()
        if self._is_streamed:
            stream = StreamingResponse(self._stream(scope), media_type="text/event-stream")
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
            if self._unread > MAX_UNREAD and self._is_streamed and self._queued:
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
        """Yields `present(delta)` for each delta. A long prompt is presented on a thread."""
        requests = self._generation.command.requests
        while self._generation.open:
            if self._events.empty():
                event = await self._events.get()
                self._slice_end = time.monotonic() + _TIME_SLICE_SECONDS
            else:
                await self._yield_if_due()
                event = self._events.get_nowait()
            if (delta := self._state.service.process(self._generation, event)) is not None:
                request = requests[delta.index]
                self._count(delta, request)
                length = len(request.prompt)
                if (
                    delta.prefill
                    and self._formatter.repeats_prompt
                    and length > _SHORT_PROMPT_TOKENS
                ):
                    size = length * (1 + (request.prompt_logprobs or 0)) * _BYTES_A_LOGPROB
                    yield await self._state.pools.for_size(size).run(partial(present, delta))
                else:
                    yield present(delta)
            assert isinstance(event, TokenUpdate)  # or `process` has raised it
            self._unread -= _unread_size(event)

    def _count(self, delta: Delta, request: EngineRequest) -> None:
        self._facts.output_tokens += delta.token is not None
        self._timer.record(delta, request)
        if delta.prefill is not None:
            if not request.sampling.choice:  # later choices find the first one's blocks
                self._facts.cached_tokens += delta.prefill.cached_tokens
            if self._state.reports_version:
                adapter = self._generation.adapters[0]  # all choices have the same
                push = adapter.push if adapter else 0
                self._facts.fingerprint = version_name(self._generation.version, push)
        if delta.finish_reason:
            self._dequeue(request.id)

    async def _full_body(self) -> list[bytes]:
        async for _ in self._deltas(self._formatter.keep):
            pass
        parts = []
        for part in self._formatter.body():
            parts.append(part)
            await self._yield_if_due()
        return parts

    async def _stream(self, scope: Scope) -> AsyncIterator[bytes]:
        problem = None
        try:
            if opening := self._formatter.opening():
                yield opening
            async for events in self._deltas(self._formatter.events):
                if events:
                    yield events
        except Exception as error:
            self._leave_queue()
            problem = describe(error)
            problem.note_in(scope)
        yield self._formatter.closing(problem)


def _unread_size(update: TokenUpdate) -> int:
    return 1 + len(update.logprobs or ())


async def _send_json(parts: list[bytes], send: Send) -> None:
    size = sum(map(len, parts))
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % size)]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    if size > _WRITE_BYTES:  # joining them would copy all at once
        while len(parts) > 1:
            await send({"type": "http.response.body", "body": parts.pop(0), "more_body": True})
            await asyncio.sleep(0)
    await send({"type": "http.response.body", "body": b"".join(parts)})
