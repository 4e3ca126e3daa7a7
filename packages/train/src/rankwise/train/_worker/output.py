"""Points a worker's descriptors 1 and 2 at the driver, for the rest of the worker's life.

No thread of the worker carries the output, so nothing that was written is lost when it dies.
"""

import contextlib
import faulthandler
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple, TextIO

from rankwise.comm import PeerLostError
from rankwise.comm.runtime import platform

STREAMS = {"stdout": 1, "stderr": 2}
# Follows a function's output on each stream.
END_MARK = b"\0rankwise: the function has ended\0"
CONNECT_SECONDS = 30.0
_KEEPALIVE_SECONDS = 60  # so that no firewall forgets the link of a quiet rank

# It outlives the worker, and is not its child. If the link is lost it goes on reading, so that
# writes still succeed. The worker can't write to the socket itself: /dev/stdout would not open.
# A scheduler may signal every process of the job, and the function must still be able to print.
_RELAY = "trap '' TERM HUP USR1 USR2; exec 3<&0; (cat; exec cat >/dev/null) <&3 &"


class OutputSocket(NamedTuple):
    ip: str
    port: int
    token: bytes


# The path of a pipe in the driver, or where a driver on another host listens.
OutputAddress = str | OutputSocket

_pipes: dict[str, int] = {}
_streams: dict[str, TextIO] = {}
# Streams that a function put in place of ours. Freeing one would close what it wraps.
_replaced: list[TextIO] = []


def connect(addresses: Sequence[OutputAddress]) -> None:
    """Takes an address for each of `STREAMS`."""
    with platform.explaining_shortages():
        for name, address in zip(STREAMS, addresses, strict=True):
            if isinstance(address, str):
                _pipes[name] = os.open(address, os.O_WRONLY)
            else:
                _pipes[name] = _start_relay(address)
    _flush()
    platform.line_buffer_c_stdout()
    redirect()
    _enable_crash_reports()
    # A child's crash would pass for this process's.
    os.register_at_fork(after_in_child=faulthandler.disable)


def _start_relay(address: OutputSocket) -> int:
    try:
        link = socket.create_connection((address.ip, address.port), CONNECT_SECONDS)
    except (ConnectionError, TimeoutError) as error:
        raise PeerLostError(
            f"the driver can't be reached at {platform.join_host_port(address.ip, address.port)} "
            f"({error}); check that no firewall stands between the hosts",
            -1,
        ) from error
    reader, writer = os.pipe()
    with link, open(reader, "rb") as source:
        link.setblocking(True)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
        link.sendall(address.token)
        subprocess.run(
            _RELAY,
            shell=True,
            check=True,
            stdin=source,
            stdout=link.fileno(),
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath},
            start_new_session=True,
        )
    return writer


def redirect() -> None:
    """Called for each attempt, as the last one may have closed or replaced the streams."""
    for name, descriptor in STREAMS.items():
        os.dup2(_pipes[name], descriptor)
        if name not in _streams or not _is_open(_streams[name]):
            _streams[name] = open(  # noqa: SIM115
                descriptor, "w", 1, encoding="utf-8", errors="backslashreplace", closefd=False
            )
        if (current := getattr(sys, name)) is not _streams[name]:
            _replaced.append(current)
        setattr(sys, name, _streams[name])
    keep_crash_reports()


def _is_open(stream: TextIO) -> bool:
    try:
        return not stream.closed
    except ValueError:  # its buffer was detached
        return False


def keep_crash_reports() -> None:
    """Lightning resets every signal after each of its runs, and so unhooks `faulthandler`."""
    if platform.has_default_action(signal.SIGSEGV):
        _enable_crash_reports()


def _enable_crash_reports() -> None:
    faulthandler.disable()
    faulthandler.enable(_pipes["stderr"], all_threads=True)


def mark_end() -> None:
    _flush()
    for pipe in _pipes.values():
        with contextlib.suppress(OSError):
            os.write(pipe, END_MARK)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, *_streams.values()):
        # It may be closed, or anything that the user put there.
        with contextlib.suppress(Exception):
            stream.flush()
    platform.flush_c_stdout()
