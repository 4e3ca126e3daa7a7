"""Listening, and running the app until a signal or the engine's failure."""

import errno
import socket
import sys

import uvicorn

from rankwise.serve._api.app import make_app
from rankwise.serve._engine.service import Service
from rankwise.serve._errors import SetupError

# How long open requests may go on after SIGTERM or Ctrl-C.
DRAIN_SECONDS = 5


def listen(host: str, port: int) -> socket.socket:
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
    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self._service = service

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._service.engine.failure is not None


def serve(
    service: Service, listener: socket.socket, root: str, name: str, api_key: str | None
) -> None:
    config = uvicorn.Config(
        make_app(service, root, name, api_key),
        lifespan="off",
        log_level="warning",
        ws="none",
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    host, port = listener.getsockname()[:2]
    address = f"[{host}]" if ":" in host else host
    print(f"Serving {name} at http://{address}:{port}/v1", file=sys.stderr, flush=True)
    _Server(config, service).run([listener])
    if service.engine.failure is not None:
        raise service.engine.failure
