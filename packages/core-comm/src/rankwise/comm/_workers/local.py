"""The `mp` launcher: processes on this machine, forked by a supervisor that has imported torch.

The driver itself never forks, since its threads and CUDA state would not survive that, and its
main script is never imported again, so it needs no `__main__` guard.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence

from rankwise.comm._workers import supervisor
from rankwise.comm._workers.link import LinkBroken
from rankwise.comm._workers.wire import recv_frames, send_frames

_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    f"from {supervisor.__name__} import main; main(*map(int, sys.argv[2:]))"
)


class LocalLaunch:
    def __init__(self, count: int) -> None:
        self._control, their_control = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._streams, their_streams = zip(
            *(socket.socketpair() for _ in range(count)), strict=True
        )
        theirs = [their_control, *their_streams]
        for stream in (*theirs, *self._streams):
            stream.setblocking(True)  # whatever socket.setdefaulttimeout says
        descriptors = [stream.fileno() for stream in theirs]
        self._supervisor = subprocess.Popen(
            [
                *(sys.executable, "-c", _BOOTSTRAP, json.dumps(list(map(str, sys.path)))),
                *map(str, (os.getpid(), *descriptors)),
            ],
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            # The terminal's Ctrl-C is for the driver, which then ends the workers in good order.
            start_new_session=True,
        )
        for stream in theirs:
            stream.close()
        self._control.settimeout(1.0)
        self._exit_codes: dict[int, int] = {}
        self._reading_reports = threading.Lock()
        self._answered = False

    def exchange(self, index: int, request: list[bytearray]) -> list[bytearray]:
        try:
            send_frames(self._streams[index], request)
            reply = recv_frames(self._streams[index])
        except OSError:
            raise LinkBroken(self._ending(index)) from None
        self._answered = True
        return reply

    def _ending(self, index: int) -> str:
        with self._reading_reports, contextlib.suppress(OSError):
            while index not in self._exit_codes and (report := self._control.recv(64)):
                worker, status = map(int, report.split())
                self._exit_codes[worker] = status
        code = self._exit_codes.get(index)
        if code is None:
            return "died with its supervisor process"
        if code >= 0:
            return f"exited with status {code}"
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"

    def stop(self, busy: Sequence[int]) -> None:
        if not self._answered:
            self._supervisor.kill()  # it may still be importing, and nothing has run yet
        with contextlib.suppress(OSError):
            for index in busy:
                self._control.send(str(index).encode())
        for stream in (*self._streams, self._control):
            with contextlib.suppress(OSError):
                stream.shutdown(socket.SHUT_RDWR)
        try:
            self._supervisor.wait(supervisor.GRACE_SECONDS + 2)
        except subprocess.TimeoutExpired:
            self._supervisor.kill()
            self._supervisor.wait()
        for stream in (*self._streams, self._control):
            stream.close()
