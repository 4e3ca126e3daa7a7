"""The /push_weights route. It gathers each training job's ranks, and runs one push at a time."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable
from typing import Protocol

import msgspec
from fastapi import Request
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from rankwise.comm import SetupError
from rankwise.comm.runtime.failures import Failure, name_ranks
from rankwise.comm.runtime.resharding import (
    HEADERS,
    VERSION_HEADER,
    Done,
    Reply,
    Routes,
    UpdateRequest,
    note_version,
    trainer_name,
)
from rankwise.serve._errors import RequestError
from rankwise.serve._event_loop import Timer, threadsafe_callback, until_disconnect
from rankwise.serve._models.loaders.weights import Weights
from rankwise.serve._weight_update.adapter_update import AdapterLoader, AdapterUpdate, check_adapter
from rankwise.serve._weight_update.protocol import AbortPush, PushEvent, StartPush
from rankwise.serve._weight_update.validation import check_agreement, validate_update

MAX_OPEN_PUSHES = 16


class _EngineClient(Protocol):
    failure: Failure | None
    on_push: Callable[[PushEvent | Exception], None]

    def send(self, command: StartPush | AbortPush, /) -> None: ...


class _PushGroup:
    """The training ranks of one push."""

    def __init__(self, first: UpdateRequest) -> None:
        self.job, self.size, self.timeout = first.job, first.world_size, first.timeout
        self.requests: dict[int, UpdateRequest] = {}
        self.replies: dict[int, asyncio.Queue[Reply]] = {}
        self.command: StartPush | None = None  # for weights, once all ranks have been validated
        self.adapter_update: AdapterUpdate | None = None  # for an adapter, once it has begun

    def by_rank(self) -> list[UpdateRequest]:
        return [self.requests[rank] for rank in range(self.size)]

    def missing_ranks(self) -> tuple[int, ...]:
        return tuple(rank for rank in range(self.size) if rank not in self.requests)


class WeightUpdateEndpoint:
    """Runs on the event loop. Only the first group in the queue has begun."""

    def __init__(
        self, engine: _EngineClient, weights: Weights, adapters: AdapterLoader, silence: float
    ) -> None:
        self._engine, self._weights, self._adapters = engine, weights, adapters
        self._silence_seconds = silence
        self._timers: dict[_PushGroup, Timer] = {}  # one for each open push
        self._queue: list[_PushGroup] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = Request(scope, receive)
        host = http.client.host if http.client else "its host"
        mismatch = note_version("the trainer", host, http.headers.get(VERSION_HEADER))
        request = self._parse(await http.body(), mismatch)
        group, replies = self._join(request)
        try:
            response = StreamingResponse(_json_lines(replies), 200, HEADERS, "application/x-ndjson")
            await until_disconnect(response.stream_response(send), receive)
        finally:
            self._abort(group, Failure("broken", f"{trainer_name(request.rank)} died or gave up"))

    def _parse(self, body: bytes, mismatch: str | None) -> UpdateRequest:
        try:
            request = msgspec.json.decode(body, type=UpdateRequest)
        except msgspec.DecodeError as error:
            raise RequestError(
                f"the push can't be read ({error!s:.200}); send it with comm.push_weights, from "
                f"the server's version of Rankwise{f' ({mismatch})' if mismatch else ''}"
            ) from None
        if self._engine.failure is not None:
            raise self._engine.failure.error()
        if len(self._timers) >= MAX_OPEN_PUSHES and self._incomplete_group(request.job) is None:
            raise HTTPException(429, f"{MAX_OPEN_PUSHES} pushes are open; try again after them")
        return request

    def _incomplete_group(self, job: str) -> _PushGroup | None:
        groups = (g for g in self._timers if g.job == job and len(g.requests) < g.size)
        return next(groups, None)

    def _join(self, request: UpdateRequest) -> tuple[_PushGroup, asyncio.Queue[Reply]]:
        group = self._incomplete_group(request.job)
        if group and (request.rank in group.requests or request.world_size != group.size):
            self._end(group, Failure("broken", f"{trainer_name(request.rank)} began another push"))
            group = None
        if group is None:
            group = _PushGroup(request)
            self._timers[group] = Timer(group.timeout, functools.partial(self._time_out, group))
        self._engine.on_push = threadsafe_callback(self._on_event)
        group.requests[request.rank], group.replies[request.rank] = request, asyncio.Queue()
        if len(group.requests) == group.size:
            self._enqueue(group)
        return group, group.replies[request.rank]

    def _enqueue(self, group: _PushGroup) -> None:
        requests = group.by_rank()
        try:
            check_agreement(requests)
            if requests[0].merged:
                self._adapters.check_merged()
            if requests[0].adapter is None:
                group.command = validate_update(requests, self._weights)
            else:
                check_adapter(requests, self._adapters)
        except SetupError as error:
            self._end(group, Failure("refused", str(error)))
            return
        self._queue.append(group)
        if len(self._queue) == 1:
            self._begin(group)

    def _begin(self, group: _PushGroup) -> None:
        if group.command is not None:
            self._engine.send(group.command)
        else:
            group.adapter_update = AdapterUpdate(
                group.by_rank(), self._adapters, self._silence_seconds, self._engine.on_push
            )

    def _on_event(self, event: PushEvent | Exception) -> None:
        if isinstance(event, Exception):
            if self._queue:
                self._abort(self._queue[0], Failure("broken", str(event)))
            self._queue.clear()
            for group in list(self._timers):
                self._end(group, Failure("broken", str(event)))
        elif self._queue and isinstance(event, list):
            for rank, routes in enumerate(event):
                self._queue[0].replies[rank].put_nowait(routes)
        elif self._queue and not isinstance(event, list):
            self._end(self._queue.pop(0), event)
            if self._queue:
                self._begin(self._queue[0])

    def _time_out(self, group: _PushGroup) -> None:
        if missing := group.missing_ranks():
            cause = f"training {name_ranks(missing)} did not call push_weights; every rank must"
        elif group is not self._queue[0]:
            cause = "it still waited for another push; raise timeout"
        else:
            cause = (
                "the weights were still on their way, or earlier requests still ran; look for a "
                "frozen process, or raise timeout"
            )
        message = f"the push was called off after {group.timeout:g} s: {cause}"
        self._abort(group, Failure("late", message, missing))

    def _abort(self, group: _PushGroup, reason: Failure) -> None:
        if group.adapter_update is not None:
            group.adapter_update.abort(reason)
        elif self._queue and group is self._queue[0]:
            self._engine.send(AbortPush(reason))  # only the engine knows if it is too late
        elif group in self._timers:
            self._queue = [other for other in self._queue if other is not group]
            self._end(group, reason)

    def _end(self, group: _PushGroup, outcome: Done | Failure) -> None:
        self._timers.pop(group).cancel()
        for replies in group.replies.values():
            replies.put_nowait(outcome)


async def _json_lines(replies: asyncio.Queue[Reply]) -> AsyncIterator[bytes]:
    while True:
        reply = await replies.get()
        yield msgspec.json.encode(reply) + b"\n"
        if not isinstance(reply, Routes):
            return
