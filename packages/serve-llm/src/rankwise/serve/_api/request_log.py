"""An id and a line in the log for each request. The line never holds a prompt or an answer."""

import json
import logging
import re
import time
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rankwise.serve._log import logger

HUNG_UP = 499  # nginx's status for it
_KEY = "rankwise.record"
_PLAIN = re.compile(r"[\w.:/@+,-]{1,128}", re.ASCII)
_MOST_UNKNOWN_FIELDS = 256


@dataclass
class RequestRecord:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    status: int = HUNG_UP  # of an error in mid-stream too
    details: dict[str, object] = field(default_factory=dict)

    def adopt_id(self, given: str | None) -> None:
        """It goes into a header and the log, so only a plain one is taken."""
        if given is not None and _PLAIN.fullmatch(given):
            self.id = given


def record_of(scope: Scope) -> RequestRecord:
    record: RequestRecord = scope.get(_KEY) or RequestRecord()
    return record


class RequestLog:
    def __init__(
        self,
        app: ASGIApp,
        is_on: bool,
        unlogged_paths: Collection[str],
        count: Callable[[Scope, int], None],
    ) -> None:
        """The server's own errors are logged in any case. `count` gets each request's status."""
        self._app, self._is_on, self._unlogged, self._count = app, is_on, unlogged_paths, count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, record = time.monotonic(), RequestRecord()
        record.adopt_id(Headers(scope=scope).get("x-request-id"))
        scope[_KEY] = record

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", record.id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            record.status = 500
            raise
        finally:
            self._count(scope, record.status)
            if scope["path"] not in self._unlogged and (self._is_on or record.status >= 500):
                record.details["total"] = milliseconds(time.monotonic() - start)
                logger.log(_level(record.status), "%s", _line(scope, record))


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.0f}ms"


def _level(status: int) -> int:
    return logging.ERROR if status >= 500 else logging.WARNING if status >= 400 else logging.INFO


def _line(scope: Scope, record: RequestRecord) -> str:
    client = scope.get("client") or ["-"]
    details = {"id": record.id, "client": client[0], **record.details}
    pairs = " ".join(f"{name}={_as_text(str(value))}" for name, value in details.items())
    return f"{scope['method']} {_as_text(scope['path'])} {record.status} {pairs}"


def _as_text(value: str) -> str:
    """Quotes what could pass for another field or another line."""
    return value if _PLAIN.fullmatch(value) else json.dumps(value[:400])


class UnknownFieldLog:
    """Reports each name once, and only so many names, since any client can make up more."""

    def __init__(self) -> None:
        self._reported: set[str] = set()

    def report(self, names: set[str], path: str) -> None:
        for name in sorted(names - self._reported)[: _MOST_UNKNOWN_FIELDS - len(self._reported)]:
            self._reported.add(name)
            logger.warning(
                "Ignoring the unknown field %s of %s; --strict-requests refuses such requests",
                json.dumps(name),
                path,
            )
