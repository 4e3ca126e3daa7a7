"""What a request must pass before any route sees it: its key, and limits on its body."""

import asyncio
import secrets

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rankwise.comm._weights.protocol import PATH as PUSH_PATH
from rankwise.serve._api.errors import error_response

MAX_BODY_BYTES = 8 * 1024 * 1024
BODY_SILENCE_SECONDS = 60.0
_TOO_LARGE = f"the body is over the limit of {MAX_BODY_BYTES} bytes; send fewer or shorter prompts"


class Gate:
    def __init__(self, app: ASGIApp, api_key: str | None, weights_key: str | None) -> None:
        self._app, self._api_key, self._weights_key = app, api_key, weights_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, received, expects_body = Headers(scope=scope), 0, True

        async def receive_within_limit() -> Message:
            nonlocal received, expects_body
            try:
                # Once the body is here, this only waits for the client to hang up.
                async with asyncio.timeout(BODY_SILENCE_SECONDS if expects_body else None):
                    message = await receive()
            except TimeoutError:
                late = f"the body stalled for {BODY_SILENCE_SECONDS:g} s; send the request again"
                raise HTTPException(408, late) from None
            expects_body = message.get("more_body", False)
            received += len(message.get("body", b""))
            if received > MAX_BODY_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            return message

        answer = self._app
        kind, key = "API", self._api_key
        if scope["path"] == PUSH_PATH and self._weights_key is not None:
            kind, key = "weights", self._weights_key
        if scope["path"] != "/health" and not _is_authorised(headers, key):
            answer = error_response(
                401, f"give the server's {kind} key, as `Authorization: Bearer KEY`"
            )
        elif int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            answer = error_response(413, _TOO_LARGE)
        await answer(scope, receive_within_limit, send)


def _is_authorised(headers: Headers, key: str | None) -> bool:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    return key is None or (
        scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), key.encode())
    )
