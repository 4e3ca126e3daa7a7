"""Other processes on this host: whether they still run, and that they end with this one."""

import contextlib
import fcntl
import io
import os
import signal

import msgspec


class Process(msgspec.Struct, frozen=True, array_like=True):
    pid: int
    start_tick: int  # tells this process from a later one with the same pid

    @classmethod
    def current(cls) -> "Process":
        return cls(os.getpid(), _start_tick(os.getpid()) or 0)

    def is_alive(self) -> bool:
        return _start_tick(self.pid) == self.start_tick


def kill_when_this_process_ends(pid: int) -> None:
    """Kills `pid` however this process ends, even by SIGKILL. A negative `pid` is a group."""
    with contextlib.suppress(ProcessLookupError):
        for end in map(io.FileIO, os.pipe()):
            os.register_at_fork(after_in_child=end.close)  # the hook also keeps `end` alive
            signal_on_input(end.fileno(), pid, signal.SIGKILL)


def signal_on_input(descriptor: int, pid: int, number: signal.Signals) -> None:
    """Has the kernel signal `pid` when a pipe or socket gets data, or its other end closes."""
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, pid)
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, number)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)


def _start_tick(pid: int) -> int | None:
    """None if the process is gone. psutil's `create_time` would change when the clock is set."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as stat:
            # The name, in parentheses, may itself hold spaces and parentheses.
            fields = stat.read(4096).rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    return None if fields[0] in (b"Z", b"X") else int(fields[19])
