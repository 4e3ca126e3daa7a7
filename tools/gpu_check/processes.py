"""Running one command until it ends or its deadline comes, and leaving nothing of it behind."""

import contextlib
import os
import resource
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from gpu_check import ROOT

# The most that ending a command takes after its deadline. One that is stuck in a GPU's driver may
# outlast even SIGKILL.
ENDING_SECONDS = 4.0
_LOOK_SECONDS = 0.02


@dataclass(frozen=True)
class Run:
    status: int | None  # None if the deadline came first
    seconds: float
    stdout: str
    stderr: str


def run(command: Sequence[str], environment: Mapping[str, str], seconds: float) -> Run:
    start = time.monotonic()
    # Files, since a pipe would stay open for as long as any process that inherited it.
    with tempfile.TemporaryFile("a+b") as stdout, tempfile.TemporaryFile("a+b") as stderr:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env={**environment, "PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        try:
            has_ended = _await_end(process.pid, start + seconds)
            if not has_ended:
                _dump_stacks(_family(process.pid), stderr)
        finally:
            # Before it is reaped, so that its id is still its own.
            for pid in _family(process.pid):
                _send(pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(ENDING_SECONDS / 2)
        status = process.returncode if has_ended else None
        return Run(status, time.monotonic() - start, _text(stdout), _text(stderr))


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


def _facts(pid: int) -> list[str]:
    """Its state, parent, group, session and more. Nothing if it is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return []


def _await_end(pid: int, deadline: float) -> bool:
    while _facts(pid)[:1] not in ([], ["Z"]):
        if time.monotonic() >= deadline:
            return False
        time.sleep(_LOOK_SECONDS)
    return True


def _family(leader: int) -> list[int]:
    """The processes of its session and their descendants, each after its children."""
    facts = {int(name): _facts(int(name)) for name in os.listdir("/proc") if name.isdecimal()}
    family = sorted(pid for pid in facts if facts[pid][3:4] == [str(leader)])
    for member in family:
        family += [pid for pid in facts if facts[pid][1:2] == [str(member)] and pid not in family]
    return family[::-1]


def _dump_stacks(family: list[int], log: IO[bytes]) -> None:
    """Python prints its threads' stacks at SIGABRT. All are stopped first, so that none reacts."""
    deadline = time.monotonic() + ENDING_SECONDS / 2
    for pid in family:
        _send(pid, signal.SIGSTOP)
    for pid in family:
        os.write(log.fileno(), f"\nProcess {pid} at the deadline:\n".encode())
        with contextlib.suppress(OSError):
            resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))
        _send(pid, signal.SIGABRT)
        _send(pid, signal.SIGCONT)
        _await_end(pid, min(deadline, time.monotonic() + ENDING_SECONDS / 16))


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)
