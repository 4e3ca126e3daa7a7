"""The `mp` launcher: processes on this machine, forked by a supervisor that has imported torch.

The driver itself never forks, since its threads and CUDA state would not survive that, and its
main script is never imported again, so it needs no `__main__` guard.
"""

import contextlib
import itertools
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading

from rankwise.comm._cores import share_of_cores, usable_cores
from rankwise.comm._workers import supervisor
from rankwise.comm._workers.link import LinkBroken
from rankwise.comm._workers.local_gpus import GpuLease
from rankwise.comm._workers.request import Request
from rankwise.comm._workers.wire import recv_frames, send_frames

_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    f"from {supervisor.__name__} import main; main(*map(int, sys.argv[2:]))"
)
_REPORT_MS = 1000


def _socket_pair(kind: socket.SocketKind) -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair(type=kind)
    for end in pair:
        end.setblocking(True)  # whatever socket.setdefaulttimeout says
    return pair


class LocalLaunch:
    def __init__(self, request: Request) -> None:
        self._busy_slots = request.count - request.idle
        self._gpus = GpuLease(request.count, request.gpus)
        self._control, theirs = _socket_pair(socket.SOCK_SEQPACKET)
        with theirs:
            self._supervisor = subprocess.Popen(
                [
                    *(sys.executable, "-c", _BOOTSTRAP, json.dumps(list(map(str, sys.path)))),
                    *map(str, (os.getpid(), theirs.fileno())),
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # The terminal's Ctrl-C is for the driver, which ends the workers in good order.
                start_new_session=True,
            )
        self._numbers = itertools.count()
        self._exit_codes: dict[int, int] = {}
        self._reading_reports = threading.Lock()
        self.has_answered = False

    def start(self, slot: int) -> "_LocalLink":
        ours, theirs = _socket_pair(socket.SOCK_STREAM)
        number, threads = (
            next(self._numbers),
            share_of_cores(usable_cores(), slot, self._busy_slots),
        )
        with theirs:
            self.order(
                f"start {number} {threads} {' '.join(self._gpus.ids(slot))}", theirs.fileno()
            )
        return _LocalLink(self, number, ours)

    def order(self, text: str, *descriptors: int) -> None:
        # If the supervisor is gone, so are its workers, and their links will say so.
        with contextlib.suppress(OSError):
            socket.send_fds(self._control, [text.encode()], descriptors)

    def shortage(self) -> None:
        return None

    def ending_of(self, number: int) -> str:
        with self._reading_reports, contextlib.suppress(OSError, ValueError):
            reports = select.poll()
            reports.register(self._control, select.POLLIN)
            while number not in self._exit_codes and reports.poll(_REPORT_MS):
                worker, status = map(int, self._control.recv(64).split())
                self._exit_codes[worker] = status
        code = self._exit_codes.pop(number, None)
        if code is None:
            return "died with its supervisor process"
        if code >= 0:
            return f"exited with status {code}"
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"

    def close(self) -> None:
        if not self.has_answered:
            self._supervisor.kill()  # it may still be importing, and nothing has run yet
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        try:
            self._supervisor.wait(supervisor.GRACE_SECONDS + 2)
        except subprocess.TimeoutExpired:
            self._supervisor.kill()
            self._supervisor.wait()
        self._control.close()
        self._gpus.release()


class _LocalLink:
    def __init__(self, launch: LocalLaunch, number: int, stream: socket.socket) -> None:
        self._launch, self._number, self._stream = launch, number, stream
        self._in_use = threading.Lock()

    def exchange(self, request: list[bytearray]) -> list[bytearray]:
        try:
            with self._in_use:
                send_frames(self._stream, request)
                reply = recv_frames(self._stream)
        except OSError:
            raise LinkBroken(self._launch.ending_of(self._number)) from None
        self._launch.has_answered = True
        return reply

    def end(self, at_once: bool) -> None:
        if at_once:
            self._launch.order(f"kill {self._number}")
        with contextlib.suppress(OSError):
            self._stream.shutdown(socket.SHUT_RDWR)
        with self._in_use:
            self._stream.close()
