"""What a request must pass before any route sees it: the API key, and a limit on its size."""

import secrets

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rankwise.serve._api.errors import error_response

MAX_BODY_BYTES = 8 * 1024 * 1024
_TOO_LARGE = f"the body is over the limit of {MAX_BODY_BYTES} bytes; send fewer or shorter prompts"


class Gate:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._key = None if api_key is None else api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, received = Headers(scope=scope), 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > MAX_BODY_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            return message

        answer = self._app
        if scope["path"] != "/health" and not self._is_authorised(headers):
            answer = error_response(
                401, "give the server's API key, as `Authorization: Bearer KEY`"
            )
        elif int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            answer = error_response(413, _TOO_LARGE)
        await answer(scope, receive_within_limit, send)

    def _is_authorised(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        return self._key is None or (
            scheme.lower() == "bearer" and secrets.compare_digest(key.encode("latin-1"), self._key)
        )
