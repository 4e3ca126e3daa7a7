"""The response to one generation request, of any route, whole or streamed."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from fastapi import Response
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
_STREAM_TYPE = (b"content-type", b"text/event-stream; charset=utf-8")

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
        self._events: deque[RequestEvent] = deque()
        self._arrival: asyncio.Future[None] | None = None  # while it waits for an event
        self._unread = 0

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
            await self._stream(scope, send)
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
        self._events.append(event)
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)
        if isinstance(event, TokenUpdate):
            self._unread += _unread_size(event)
            if event.finish_reason:
                self._dequeue(event.id)
            if self._unread > MAX_UNREAD and self._is_streamed and self._queued:
                self._leave_queue()
                behind = f"the client fell {MAX_UNREAD} tokens and logprobs behind the stream"
                self._events.append(RequestError(f"{behind}; read it faster", "stream"))

    def _dequeue(self, request_id: int) -> None:
        if request_id in self._queued:
            self._queued.remove(request_id)
            self._state.open_choices -= 1

    def _leave_queue(self) -> None:
        self._state.service.cancel(self._generation)
        self._state.open_choices -= len(self._queued)
        self._queued.clear()

    async def _present_some(self, present: Callable[[Delta], T], results: list[T]) -> None:
        """Lets other tasks run, and then adds `present(delta)` for one time slice of deltas.

        Those before an error are in `results` when it is raised.
        """
        events, generation = self._events, self._generation
        if events:
            await asyncio.sleep(0)
        else:
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        end = time.monotonic() + _TIME_SLICE_SECONDS
        while True:
            event = events.popleft()
            if (delta := self._state.service.process(generation, event)) is not None:
                request = generation.command.requests[delta.index]
                self._count(delta, request)
                if delta.prefill and (size := self._repeated_bytes(request)):
                    pool = self._state.pools.for_size(size)
                    results.append(await pool.run(partial(present, delta)))
                else:
                    results.append(present(delta))
            assert isinstance(event, TokenUpdate)  # or `process` has raised it
            self._unread -= _unread_size(event)
            if not (events and generation.open and time.monotonic() < end):
                return

    def _repeated_bytes(self, request: EngineRequest) -> int:
        """The size of a prompt that is long enough to be presented on a thread, or else 0."""
        if not self._formatter.repeats_prompt or len(request.prompt) <= _SHORT_PROMPT_TOKENS:
            return 0
        return len(request.prompt) * (1 + (request.prompt_logprobs or 0)) * _BYTES_A_LOGPROB

    def _count(self, delta: Delta, request: EngineRequest) -> None:
        self._facts.output_tokens += delta.token is not None
        self._timer.record(delta, request, self._generation.replica)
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
        while self._generation.open:
            await self._present_some(self._formatter.keep, [])
        parts, end = [], time.monotonic() + _TIME_SLICE_SECONDS
        for part in self._formatter.body():
            parts.append(part)
            if time.monotonic() > end:
                await asyncio.sleep(0)
                end = time.monotonic() + _TIME_SLICE_SECONDS
        return parts

    async def _stream(self, scope: Scope, send: Send) -> None:
        """Each token has its own event, and those that are ready together share one write."""
        await send({"type": "http.response.start", "status": 200, "headers": [_STREAM_TYPE]})
        problem, unsent = None, list[bytes]()
        try:
            unsent.append(self._formatter.opening())
            while self._generation.open:
                if body := b"".join(unsent):
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                unsent.clear()
                await self._present_some(self._formatter.events, unsent)
        except Exception as error:
            self._leave_queue()
            problem = describe(error)
            problem.note_in(scope)
        unsent.append(self._formatter.closing(problem))
        await send({"type": "http.response.body", "body": b"".join(unsent)})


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
