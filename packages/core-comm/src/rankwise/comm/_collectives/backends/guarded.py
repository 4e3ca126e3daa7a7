"""Adds call checking, deadlines and abort to a backend that lacks them: Gloo, or a user's own.

Gloo aborts the process on a count mismatch, ignores `abort()`, and blocks when destroyed broken. So
the ranks first compare calls over the control plane, the backend runs on another thread while the
caller watches for failures, and it is closed on another thread too.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from rankwise.comm._collectives import calls
from rankwise.comm._collectives.calls import Call, PeerSlice
from rankwise.comm._collectives.control.agreement import SILENCE_SECONDS, Agreement
from rankwise.comm._collectives.control.plane import ControlPlane
from rankwise.comm._collectives.control.watch import PeerExit, Watch
from rankwise.comm._collectives.streams import gpus_of, on_current_streams
from rankwise.comm._collectives.transport import CollectiveBackend
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Failure
from rankwise.comm.runtime.platform import now
from rankwise.comm.runtime.rendezvous import Rendezvous
from rankwise.comm.runtime.threads import SerialExecutors, wait_for_any

T = TypeVar("T")

_CLOSE_SECONDS = 2.0
# A peer that did its part and was then lost may have left bytes on the way. If nothing arrives for
# this long, they were lost with it.
_LAST_BYTES_SECONDS = 1.5


class GuardedTransport:
    def __init__(
        self, rendezvous: Rendezvous, connect: Callable[[Watch], CollectiveBackend]
    ) -> None:
        self.watch = ControlPlane(rendezvous)
        self._agreement = Agreement(self.watch)
        self._executors = SerialExecutors()
        self._backend: CollectiveBackend | None = None
        try:
            start = Call(calls.CONNECT)
            self._agreement.on_collective(start, [])
            self._backend = self._run_collective(start, connect, self.watch)
            # A barrier, or a fast rank could close a connection that its peer is still setting up.
            self._agreement.on_collective(start, [])
        except BaseException as error:
            self.watch.end("failed to start", Failure.for_peers(error, rendezvous.rank))
            self.close()
            raise

    @property
    def backend(self) -> CollectiveBackend:
        backend = self._backend
        self.watch.check_open()
        assert backend is not None
        return backend

    def collective(
        self, call: Call, send: Tensor, recv: Tensor, slices: Sequence[PeerSlice] | None
    ) -> None:
        self._agreement.on_collective(call, [])
        self._run_collective(call, self.backend.collective, call, send, recv, slices)

    def gather(self, kind: int, numbers: list[int]) -> list[list[int]]:
        return self._agreement.on_collective(Call(kind), numbers)

    def send(self, call: Call, tensor: Tensor, peer: int) -> None:
        self.watch.announce(call, [], peer)
        self._run(f"send-{peer}", call, peer, self.backend.send, call, tensor, peer)

    def recv(self, call: Call, tensor: Tensor, peer: int) -> None:
        self._agreement.on_recv(call, peer)
        self._run(f"recv-{peer}", call, peer, self.backend.recv, call, tensor, peer)

    def has_message(self, peer: int, seconds: float) -> bool:
        """Whether `peer` has begun a send, after a wait of at most `seconds`."""
        connection = self.watch.connections[peer]
        connection.listen(seconds, connection.sends.__len__)
        return bool(connection.sends)

    def close(self) -> None:
        aborted, stop = self.watch.broken, self._executors.stop
        if self._backend is not None:
            self._executors.submit("close", self._backend.close, aborted)
            self._backend = None
        if aborted and threading.main_thread().is_alive():
            # Closes in the background, on a non-daemon thread: a thread that returns from
            # Gloo during interpreter shutdown crashes the process.
            threading.Thread(target=stop, args=(_CLOSE_SECONDS,), daemon=False).start()
        else:
            stop(_CLOSE_SECONDS)
        self.watch.close()

    def _run_collective(self, call: Call, function: Callable[..., T], *args: Any) -> T:
        try:
            return self._run("collectives", call, None, function, *args)
        finally:
            self._agreement.finish_collective()

    def _run(
        self, queue: str, call: Call, peer: int | None, function: Callable[..., T], *args: Any
    ) -> T:
        """Runs the backend's part of a call with `peer`, or of a collective."""
        agreement, connections = self._agreement, self.watch.connections
        needed = list(connections) if peer is None else [peer]
        # A user's backend gets tensors on their GPU.
        gpus = gpus_of([arg for arg in args if isinstance(arg, Tensor)])
        future = self._executors.submit(queue, on_current_streams(function, gpus), *args)
        since, progress = now(), self._progress()

        def missing() -> list[int]:
            if future.done():
                return []
            if peer is None:
                is_stalled = now() - since >= _LAST_BYTES_SECONDS
                lost = [rank for rank in needed if connections[rank].status is PeerExit.DIED]
                return lost if lost and is_stalled else agreement.silent(agreement.unfinished())
            # A peer that has left may have done its part; if not, the backend fails by itself.
            return [] if connections[peer].status is PeerExit.LEFT else [peer]

        while not wait_for_any([future], PAUSE_SECONDS):
            if progress != (progress := self._progress()):
                since = now()
            if peer is None:
                agreement.heartbeat_waiting_peers()
            self.watch.check(call, since, needed, missing)
            if now() - since >= self.watch.timeout + SILENCE_SECONDS:
                raise self.watch.timed_out(call, missing())

        error = future.exception()
        if error is not None and not isinstance(error, NotImplementedError):
            agreement.diagnose(call, needed)
        return future.result()

    def _progress(self) -> int:
        return self._backend.progress if self._backend else 0
