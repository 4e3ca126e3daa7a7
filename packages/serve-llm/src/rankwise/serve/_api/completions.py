"""Answering one completion request, whole or as a stream."""

import asyncio
import contextlib
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from rankwise.comm import RankwiseError
from rankwise.serve._api.errors import error_body, error_response, json_response
from rankwise.serve._engine.generation import Delta
from rankwise.serve._engine.scheduler import Update
from rankwise.serve._engine.service import Service
from rankwise.serve._params import SamplingParams

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Completion(Response):
    """It runs as the response, so that however that ends, the sequences are freed."""

    def __init__(
        self,
        service: Service,
        model: str,
        prompts: list[list[int]],
        params: SamplingParams,
        streams: bool,
        streams_usage: bool,
    ) -> None:
        super().__init__()
        self._service, self._streams, self._streams_usage = service, streams, streams_usage
        self._requests = [(prompt, params) for prompt in prompts]
        self._envelope = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._text_lengths = [0] * (len(prompts) * params.n)
        self._generated = 0
        self._news: asyncio.Queue[Update | Exception] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()

        def listener(news: Update | Exception) -> None:
            with contextlib.suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(self._news.put_nowait, news)

        self._generation = self._service.start(self._requests, listener)
        answering = asyncio.ensure_future(self._answer(scope, receive, send))
        hanging_up = asyncio.ensure_future(receive())  # the body is read: only a disconnect is left
        try:
            await asyncio.wait([answering, hanging_up], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            hanging_up.cancel()
            self._generation.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._streams:
            await StreamingResponse(self._events(), media_type="text/event-stream").stream_response(
                send
            )
            return
        try:
            response = json_response(await self._whole())
        except Exception as error:
            response = error_response(500, _describe(error))
        await response(scope, receive, send)

    async def _choices(self) -> AsyncIterator[Json]:
        """One for each token."""
        while self._generation.open:
            if delta := self._generation.absorb(await self._news.get()):
                self._generated += 1
                yield {
                    "index": delta.index,
                    "text": delta.text,
                    "logprobs": self._logprobs(delta),
                    "finish_reason": delta.finish_reason,
                }
                self._text_lengths[delta.index] += len(delta.text)

    def _logprobs(self, delta: Delta) -> Json | None:
        if delta.logprobs is None:
            return None
        text_of = self._service.tokenizer.token_text
        top: dict[str, float] = {}
        for token, logprob, _ in sorted(delta.logprobs, key=lambda entry: entry[2]):
            # Several tokens may have one text.
            top.setdefault(text_of(token), max(logprob, _LOWEST_LOGPROB))
        return {
            "tokens": [text_of(delta.token)],
            "token_logprobs": [max(delta.logprobs[0][1], _LOWEST_LOGPROB)],
            "top_logprobs": [top],
            "text_offset": [self._text_lengths[delta.index]],
        }

    async def _whole(self) -> Json:
        choices: dict[int, Json] = {}
        async for piece in self._choices():
            choice = choices.setdefault(piece["index"], piece)
            if choice is not piece:
                choice["text"] += piece["text"]
                choice["finish_reason"] = piece["finish_reason"]
                for name, values in (piece["logprobs"] or {}).items():
                    choice["logprobs"][name] += values
        in_order = [choices[index] for index in sorted(choices)]
        return {**self._envelope, "choices": in_order, "usage": self._usage()}

    async def _events(self) -> AsyncIterator[bytes]:
        try:
            async for choice in self._choices():
                if choice["text"] or choice["logprobs"] or choice["finish_reason"]:
                    yield _event({**self._envelope, "choices": [choice]})
            if self._streams_usage:
                yield _event({**self._envelope, "choices": [], "usage": self._usage()})
        except Exception as error:
            yield _event(error_body(500, _describe(error)))
        yield b"data: [DONE]\n\n"

    def _usage(self) -> Json:
        prompt_tokens = sum(len(prompt) for prompt, _ in self._requests)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": prompt_tokens + self._generated,
        }


def _event(body: Json) -> bytes:
    return f"data: {json.dumps(body)}\n\n".encode()


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, RankwiseError) else f"{type(error).__name__}: {error}"
