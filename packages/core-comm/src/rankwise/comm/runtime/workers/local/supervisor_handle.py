"""The driver's handle on a supervisor process.

A supervisor runs none of the user's code, so if it is stopped, the driver simply sends it SIGCONT.
"""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping

from rankwise.comm._errors import RankwiseError
from rankwise.comm.runtime.platform import signal_on_input
from rankwise.comm.runtime.workers.local import supervisor
from rankwise.comm.runtime.workers.local.forking import ForkedProcess
from rankwise.comm.runtime.workers.local.framing import socket_pair

_BOOTSTRAP = (
    "import json, sys; sys.path[:], arguments = json.loads(sys.argv[1]); "
    f"from {supervisor.__name__} import main; main(*arguments)"
)
_REPORT_MS = 1000
_MAX_REPORT_BYTES = 1024

_Arguments = tuple[int, int, float]  # of the supervisor's `main`


class Supervisor:
    def __init__(self, timeout: float, variables: Mapping[str, str], forked: bool = False) -> None:
        _check_working_directory()
        self._control, theirs = socket_pair(socket.SOCK_SEQPACKET)
        with theirs:
            arguments = (os.getpid(), theirs.fileno(), float(timeout))
            self._process = (
                _fork(arguments, self._control) if forked else _spawn(arguments, variables)
            )
            # The kernel wakes the supervisor for each command, and when the driver exits or dies.
            signal_on_input(theirs.fileno(), self._process.pid, signal.SIGCONT)
        self._exit_reasons: dict[int, str] = {}
        self._reading_reports = threading.Lock()
        self.has_answered = False

    def command(self, text: str, *descriptors: int) -> None:
        # If the supervisor is gone, so are its workers, and their connections report that.
        with contextlib.suppress(OSError):
            socket.send_fds(self._control, [text.encode()], descriptors)

    def wake(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def has_ended(self) -> bool:
        """Checks the socket, which closes before the workers die. The exit status comes later."""
        return self._has_event(select.POLLHUP, 0)

    def _has_event(self, event: int, milliseconds: int) -> bool:
        poller = select.poll()
        poller.register(self._control, event)
        return bool(poller.poll(milliseconds))

    def exit_reason(self, number: int) -> str:
        self.wake()
        with self._reading_reports, contextlib.suppress(OSError, ValueError):
            while number not in self._exit_reasons and self._has_event(select.POLLIN, _REPORT_MS):
                worker, reason = self._control.recv(_MAX_REPORT_BYTES).decode().split(" ", 1)
                self._exit_reasons[int(worker)] = reason
        return self._exit_reasons.pop(number, "died with its supervisor process")

    def close(self) -> None:
        if not self.has_answered:
            self._process.kill()  # it may still be importing, and nothing has run yet
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        try:
            self._process.wait(supervisor.GRACE_SECONDS + 2)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._control.close()


def _spawn(arguments: _Arguments, variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
    first = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    settings = json.dumps([[*map(os.path.abspath, first), *map(str, sys.path)], arguments])
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _BOOTSTRAP, settings],
        env={**os.environ, **variables} if variables else None,
        stdin=subprocess.DEVNULL,
        pass_fds=[arguments[1]],
        # The terminal's Ctrl-C is for the driver, which ends the workers in good order.
        start_new_session=True,
    )


def _fork(arguments: _Arguments, drivers_end: socket.socket) -> ForkedProcess:
    def run() -> None:
        drivers_end.close()
        supervisor.main(*arguments)

    return ForkedProcess(run)


def _check_working_directory() -> None:
    """Importing torch in a deleted working directory ends the process."""
    try:
        os.getcwd()
    except FileNotFoundError:
        raise RankwiseError(
            "workers can't start in a working directory that was deleted; change to one that exists"
        ) from None
