"""Listening, and running the app until a signal or the engine's failure."""

import asyncio
import errno
import gc
import socket
import sys

import uvicorn

from rankwise.comm import ClosedError
from rankwise.serve._api.app import ApiOptions, make_app
from rankwise.serve._errors import SetupError
from rankwise.serve._frontend.service import Service
from rankwise.serve._frontend.switchboard import Switchboard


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
    def __init__(self, config: uvicorn.Config, switchboard: Switchboard, drain: float) -> None:
        super().__init__(config)
        self._switchboard, self._drain = switchboard, drain

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._switchboard.failure is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests that outlast the drain end with an error, not with a cut connection."""
        error = ClosedError("the server is shutting down; send the request again")
        asyncio.get_running_loop().call_later(self._drain, self._switchboard.interrupt, error)
        await super().shutdown(sockets)


def serve(service: Service, listener: socket.socket, options: ApiOptions, drain: int) -> None:
    """After SIGTERM or Ctrl-C, open requests may go on for `drain` seconds."""
    config = uvicorn.Config(
        make_app(service, options),
        lifespan="off",
        log_level="warning",
        ws="none",
        timeout_graceful_shutdown=drain + 1,
    )
    gc.freeze()  # or each full collection would stall the streams to walk torch and transformers
    host, port = listener.getsockname()[:2]
    address = f"[{host}]" if ":" in host else host
    print(f"Serving {options.names[0]} at http://{address}:{port}/v1", file=sys.stderr, flush=True)
    _Server(config, service.switchboard, drain).run([listener])
    if service.switchboard.failure is not None:
        raise service.switchboard.failure.error()
