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


def children_of(parent: int) -> list[int]:
    pids = [int(name) for name in os.listdir("/proc") if name.isdecimal()]
    return [pid for pid in pids if (status := _status(pid)) and int(status[1]) == parent]


def kill_when_this_process_ends(pid: int) -> None:
    """However this one ends. A negative `pid` is a process group.

    When one end of a pipe closes, the kernel signals the owner of the other.
    """
    with contextlib.suppress(ProcessLookupError):
        for end in map(io.FileIO, os.pipe()):
            os.register_at_fork(after_in_child=end.close)  # which also keeps it open here
            fcntl.fcntl(end, fcntl.F_SETOWN, pid)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)


def _start_tick(pid: int) -> int | None:
    status = _status(pid)
    return int(status[19]) if status else None


def _status(pid: int) -> list[bytes] | None:
    """The fields of proc_pid_stat(5) from the state on, if the process runs."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as stat:
            # The name, in parentheses, may itself hold spaces and parentheses.
            fields = stat.read(4096).rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    return None if fields[0] in (b"Z", b"X") else fields
