"""The `mp` launcher: processes on this machine, forked by a supervisor that has imported torch.

A user's driver never forks, since its threads and CUDA state would not survive that, and its
main script is never imported again, so it needs no `__main__` guard.
"""

import contextlib
import itertools
import os
import select
import socket
import threading

from rankwise.comm.runtime.platform import Place, share_of_cores, usable_cores
from rankwise.comm.runtime.workers.gpu_allocation import GpuLease
from rankwise.comm.runtime.workers.launcher import WorkerGone
from rankwise.comm.runtime.workers.local.environment import variables_of
from rankwise.comm.runtime.workers.local.framing import recv_frames, send_frames, socket_pair
from rankwise.comm.runtime.workers.local.supervisor_handle import Supervisor
from rankwise.comm.runtime.workers.request import WorkerRequest

_WAKE_MS = 500
_forked: dict[float, Supervisor] = {}  # by timeout


def fork_supervisor(timeout: float) -> None:
    """Spares the next local group with that timeout an import of torch, by forking this process.

    Call it only in a new worker, before that has started a thread, computed or used CUDA.
    """
    _forked[timeout] = Supervisor(timeout, {}, forked=True)


class LocalLauncher:
    def __init__(self, request: WorkerRequest) -> None:
        self._busy_slots, self._timeout = request.max_size, request.timeout
        self._variables = variables_of(request.runtime_env, os.environ)
        self._gpus = GpuLease(request.count, request.gpus)
        try:
            # A forked supervisor has already imported torch, which reads some variables only then.
            forked = None if self._variables else _forked.pop(self._timeout, None)
            self._supervisor = forked or Supervisor(self._timeout, self._variables)
        except BaseException:
            self._gpus.release()
            raise
        self._numbers = itertools.count()

    def start(self, slot: int) -> "_LocalConnection":
        if self._supervisor.has_ended():
            self._supervisor.close()
            self._supervisor = Supervisor(self._timeout, self._variables)
        ours, theirs = socket_pair(socket.SOCK_STREAM)
        number, gpus = next(self._numbers), " ".join(self._gpus.ids(slot))
        threads = share_of_cores(usable_cores(), slot, self._busy_slots)
        with theirs:
            self._supervisor.command(f"start {number} {threads} {gpus}", theirs.fileno())
        return _LocalConnection(self._supervisor, number, ours)

    def shortage(self) -> None:
        return None

    def close(self) -> None:
        self._supervisor.close()
        self._gpus.release()


class _LocalConnection:
    def __init__(self, supervisor: Supervisor, number: int, stream: socket.socket) -> None:
        self._supervisor, self._number, self._stream = supervisor, number, stream
        self._in_use = threading.Lock()
        self._has_started = False

    def exchange(self, request: list[bytearray]) -> list[bytearray]:
        try:
            with self._in_use:
                send_frames(self._stream, request)
                if not self._has_started:
                    self._await_start()
                reply = recv_frames(self._stream)
        except OSError:
            raise WorkerGone(self._supervisor.exit_reason(self._number)) from None
        self._supervisor.has_answered = True
        return reply

    def _await_start(self) -> None:
        answer = select.poll()
        answer.register(self._stream, select.POLLIN)
        while not answer.poll(_WAKE_MS):
            self._supervisor.wake()
        self._has_started = True

    def bypass_ray(self, place: Place) -> None:
        pass

    def end(self, at_once: bool) -> None:
        if at_once:
            self._supervisor.command(f"kill {self._number}")
        with contextlib.suppress(OSError):
            self._stream.shutdown(socket.SHUT_RDWR)
        with self._in_use:
            self._stream.close()
