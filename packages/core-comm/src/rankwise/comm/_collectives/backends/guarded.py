"""Makes a backend that can't be trusted to fail safe to use.

Gloo aborts the process on a count mismatch, ignores `abort()`, and blocks when destroyed broken.
So the ranks first compare calls over the mesh, the backend runs on another thread while this one
watches, and it is closed on another thread too.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from rankwise.comm._collectives import calls
from rankwise.comm._collectives.calls import Call, Share
from rankwise.comm._collectives.control.agreement import SILENCE_SECONDS, Agreement
from rankwise.comm._collectives.control.plane import ControlPlane
from rankwise.comm._collectives.control.watch import Absence, Watch
from rankwise.comm._collectives.streams import gpus_of, on_current_streams
from rankwise.comm._collectives.transport import CollectiveBackend
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Failure
from rankwise.comm.runtime.platform import now
from rankwise.comm.runtime.rendezvous import Rendezvous
from rankwise.comm.runtime.threads import SerialExecutors, wait_for_any

T = TypeVar("T")

_CLOSE_SECONDS = 2.0


class GuardedTransport:
    def __init__(
        self, rendezvous: Rendezvous, connect: Callable[[Watch], CollectiveBackend]
    ) -> None:
        self.watch = ControlPlane(rendezvous)
        self._agreement = Agreement(self.watch)
        self._lanes = SerialExecutors()
        self._mover: CollectiveBackend | None = None
        try:
            start = Call(calls.CONNECT)
            self._agreement.on_collective(start, [])
            self._mover = self._run_collective(start, connect, self.watch)
            # Or a rank that is done at once would close a connection that its peer still sets up.
            self._agreement.on_collective(start, [])
        except BaseException as error:
            self.watch.end("failed to start", Failure.for_peers(error, rendezvous.rank))
            self.close()
            raise

    @property
    def mover(self) -> CollectiveBackend:
        mover = self._mover
        self.watch.check_open()
        assert mover is not None
        return mover

    def collective(
        self, call: Call, send: Tensor, recv: Tensor, shares: Sequence[Share] | None
    ) -> None:
        self._agreement.on_collective(call, [])
        self._run_collective(call, self.mover.collective, call, send, recv, shares)

    def gather(self, kind: int, numbers: list[int]) -> list[list[int]]:
        return self._agreement.on_collective(Call(kind), numbers)

    def send(self, call: Call, tensor: Tensor, peer: int) -> None:
        self.watch.announce(call, [], peer)
        self._run(f"send-{peer}", call, peer, self.mover.send, call, tensor, peer)

    def recv(self, call: Call, tensor: Tensor, peer: int) -> None:
        self._agreement.on_recv(call, peer)
        self._run(f"recv-{peer}", call, peer, self.mover.recv, call, tensor, peer)

    def has_message(self, peer: int, seconds: float) -> bool:
        """Whether `peer` has begun a send, after a wait of at most `seconds`."""
        link = self.watch.links[peer]
        link.listen(seconds, link.sends.__len__)
        return bool(link.sends)

    def close(self) -> None:
        aborted = self.watch.broken
        if self._mover is not None:
            self._lanes.submit("close", self._mover.close, aborted)
            self._mover = None
        if aborted and threading.main_thread().is_alive():
            # The caller need not wait, but Python's exit must: a thread that comes back from
            # Gloo in the middle of it crashes the process.
            threading.Thread(target=self._lanes.stop, args=(_CLOSE_SECONDS,), daemon=False).start()
        else:
            self._lanes.stop(_CLOSE_SECONDS)
        self.watch.close()

    def _run_collective(self, call: Call, function: Callable[..., T], *args: Any) -> T:
        try:
            return self._run("collectives", call, None, function, *args)
        finally:
            self._agreement.finish_collective()

    def _run(
        self, lane: str, call: Call, peer: int | None, function: Callable[..., T], *args: Any
    ) -> T:
        """Runs the backend's part of a call with `peer`, or of a collective."""
        agreement, links = self._agreement, self.watch.links
        needed = list(links) if peer is None else [peer]
        # A user's backend gets tensors on their GPU.
        gpus = gpus_of([arg for arg in args if isinstance(arg, Tensor)])
        future = self._lanes.submit(lane, on_current_streams(function, gpus), *args)
        since, progress = now(), self._progress()

        def missing() -> list[int]:
            if future.done():
                return []
            if peer is None:
                return agreement.silent(agreement.unfinished())
            # A peer that has left may have done its part; if not, the backend fails by itself.
            return [] if links[peer].fate is Absence.LEFT else [peer]

        while not wait_for_any([future], PAUSE_SECONDS):
            if progress != (progress := self._progress()):
                since = now()
            if peer is None:
                agreement.show_work()
            self.watch.check(call, since, needed, missing)
            if now() - since >= self.watch.timeout + SILENCE_SECONDS:
                raise self.watch.timed_out(call, missing())

        error = future.exception()
        if error is not None and not isinstance(error, NotImplementedError):
            agreement.diagnose(call, needed)
        return future.result()

    def _progress(self) -> int:
        return self._mover.progress if self._mover else 0
