"""The processes that a trial started, and no others."""

import contextlib
import ctypes
import faulthandler
import os
import resource
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_libc = ctypes.CDLL(None)


def die_with_parent(number: int = signal.SIGKILL) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, number, 0, 0, 0)


def adopt_orphans() -> None:
    """From now on whatever this process starts stays among its descendants."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def fork(function: Callable[[], None], log: Path) -> int:
    """As a program of its own, but with this one's imports."""
    if pid := os.fork():
        return pid
    status = 1
    try:
        die_with_parent()
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # A shell starts background jobs with Ctrl-C ignored, and every child would inherit that.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        output = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        for stream in (1, 2):
            os.dup2(output, stream)
        # So that SIGABRT makes any process of the workload print its stacks, and no more.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.environ["PYTHONFAULTHANDLER"] = "1"
        faulthandler.enable(2)
        function()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(status)


def _read(path: str | Path) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def _listed(folder: str) -> list[str]:
    try:
        return [f"{folder}/{name}" for name in os.listdir(folder)]
    except (FileNotFoundError, ProcessLookupError):
        return []


def _status(folder: str) -> list[str]:
    """The fields of proc_pid_stat(5) from the state on."""
    return _read(f"{folder}/stat").rpartition(")")[2].split()


def _state(folder: str) -> str:
    return (_status(folder) or "X")[0]


def runs(pid: int) -> bool:
    return _state(f"/proc/{pid}") not in "ZX"


def is_stopped(pid: int) -> bool:
    return _state(f"/proc/{pid}") == "T"


def command(pid: int) -> str:
    return _read(f"/proc/{pid}/cmdline")


def cpu_seconds(pids: list[int]) -> float:
    ticks = sum(int(field) for pid in pids for field in _status(f"/proc/{pid}")[11:13])
    return ticks / os.sysconf("SC_CLK_TCK")


def children(pid: int) -> list[int]:
    """Those of one thread are in the order of their birth."""
    tasks = _listed(f"/proc/{pid}/task")
    return [int(child) for task in tasks for child in _read(f"{task}/children").split()]


def tree(pid: int, depth: int = 0) -> Iterator[tuple[int, int]]:
    """The process and its descendants, each with its depth."""
    if runs(pid):
        yield pid, depth
    for child in children(pid):
        yield from tree(child, depth + 1)


def descendants() -> list[int]:
    return [pid for pid, depth in tree(os.getpid()) if depth]


def is_busy(pids: list[int]) -> bool:
    """Whether any of their threads computes, or waits for a core or a disk."""
    return any(_state(task) in "RD" for pid in pids for task in _listed(f"/proc/{pid}/task"))


def shared_memory(pid: int) -> set[str]:
    """Rankwise's segments and the files of /dev/shm that the process has mapped or open."""
    paths = {line.split(maxsplit=5)[-1] for line in _read(f"/proc/{pid}/maps").splitlines()}
    for descriptor in _listed(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            paths.add(os.readlink(descriptor))
    shared = {path for path in paths if path.startswith(("/memfd:rankwise", "/dev/shm/"))}
    return {path for path in shared if not path.startswith("/dev/shm/plasma")}  # Ray's own store


def send(number: int, *pids: int) -> list[int]:
    """Returns those that got the signal."""
    own, reached = set(descendants()), []  # and no stranger who has been given a number since
    for pid in filter(own.__contains__, pids):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
            reached.append(pid)
    return reached


def end_all() -> None:
    with contextlib.suppress(ChildProcessError):
        while True:
            send(signal.SIGKILL, *descendants())
            os.wait()
