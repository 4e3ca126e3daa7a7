"""Limits and deadlines on connections, so that no client can starve the others."""

import contextlib
import json
import ssl
from asyncio import Transport
from collections import OrderedDict
from typing import Any, NoReturn, cast

from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from rankwise.comm.runtime.platform import descriptor_limit, now, open_descriptors, unsent_bytes
from rankwise.serve._api.errors import ApiError
from rankwise.serve._api.tls import TlsTransport

HEADER_SECONDS = 20.0  # from connecting, or from the last answer, to the end of the next headers
UNREAD_SECONDS = 60.0
MAX_HEADER_BYTES = 64 * 1024
MAX_HEADERS = 256
MAX_BODY_PIECES = 32_768
MAX_PIPELINED = 64
_CHUNK_FRAMING_BYTES = 16
_SPARE_DESCRIPTORS = 64  # for grammar checks, new workers, and connections that are closing
_FEWEST_CONNECTIONS = 8

_LARGE_HEADERS = f"a request may have {MAX_HEADERS} headers, of {MAX_HEADER_BYTES} bytes in all"


def connection_limit(wanted: int) -> int:
    """Fewer than `wanted` if this process would run out of file descriptors first."""
    free = descriptor_limit() - open_descriptors()
    return max(_FEWEST_CONNECTIONS, min(wanted, free - _SPARE_DESCRIPTORS))


class Connections:
    """The open connections. At the limit, a new one replaces the one idle longest."""

    def __init__(self, most: int, tls: ssl.SSLContext | None = None) -> None:
        self._most, self._tls = most, tls
        self._open: set[Connection] = set()
        # Connections that wait for the client to send or to read, longest idle first.
        self._idle: OrderedDict[Connection, None] = OrderedDict()

    def protocol(self, **arguments: Any) -> "Connection":
        """What uvicorn calls for each new connection."""
        if self._tls is None:
            return Connection(self, **arguments)
        return TlsConnection(self, self._tls, **arguments)

    def add(self, connection: "Connection") -> None:
        self._open.add(connection)
        self.note_activity(connection)
        if len(self._open) > self._most:
            self._drop(self._replaced_by(connection))

    def _replaced_by(self, newcomer: "Connection") -> "Connection":
        if (longest_idle := next(iter(self._idle))) is not newcomer:
            return longest_idle
        # Only POSTs have a limit of their own, so a burst of others can keep every connection busy.
        others = (each for each in self._open if each is not newcomer and not each.answers_post())
        return next(others, newcomer)

    def note_activity(self, connection: "Connection") -> None:
        self._idle.pop(connection, None)
        if connection in self._open and connection.waits_for_client():
            self._idle[connection] = None

    def remove(self, connection: "Connection") -> None:
        self._open.discard(connection)
        self._idle.pop(connection, None)

    def drop_overdue(self) -> None:
        """Call it about once a second."""
        time = now()
        for connection in [each for each in self._open if each.is_overdue(time)]:
            self._drop(connection)

    def drop_all(self) -> None:
        for connection in list(self._open):
            self._drop(connection)

    def _drop(self, connection: "Connection") -> None:
        self.remove(connection)
        connection.transport.abort()


class Connection(HttpToolsProtocol):
    """Adds the limits that uvicorn lacks. Those on a body are in `middleware.py`."""

    def __init__(self, connections: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._connections = connections
        self._unanswered: list[RequestResponseCycle] = []
        self._header_bytes = self._pieces = self._unread_bytes = 0
        self._since = now()  # of the last answer, or the client's last reading
        self._refusal: tuple[int, str] | None = None

    def waits_for_client(self) -> bool:
        return not self._unanswered or self._unanswered[0].more_body or self.flow.write_paused

    def answers_post(self) -> bool:
        return any(cycle.scope["method"] == "POST" for cycle in self._unanswered[:1])

    def is_overdue(self, time: float) -> bool:
        if (unread := self._count_unread()) != self._unread_bytes:
            self._unread_bytes, self._since = unread, time
        if unread:
            return time - self._since > UNREAD_SECONDS
        return not self._unanswered and time - self._since > HEADER_SECONDS

    def _count_unread(self) -> int:
        """Includes the kernel's send buffer, where a slow client's reading shows first."""
        if unread := self.transport.get_write_buffer_size():
            with contextlib.suppress(OSError):
                unread += unsent_bytes(self.transport.get_extra_info("socket"))
        return unread

    def connection_made(self, transport: Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.remove(self)
        for cycle in self._unanswered:  # uvicorn tells only the last of pipelined requests
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)  # `on_body` subtracts the body's bytes
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self._close_with_error(431, _LARGE_HEADERS)
        self._connections.note_activity(self)

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= MAX_HEADERS:
            self._refuse(431, _LARGE_HEADERS)
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if len(self.url) + sum(len(name + x) for name, x in self.headers) > MAX_HEADER_BYTES:
            self._refuse(431, _LARGE_HEADERS)
        if len(self._unanswered) >= MAX_PIPELINED:
            self._refuse(429, f"{MAX_PIPELINED} requests on this connection await their answers")
        super().on_headers_complete()
        self._unanswered.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._header_bytes -= len(body) + _CHUNK_FRAMING_BYTES
        self._pieces += 1
        if self._pieces > MAX_BODY_PIECES:
            self._refuse(413, f"the body has over {MAX_BODY_PIECES} chunks; send larger ones")
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = self._pieces = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        del self._unanswered[:1]
        self._since = now()
        super().on_response_complete()
        self._connections.note_activity(self)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._connections.note_activity(self)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._connections.note_activity(self)

    def timeout_keep_alive_handler(self) -> None:
        """Disabled, because uvicorn's timer counts suspended time. `is_overdue` replaces it."""

    def _refuse(self, status: int, message: str) -> NoReturn:
        """An exception stops the parser, and uvicorn then calls `send_400_response`."""
        self._refusal = (status, message)
        raise ValueError(message)

    def send_400_response(self, msg: str) -> None:
        self._close_with_error(*self._refusal or (400, "the request is not valid HTTP/1.1"))

    def _close_with_error(self, status: int, message: str) -> None:
        # Otherwise the client would take this for the response to an earlier request.
        if all(cycle.more_body and not cycle.response_started for cycle in self._unanswered):
            self.transport.write(_last_response(status, message))
        for cycle in self._unanswered:
            cycle.disconnected = True
        self.transport.close()


class TlsConnection(Connection):
    """Its handshake counts as part of the first request's headers."""

    def __init__(self, connections: Connections, context: ssl.SSLContext, **arguments: Any) -> None:
        super().__init__(connections, **arguments)
        self._context = context

    def connection_made(self, transport: Transport) -> None:  # type: ignore[override]
        self._tls = TlsTransport(transport, self._context)
        super().connection_made(cast(Transport, self._tls))

    def data_received(self, data: bytes) -> None:
        try:
            plain = self._tls.decrypt(data)
        except ssl.SSLError as error:
            if getattr(error, "reason", None) == "HTTP_REQUEST":
                self._tls.tcp.write(_last_response(400, "this port takes TLS; use https://"))
            self._tls.close()
        else:
            super().data_received(plain)


def _last_response(status: int, message: str) -> bytes:
    body = json.dumps(ApiError(status, message).for_openai()).encode()
    head = b"content-type: application/json\r\ncontent-length: %d\r\n" % len(body)
    return STATUS_LINE[status] + head + b"connection: close\r\n\r\n" + body
