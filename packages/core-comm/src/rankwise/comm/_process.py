"""Telling whether a process on this host still runs."""

import os

import msgspec


class Process(msgspec.Struct, frozen=True, array_like=True):
    pid: int
    start_tick: int  # tells this process from a later one with the same pid

    @classmethod
    def current(cls) -> "Process":
        return cls(os.getpid(), _start_tick(os.getpid()) or 0)

    def is_alive(self) -> bool:
        return _start_tick(self.pid) == self.start_tick


def _start_tick(pid: int) -> int | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as stat:
            # The name, in parentheses, may itself hold spaces and parentheses.
            fields = stat.read(4096).rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if fields[0] in (b"Z", b"X") else int(fields[19])
