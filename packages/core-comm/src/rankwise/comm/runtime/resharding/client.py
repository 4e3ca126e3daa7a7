"""A training rank's one HTTP request to a server."""

import contextlib
import http.client
import socket
from collections.abc import Callable, Iterator
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec

from rankwise.comm._errors import CollectiveTimeoutError, PeerLostError, RankwiseError, SetupError
from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.platform import now, raise_if_shortage
from rankwise.comm.runtime.resharding import protocol
from rankwise.comm.runtime.resharding.protocol import Done, Reply, Routes, UpdateRequest
from rankwise.comm.runtime.threads import start_call, wait_for_futures

T = TypeVar("T")

# The server times a push out itself, since it knows which rank was late. The client waits this much
# longer for that report.
_GRACE_SECONDS = 5.0
_CONNECTIONS = {
    "http": (http.client.HTTPConnection, 80),
    "https": (http.client.HTTPSConnection, 443),
}
_REMEDIES = {
    401: "give the key that the server got as --weights-key, and check that it got one",
    404: "check the URL, and start the server with --weights-key",
}


class PushClient:
    """Follows no redirect and uses no proxy, so the key goes to `url` alone."""

    def __init__(self, url: str, key: str, timeout: float) -> None:
        parts = urlsplit(url)
        if parts.scheme not in _CONNECTIONS or not parts.hostname:
            raise ValueError(f"url must be like http://127.0.0.1:8000, not {url!r}")
        if not (isinstance(key, str) and key and key.isprintable()):
            raise ValueError("key must be the text that the server got as --weights-key")
        self.host, self._server = parts.hostname, f"the server at {url}"
        self._path = parts.path.rstrip("/").removesuffix("/v1") + protocol.PATH
        self._authorization = f"Bearer {key}".encode()
        self._seconds = timeout + _GRACE_SECONDS
        self._ends_at = now() + self._seconds
        kind, port = _CONNECTIONS[parts.scheme]
        self._connection: http.client.HTTPConnection = kind(
            self.host, parts.port or port, timeout=self._seconds
        )
        self._socket: socket.socket | None = None
        self._opened = contextlib.ExitStack()
        self._opened.callback(self._connection.close)

    def send(self, request: UpdateRequest) -> None:
        headers = {"Authorization": self._authorization, "Content-Type": b"application/json"}

        def post() -> http.client.HTTPResponse:
            body = msgspec.json.encode(request)
            self._connection.request("POST", self._path, body, {**headers, **protocol.HEADERS})
            return self._connection.getresponse()

        with self._explaining():
            self._connection.connect()
            self._connection.sock.settimeout(None)
            self._socket = self._connection.sock
            self._response = self._opened.enter_context(self._with_deadline(post))
            if (status := self._response.status) != 200:
                body = self._with_deadline(lambda: self._response.read(1000))
                remedy = _REMEDIES.get(status) or body.decode(errors="replace")
                raise SetupError(f"{self._server} answered {status}; {remedy}")
        version = self._response.getheader(protocol.VERSION_HEADER)
        protocol.note_version("the server", self.host, version)

    def reply(self) -> Routes | Done:
        with self._explaining():
            if not (line := self._with_deadline(self._response.readline)):
                raise ConnectionError("it hung up")
        try:
            reply: Reply = msgspec.json.decode(line, type=Reply)
        except msgspec.DecodeError as error:
            raise RankwiseError(
                f"{self._server} gave an answer that can't be read ({error}); check the URL, and "
                "run the same version of Rankwise in the trainer and the server"
            ) from None
        if isinstance(reply, Failure):
            raise reply.error()
        return reply

    def raise_cause(self) -> None:
        """After a channel has broken, waits briefly for the server's error, which says why."""
        self._ends_at = min(self._ends_at, now() + _GRACE_SECONDS)
        try:
            self.reply()
        except CollectiveTimeoutError:
            if now() < self._ends_at:  # the server reported a timeout, and didn't just stay silent
                raise

    def _with_deadline(self, call: Callable[[], T]) -> T:
        """Runs `call` on another thread, since a socket's own timeout would count a suspension."""
        answer = start_call("rankwise-push", call)
        if not wait_for_futures([answer], self._ends_at - now()):
            raise TimeoutError
        return answer.result()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise CollectiveTimeoutError(
                f"{self._server} did not finish the push within {self._seconds:g} s; look for a "
                "frozen process. Its responses say which weights it has"
            ) from None
        except (OSError, http.client.HTTPException) as error:
            raise_if_shortage(error)
            raise PeerLostError(
                f"{self._server} died or can't be reached ({error}); check that it runs"
            ) from None

    def close(self) -> None:
        if self._socket is not None:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # unblocks a call that timed out
        self._opened.close()
