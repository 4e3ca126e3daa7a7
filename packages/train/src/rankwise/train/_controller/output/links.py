"""Connects a worker's standard streams to descriptors that the driver reads."""

import contextlib
import os
import secrets
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from rankwise.comm.runtime.failures import PAUSE_SECONDS, Deadline
from rankwise.comm.runtime.platform import Place, address_family, explaining_shortages
from rankwise.comm.runtime.threads import start_call
from rankwise.comm.runtime.workers import WorkerHandle
from rankwise.train._worker import output

_TOKEN_BYTES = 16
_TOKEN_SECONDS = 2.0

# Takes a stream's name and the descriptor to read it from.
_OnOpen = Callable[[str, int], None]


@explaining_shortages()
def connect_pipes(worker: WorkerHandle, on_open: _OnOpen) -> Future[None]:
    with contextlib.ExitStack() as writers:
        paths = []
        for name in output.STREAMS:
            reader, writer = os.pipe()
            writers.callback(os.close, writer)
            paths.append(f"/proc/{os.getpid()}/fd/{writer}")
            on_open(name, reader)
        connected = worker.execute_async(output.connect, paths)
        held = writers.pop_all()
    connected.add_done_callback(lambda _: held.close())
    return connected


@explaining_shortages()
def connect_sockets(worker: WorkerHandle, on_open: _OnOpen) -> Future[None]:
    """Listens until the worker has connected. A token tells its connections from any other."""
    ip = Place.here().listen_address([worker.place])
    tokens = [secrets.token_bytes(_TOKEN_BYTES) for _ in output.STREAMS]
    with contextlib.ExitStack() as owned:
        listener = owned.enter_context(socket.create_server((ip, 0), family=address_family(ip)))
        port = listener.getsockname()[1]
        addresses = [output.OutputSocket(ip, port, token) for token in tokens]
        connected = worker.execute_async(output.connect, addresses)
        owned.pop_all()
    start_call("rankwise-output-accept", _accept, listener, tokens, connected, on_open)
    return connected


def _accept(
    listener: socket.socket, tokens: Sequence[bytes], connected: Future[None], on_open: _OnOpen
) -> None:
    awaited = dict(zip(output.STREAMS, tokens, strict=True))
    deadline = Deadline(output.CONNECT_SECONDS)
    with listener:
        listener.settimeout(PAUSE_SECONDS)
        while awaited and not deadline.passed():
            if not connected.done():
                deadline = Deadline(output.CONNECT_SECONDS)
            elif connected.exception():
                return
            with contextlib.suppress(OSError), listener.accept()[0] as link:
                link.settimeout(_TOKEN_SECONDS)
                given = link.recv(_TOKEN_BYTES)
                for name in [n for n, t in awaited.items() if secrets.compare_digest(given, t)]:
                    del awaited[name]
                    on_open(name, link.detach())
