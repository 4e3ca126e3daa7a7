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
from typing import NamedTuple, NoReturn

import numpy
import torch

from rankwise.comm import _native
from rankwise.comm.runtime.failures import Deadline
from rankwise.comm.runtime.platform import (
    claim_gpus,
    describe_shortage,
    kill_when_this_process_ends,
)
from rankwise.comm.runtime.workers import rpc
from rankwise.comm.runtime.workers.launcher import FROZEN_GRACE_SECONDS, frozen
from rankwise.comm.runtime.workers.local.framing import recv_frames, send_frames

# How long idle workers get to exit by themselves.
GRACE_SECONDS = 2.0
_LOOK_SECONDS = 0.5
_MAX_ORDER_BYTES = 65_536


class _Share(NamedTuple):
    """What a worker gets of the machine."""

    threads: int
    gpus: list[str]


class _Freezes:
    """How long each worker has been stopped by a signal. A debugger's stop doesn't count."""

    def __init__(self, timeout: float) -> None:
        self.timeout, self._looked_at = timeout, time.monotonic()
        self._seconds: dict[int, float] = {}
        self.killed: set[int] = set()

    def look(self, pids: Iterable[int]) -> None:
        # Nor does a time in which this process stood still too, as in a suspended job.
        passed = min(time.monotonic() - self._looked_at, 2 * _LOOK_SECONDS)
        self._looked_at = time.monotonic()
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
    # A scheduler may send it to every process of a job. This one goes when the driver does.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    _supervise(driver, socket.socket(fileno=control), _Freezes(timeout))
    os._exit(0)


def _supervise(driver: int, control: socket.socket, freezes: _Freezes) -> None:
    alarm, bell = socket.socketpair()
    bell.setblocking(False)
    signal.set_wakeup_fd(bell.fileno())
    poller = select.poll()
    poller.register(alarm, select.POLLIN)
    poller.register(control, select.POLLIN)

    workers: dict[int, int] = {}  # pids, by the driver's numbers
    grace: Deadline | None = None
    while _reap(workers, control, freezes) or grace is None:
        freezes.look(workers.values())
        ready = dict(poller.poll(_LOOK_SECONDS * 1000))
        if alarm.fileno() in ready:
            alarm.recv(4096)
        if control.fileno() in ready:
            match _receive(control):
                case [b"start", number, threads, *gpus], [stream]:
                    share = _Share(int(threads), [gpu.decode() for gpu in gpus])
                    try:
                        workers[int(number)] = _fork(stream, share, [control, alarm, bell])
                    except OSError as error:
                        shortage = describe_shortage(error.errno or errno.ENOMEM)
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
        order, descriptors, _, _ = socket.recv_fds(control, _MAX_ORDER_BYTES, 1)
    except ConnectionResetError:
        return [], []
    return order.split(), descriptors


def _fork(stream: int, share: _Share, own_sockets: list[socket.socket]) -> int:
    supervisor = os.getpid()
    if (pid := os.fork()) == 0:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGTERM, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        for each in own_sockets:
            each.close()
        _work(supervisor, stream, share)
    with contextlib.suppress(ProcessLookupError):
        os.setpgid(pid, pid)
    return pid


def _reap(workers: dict[int, int], control: socket.socket, freezes: _Freezes) -> bool:
    """Returns whether any worker is left."""
    for index, pid in list(workers.items()):
        # Left a zombie for now, so that its id can't pass to another process before the kill.
        if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            _kill(pid)
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            del workers[index]
            ending = frozen(freezes.timeout) if pid in freezes.killed else _ending(code)
            _report(control, index, ending)
            freezes.killed.discard(pid)
    return bool(workers)


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"


def _report(control: socket.socket, number: int, ending: str) -> None:
    with contextlib.suppress(OSError):
        control.send(f"{number} {ending}".encode(), socket.MSG_DONTWAIT)


def _kill(pid: int | None) -> None:
    if pid is not None:
        for kill in (os.killpg, os.kill):  # it may have left its process group
            with contextlib.suppress(ProcessLookupError):
                kill(pid, signal.SIGKILL)


def _work(supervisor: int, descriptor: int, share: _Share) -> NoReturn:
    status = 1
    try:
        _native.die_with_parent()
        if os.getppid() == supervisor:
            os.setpgrp()
            kill_when_this_process_ends(-os.getpid())  # even if the supervisor is killed
            _start_afresh(share.threads)
            if share.gpus:
                claim_gpus(share.gpus)
            _serve(descriptor)
            rpc.forget_objects()
            atexit._run_exitfuncs()
            with contextlib.suppress(AttributeError, OSError, ValueError):  # it may be closed
                sys.stdout.flush()
            status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        # Tearing the interpreter down is slow, and fatal beside a thread that is stuck in Gloo.
        os._exit(status)


def _start_afresh(threads: int) -> None:
    """Undoes what forking shares and a new process would not."""
    torch.default_generator.seed()
    numpy.random.seed()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(threads)
    if sys.stdout is not None:
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]


def _serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    with socket.socket(fileno=descriptor) as stream, contextlib.suppress(ConnectionError):
        while True:
            send_frames(stream, rpc.answer(recv_frames(stream)))
