"""The route that takes new weights. The ranks of a job meet here, and jobs take turns."""

import asyncio
import functools
from collections.abc import AsyncIterator

import msgspec
from fastapi import Request
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from rankwise.comm.runtime.failures import Failure, name_ranks
from rankwise.comm.runtime.resharding import (
    HEADERS,
    VERSION_HEADER,
    Done,
    Reply,
    Routes,
    UpdateRequest,
    push_mismatch,
    trainer_name,
)
from rankwise.comm.runtime.version import warn_of_mismatch
from rankwise.serve._api.timers import Timer
from rankwise.serve._api.waiting import on_this_loop, until_hang_up
from rankwise.serve._engine.protocol import CallOff, Push, PushNews
from rankwise.serve._errors import RequestError
from rankwise.serve._frontend.offers import push_of
from rankwise.serve._frontend.service import Service

MAX_OPEN_PUSHES = 16


class _Party:
    """The ranks of one push."""

    def __init__(self, first: UpdateRequest) -> None:
        self.job, self.size, self.timeout = first.job, first.world_size, first.timeout
        self.offers: dict[int, UpdateRequest] = {}
        self.replies: dict[int, asyncio.Queue[Reply]] = {}
        self.order: Push | None = None  # once all have come, and their model fits

    def missing_ranks(self) -> tuple[int, ...]:
        return tuple(rank for rank in range(self.size) if rank not in self.offers)


class Pushes:
    """Lives on the event loop. Only the first party in line has been sent to the engine."""

    def __init__(self, service: Service) -> None:
        self._service, self._switchboard = service, service.switchboard
        self._timers: dict[_Party, Timer] = {}  # of all that are open
        self._line: list[_Party] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        host = request.client.host if request.client else "its host"
        mismatch = push_mismatch("the trainer", host, request.headers.get(VERSION_HEADER))
        offer = self._admit(await request.body(), mismatch)
        if mismatch:
            warn_of_mismatch(mismatch)
        party, replies = self._join(offer)
        try:
            answer = StreamingResponse(_lines(replies), 200, HEADERS, "application/x-ndjson")
            await until_hang_up(answer.stream_response(send), receive)
        finally:
            self._call_off(party, Failure("broken", f"{trainer_name(offer.rank)} died or gave up"))

    def _admit(self, body: bytes, mismatch: str | None) -> UpdateRequest:
        try:
            offer = msgspec.json.decode(body, type=UpdateRequest)
        except msgspec.DecodeError as error:
            raise RequestError(
                f"the push can't be read ({error!s:.200}); send it with comm.push_weights, from "
                f"the server's version of Rankwise{f' ({mismatch})' if mismatch else ''}"
            ) from None
        if self._switchboard.failure is not None:
            raise self._switchboard.failure.error()
        if len(self._timers) >= MAX_OPEN_PUSHES and self._gathering(offer.job) is None:
            raise HTTPException(429, f"{MAX_OPEN_PUSHES} pushes are open; try again after them")
        return offer

    def _gathering(self, job: str) -> _Party | None:
        return next((p for p in self._timers if p.job == job and len(p.offers) < p.size), None)

    def _join(self, offer: UpdateRequest) -> tuple[_Party, asyncio.Queue[Reply]]:
        party = self._gathering(offer.job)
        if party is not None and (offer.rank in party.offers or offer.world_size != party.size):
            self._end(party, Failure("broken", f"{trainer_name(offer.rank)} began another push"))
            party = None
        if party is None:
            party = _Party(offer)
            self._timers[party] = Timer(party.timeout, functools.partial(self._time_out, party))
        self._switchboard.on_push = on_this_loop(self._hear)
        party.offers[offer.rank], party.replies[offer.rank] = offer, asyncio.Queue()
        if len(party.offers) == party.size:
            self._queue(party)
        return party, party.replies[offer.rank]

    def _queue(self, party: _Party) -> None:
        order = push_of([party.offers[rank] for rank in range(party.size)], self._service.weights)
        if isinstance(order, Failure):
            self._end(party, order)
            return
        party.order = order
        self._line.append(party)
        if len(self._line) == 1:
            self._switchboard.engine.send(order)

    def _hear(self, news: PushNews | Exception) -> None:
        if isinstance(news, Exception):
            if self._line:
                self._switchboard.engine.send(CallOff(Failure("broken", str(news))))
            self._line.clear()
            for party in list(self._timers):
                self._end(party, Failure("broken", str(news)))
        elif self._line and isinstance(news, list):
            for rank, routes in enumerate(news):
                self._line[0].replies[rank].put_nowait(routes)
        elif self._line and not isinstance(news, list):
            self._end(self._line.pop(0), news)
            if self._line and self._line[0].order is not None:
                self._switchboard.engine.send(self._line[0].order)

    def _time_out(self, party: _Party) -> None:
        if missing := party.missing_ranks():
            cause = f"training {name_ranks(missing)} did not call push_weights; every rank must"
        elif party is not self._line[0]:
            cause = "it still waited for another push; raise timeout"
        else:
            cause = (
                "the weights were still on their way, or earlier requests still ran; look for a "
                "frozen process, or raise timeout"
            )
        message = f"the push was called off after {party.timeout:g} s: {cause}"
        self._call_off(party, Failure("late", message, missing))

    def _call_off(self, party: _Party, reason: Failure) -> None:
        if self._line and party is self._line[0]:
            self._switchboard.engine.send(CallOff(reason))  # which alone knows if it is too late
        elif party in self._timers:
            self._line = [other for other in self._line if other is not party]
            self._end(party, reason)

    def _end(self, party: _Party, outcome: Done | Failure) -> None:
        self._timers.pop(party).cancel()
        for replies in party.replies.values():
            replies.put_nowait(outcome)


async def _lines(replies: asyncio.Queue[Reply]) -> AsyncIterator[bytes]:
    while True:
        reply = await replies.get()
        yield msgspec.json.encode(reply) + b"\n"
        if not isinstance(reply, Routes):
            return
