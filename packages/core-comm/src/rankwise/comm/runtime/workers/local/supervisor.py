"""The parent of a group's local workers.

It imports torch once and forks on request, reports how each worker ends, and kills them all when
the driver goes, even those that are frozen or stuck in C. It also kills one that stays frozen. Each
worker leads a process group, so its own children go with it.
"""

import atexit
import contextlib
import errno
import os
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Iterable
from typing import NoReturn

import numpy
import torch

from rankwise.comm.runtime import platform
from rankwise.comm.runtime.failures import Deadline
from rankwise.comm.runtime.workers import rpc
from rankwise.comm.runtime.workers.launcher import FROZEN_GRACE_SECONDS, frozen
from rankwise.comm.runtime.workers.local import framing

# How long idle workers get to exit by themselves.
GRACE_SECONDS = 2.0
_POLL_SECONDS = 0.5
_MAX_COMMAND_BYTES = 65_536


class _FreezeKiller:
    """Kills workers that a signal has stopped for too long. A debugger's stop doesn't count."""

    def __init__(self, timeout: float) -> None:
        self.timeout, self._polled_at = timeout, time.monotonic()
        self._seconds: dict[int, float] = {}
        self.killed: set[int] = set()

    def poll(self, pids: Iterable[int]) -> None:
        # Time for which the supervisor was stopped too, as in a suspended job, doesn't count.
        passed = min(time.monotonic() - self._polled_at, 2 * _POLL_SECONDS)
        self._polled_at = time.monotonic()
        self._seconds = {
            pid: self._seconds.get(pid, 0) + passed for pid in pids if _is_stopped(pid)
        }
        for pid, seconds in self._seconds.items():
            if seconds > self.timeout + FROZEN_GRACE_SECONDS:
                _kill(pid)
                self.killed.add(pid)
                with contextlib.suppress(OSError):
                    os.write(2, f"worker process {pid} {frozen(self.timeout)}\n".encode())


def _is_stopped(pid: int) -> bool:
    change = os.waitid(os.P_PID, pid, os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
    return change is not None and change.si_code == os.CLD_STOPPED


def main(driver: int, control: int, timeout: float) -> NoReturn:
    del sys.argv[1:]
    # A job scheduler may send SIGTERM to every process. The supervisor exits with the driver.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    _supervise(driver, socket.socket(fileno=control), _FreezeKiller(timeout))
    os._exit(0)


def _supervise(driver: int, control: socket.socket, freezes: _FreezeKiller) -> None:
    wakeup_in, wakeup_out = socket.socketpair()
    wakeup_out.setblocking(False)
    signal.set_wakeup_fd(wakeup_out.fileno())
    poller = select.poll()
    poller.register(wakeup_in, select.POLLIN)
    poller.register(control, select.POLLIN)

    workers: dict[int, int] = {}  # pids, by the driver's numbers
    grace: Deadline | None = None
    while _reap(workers, control, freezes) or grace is None:
        freezes.poll(workers.values())
        ready = dict(poller.poll(_POLL_SECONDS * 1000))
        if wakeup_in.fileno() in ready:
            wakeup_in.recv(4096)
        if control.fileno() in ready:
            match _receive(control):
                case [b"start", number, threads, *gpus], [stream]:
                    gpu_ids, own = [gpu.decode() for gpu in gpus], [control, wakeup_in, wakeup_out]
                    try:
                        workers[int(number)] = _fork(stream, int(threads), gpu_ids, own)
                    except OSError as error:
                        shortage = platform.describe_shortage(error.errno or errno.ENOMEM)
                        _report(control, int(number), f"never ran, as its supervisor {shortage}")
                    os.close(stream)
                case [b"kill", number], _:
                    _kill(workers.get(int(number)))
                case _:
                    poller.unregister(control)
                    grace = Deadline(GRACE_SECONDS)
        # A child that the driver forked may keep the socket open after the driver's death.
        if os.getppid() != driver or (grace and grace.passed()):
            grace = Deadline(0)
            for pid in workers.values():
                _kill(pid)


def _receive(control: socket.socket) -> tuple[list[bytes], list[int]]:
    try:
        command, descriptors, _, _ = socket.recv_fds(control, _MAX_COMMAND_BYTES, 1)
    except ConnectionResetError:
        return [], []
    return command.split(), descriptors


def _fork(stream: int, threads: int, gpus: list[str], own_sockets: list[socket.socket]) -> int:
    supervisor = os.getpid()
    if (pid := os.fork()) == 0:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGTERM, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        for each in own_sockets:
            each.close()
        _run_worker(supervisor, stream, threads, gpus)
    with contextlib.suppress(ProcessLookupError):
        os.setpgid(pid, pid)
    return pid


def _reap(workers: dict[int, int], control: socket.socket, freezes: _FreezeKiller) -> bool:
    """Returns whether any worker is left."""
    for index, pid in list(workers.items()):
        # WNOWAIT leaves a zombie, so that its pid can't be reused before its group is killed.
        if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            _kill(pid)
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            del workers[index]
            reason = frozen(freezes.timeout) if pid in freezes.killed else _describe_exit(code)
            _report(control, index, reason)
            freezes.killed.discard(pid)
    return bool(workers)


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"


def _report(control: socket.socket, number: int, reason: str) -> None:
    with contextlib.suppress(OSError):
        control.send(f"{number} {reason}".encode(), socket.MSG_DONTWAIT)


def _kill(pid: int | None) -> None:
    if pid is not None:
        for kill in (os.killpg, os.kill):  # it may have left its process group
            with contextlib.suppress(ProcessLookupError):
                kill(pid, signal.SIGKILL)


def _run_worker(supervisor: int, descriptor: int, threads: int, gpus: list[str]) -> NoReturn:
    try:
        platform.die_with_parent()
        if os.getppid() == supervisor:
            os.setpgrp()
            platform.kill_when_this_process_ends(-os.getpid())  # even if the supervisor is killed
            _reset_after_fork(threads)
            if gpus:
                platform.claim_gpus(gpus)
            _serve(descriptor)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _exit_cleanly() -> NoReturn:
    try:
        rpc.forget_objects()
        atexit._run_exitfuncs()
        with contextlib.suppress(AttributeError, OSError, ValueError):  # it may be closed
            sys.stdout.flush()
    finally:
        # Tearing the interpreter down is slow, and fatal beside a thread that is stuck in Gloo.
        os._exit(0)


def _reset_after_fork(threads: int) -> None:
    """Resets the state that a fork inherits and a new process would not."""
    torch.default_generator.seed()
    numpy.random.seed()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(threads)
    if sys.stdout is not None:
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]


def _serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    with socket.socket(fileno=descriptor) as stream:
        os.register_at_fork(after_in_child=stream.close)  # or a child would hide our death
        framing.serve(stream, on_close_while_busy=_exit_cleanly)
    _exit_cleanly()
