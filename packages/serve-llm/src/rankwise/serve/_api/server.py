"""Listening, and running the app until a signal or the engine's failure."""

import contextlib
import errno
import gc
import socket
import ssl
from collections.abc import Iterator
from dataclasses import dataclass

import uvicorn

from rankwise.comm import ClosedError, SetupError
from rankwise.serve._api.app import make_app
from rankwise.serve._api.connections import Connections, connection_limit
from rankwise.serve._api.cors import allowed_origins, with_cors
from rankwise.serve._api.options import ApiOptions, ListenerOptions
from rankwise.serve._api.root_path import path_prefix, with_root_path
from rankwise.serve._api.tls import tls_context
from rankwise.serve._event_loop import Timer
from rankwise.serve._frontend.replicas.replica_set import Engines
from rankwise.serve._frontend.service import Service
from rankwise.serve._log import log

_TICKS_A_SECOND = 10  # uvicorn's
_CONNECTIONS_BEYOND_THE_QUEUE = 4096


@dataclass(frozen=True)
class ListeningPort:
    socket: socket.socket
    tls: ssl.SSLContext | None

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        address = f"[{host}]" if ":" in host else host
        return f"{'https' if self.tls else 'http'}://{address}:{port}"


@contextlib.contextmanager
def listen(host: str, port: int, options: ListenerOptions) -> Iterator[ListeningPort]:
    """Checks all the options, so that a mistake is reported before the model loads."""
    allowed_origins(options)
    path_prefix(options.root_path)
    tls = tls_context(options)
    with _bind(host, port) as bound:
        yield ListeningPort(bound, tls)


def _bind(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(
                f"port {port} on {host} is in use; choose another with --port"
            ) from error
        raise SetupError(
            f"cannot listen on {host}:{port} ({error}); check --host and --port"
        ) from error


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, client: Engines, connections: Connections, drain: float
    ) -> None:
        super().__init__(config)
        self._client, self._connections, self._drain = client, connections, drain

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_A_SECOND == 0:
            self._connections.drop_overdue()
        return await super().on_tick(counter) or self._client.failure is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests that outlast the drain end with an error, not with a cut connection."""
        error = ClosedError("the server is shutting down; send the request again")
        Timer(self._drain, lambda: self._client.interrupt(error))
        Timer(self._drain + 1, self._connections.drop_all)  # which ends their requests too
        await super().shutdown(sockets)


def serve(
    service: Service,
    listener: ListeningPort,
    options: ApiOptions,
    listening: ListenerOptions,
    drain: int,
) -> None:
    """After SIGTERM or Ctrl-C, open requests may go on for `drain` seconds."""
    most = connection_limit(options.max_queued_seqs + _CONNECTIONS_BEYOND_THE_QUEUE)
    connections = Connections(most, listener.tls)
    # The other connections are for /health, and for answering new requests with 429.
    app = make_app(service, options, max_requests=most - most // 8)
    config = uvicorn.Config(
        with_cors(with_root_path(app, listening.root_path), listening),
        http=connections.protocol,  # type: ignore[arg-type]
        lifespan="off",
        log_level="error",  # any client could fill the log with warnings
        log_config=None,  # its lines go to our log
        ws="none",
    )
    gc.freeze()  # or each full collection would stall the streams to walk torch and transformers
    # With no time in front: scripts wait for a line that starts so, and read the port from it.
    log(f"Serving {options.names[0]} at {listener.url}/v1", stamped=False)
    _Server(config, service.engine_client, connections, drain).run([listener.socket])
    if service.engine_client.failure is not None:
        raise service.engine_client.failure.error()
