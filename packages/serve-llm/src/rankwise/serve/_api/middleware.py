"""Checking a request's API key, and its body's size and pace, before any route runs."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rankwise.comm.runtime.platform import now
from rankwise.comm.runtime.resharding import PATH as PUSH_PATH
from rankwise.serve._api.errors import Busy, error_response
from rankwise.serve._event_loop import timeout

MAX_BODY_BYTES = 8 * 1024 * 1024
BODY_SILENCE_SECONDS = 60.0
SLOWEST_BYTES_A_SECOND = 16 * 1024  # on average, after the silence that is allowed
SMALL_BODY_BYTES = 128 * 1024
MAX_BYTES_OF_LARGE_BODIES = 512 * 1024 * 1024  # of all open requests
_TOO_LARGE = f"the body is over the limit of {MAX_BODY_BYTES} bytes; send fewer or shorter prompts"


@dataclass
class _Body:
    start: float
    size: int = 0
    is_whole: bool = False

    @property
    def large_bytes(self) -> int:
        return self.size if self.size > SMALL_BODY_BYTES else 0

    def seconds_left(self) -> float:
        earned = self.size / SLOWEST_BYTES_A_SECOND
        return BODY_SILENCE_SECONDS - max(0.0, now() - self.start - earned)


class AuthAndLimits:
    def __init__(
        self,
        app: ASGIApp,
        api_keys: Sequence[str],
        weights_key: str | None,
        max_requests: float = math.inf,
    ) -> None:
        """`max_requests` limits requests with a body, to leave connections for the others."""
        self._app, self._api_keys, self._weights_key = app, api_keys, weights_key
        self._max_requests = max_requests
        self._requests = self._large_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, body = Headers(scope=scope), _Body(now())

        async def receive_within_limits() -> Message:
            # Once the body is here, this only waits for the client to hang up.
            return await (receive() if body.is_whole else self._receive_more(body, receive))

        answer = self._app
        kind, keys = "API", self._api_keys
        if scope["path"] == PUSH_PATH and self._weights_key is not None:
            kind, keys = "weights", [self._weights_key]
        if scope["path"] != "/health" and not _is_authorised(headers, keys):
            answer = error_response(
                401, f"give the server's {kind} key, as `Authorization: Bearer KEY`"
            )
        elif float(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            answer = error_response(413, _TOO_LARGE)
        try:
            await answer(scope, receive_within_limits, send)
        finally:
            self._requests -= body.is_whole
            self._large_bytes -= body.large_bytes

    async def _receive_more(self, body: _Body, receive: Receive) -> Message:
        try:
            async with timeout(body.seconds_left()):
                message = await receive()
        except TimeoutError:
            late = (
                f"the body stalled for {BODY_SILENCE_SECONDS:g} s, or came at under "
                f"{SLOWEST_BYTES_A_SECOND} bytes a second; send the request again"
            )
            raise HTTPException(408, late, {"Connection": "close"}) from None
        self._large_bytes -= body.large_bytes
        body.size += len(message.get("body", b""))
        self._large_bytes += body.large_bytes
        body.is_whole = not message.get("more_body", False)
        self._requests += body.is_whole
        if body.size > MAX_BODY_BYTES:
            raise HTTPException(413, _TOO_LARGE)
        if body.large_bytes and self._large_bytes > MAX_BYTES_OF_LARGE_BODIES:
            raise Busy(f"large bodies are at their limit of {MAX_BYTES_OF_LARGE_BODIES} bytes")
        if self._requests > self._max_requests:
            raise Busy(f"the server is at its limit of {self._max_requests} open requests")
        return message


def _is_authorised(headers: Headers, keys: Sequence[str]) -> bool:
    """Either header will do, since Anthropic's SDK may send both, with different keys."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return not keys or any(
        secrets.compare_digest(each.encode("latin-1"), key.encode())
        for each in given
        for key in keys
    )
