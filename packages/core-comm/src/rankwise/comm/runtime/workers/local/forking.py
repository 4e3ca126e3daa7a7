"""A forked child, behind the part of `subprocess.Popen`'s interface that supervisors need."""

import contextlib
import os
import signal
import subprocess
import traceback
from collections.abc import Callable

import psutil


class ForkedProcess:
    def __init__(self, run: Callable[[], object]) -> None:
        """The child has a session of its own, and never returns to the caller's code."""
        self.pid, self._is_reaped = os.fork(), False
        if self.pid == 0:
            try:
                os.setsid()
                run()
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)

    def send_signal(self, number: int) -> None:
        if not self._is_reaped:  # or its pid may be another process's by now
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def wait(self, timeout: float | None = None) -> None:
        if not self._is_reaped:
            try:
                with contextlib.suppress(psutil.NoSuchProcess):  # another thread reaped it
                    psutil.Process(self.pid).wait(timeout)
            except psutil.TimeoutExpired as expired:
                raise subprocess.TimeoutExpired("a forked process", expired.seconds) from None
            self._is_reaped = True
