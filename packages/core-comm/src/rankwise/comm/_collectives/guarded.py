"""Makes a backend that can't be trusted to fail safe to use.

Gloo aborts the process on a count mismatch, ignores `abort()`, and blocks when destroyed broken.
So the ranks first compare calls over the mesh, the backend runs on another thread while this one
watches, and it is closed on another thread too.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import wait
from typing import Any, TypeVar

from torch import Tensor

from rankwise.comm._collectives import calls
from rankwise.comm._collectives.calls import Call, Share
from rankwise.comm._collectives.lanes import Lanes
from rankwise.comm._collectives.mesh import Announcement, Mesh, Presence
from rankwise.comm._collectives.rendezvous import Rendezvous
from rankwise.comm._collectives.transport import Mover
from rankwise.comm._collectives.watch import Absence, Verdict, Watch
from rankwise.comm._waiting import PAUSE_SECONDS, Deadline

T = TypeVar("T")

# A backend often notices a lost peer before the mesh can say which.
_DIAGNOSIS_SECONDS = 1.0
# A waiting rank shows its presence at every pause; one that misses several is stuck.
_SILENCE_SECONDS = 5 * PAUSE_SECONDS
_CLOSE_SECONDS = 2.0


class GuardedTransport:
    def __init__(self, rendezvous: Rendezvous, connect: Callable[[Watch], Mover]) -> None:
        self.watch = Mesh(rendezvous)
        self._links = self.watch.links
        self._lanes = Lanes()
        self._finished = 0
        self._shown_at = 0.0
        self._mover: Mover | None = None
        try:
            start = Call(calls.CONNECT)
            self._agree(start, [])
            self._mover = self._run_collective(start, connect, self.watch)
        except BaseException as error:
            self.watch.end("failed to start", Verdict.of(error, rendezvous.rank))
            self.close()
            raise

    @property
    def mover(self) -> Mover:
        mover = self._mover
        self.watch.check_open()
        assert mover is not None
        return mover

    def collective(
        self, call: Call, send: Tensor, recv: Tensor, shares: Sequence[Share] | None
    ) -> None:
        self._agree(call, [])
        self._run_collective(call, self.mover.collective, call, send, recv, shares)

    def gather(self, kind: int, numbers: list[int]) -> list[list[int]]:
        return self._agree(Call(kind), numbers)

    def send(self, call: Call, tensor: Tensor, peer: int) -> None:
        self.watch.announce(call, [], peer)
        self._run(f"send-{peer}", call, peer, self.mover.send, call, tensor, peer)

    def recv(self, call: Call, tensor: Tensor, peer: int) -> None:
        link, since = self._links[peer], time.monotonic()
        while not link.sends:
            if not link.listen(PAUSE_SECONDS, lambda: link.sends):
                self.watch.check(call, since, [peer], lambda: [] if link.sends else [peer])
        calls.check_received(peer, link.sends.popleft().call, self.watch.rank, call)
        self._run(f"recv-{peer}", call, peer, self.mover.recv, call, tensor, peer)

    def close(self) -> None:
        aborted = self.watch.broken
        if self._mover is not None:
            self._lanes.submit("close", self._mover.close, aborted)
            self._mover = None
        self._lanes.stop(0.0 if aborted else _CLOSE_SECONDS)
        self.watch.close()

    def _agree(self, call: Call, numbers: list[int]) -> list[list[int]]:
        """Waits until every rank has made this very call. Returns each one's numbers."""
        for peer in self._links:
            self.watch.announce(call, numbers, peer)

        def missing() -> list[int]:
            return [peer for peer, link in self._links.items() if not link.collectives]

        since = time.monotonic()
        for link in self._links.values():
            while not link.collectives:
                # Notes of presence may keep coming, so time passing must lead to a check too.
                link.listen(PAUSE_SECONDS, link.collectives.__len__)
                if not link.collectives and time.monotonic() - since >= PAUSE_SECONDS:
                    # A rank that is late reads nothing, and its channel must not fill up.
                    self._show_presence(self._links.keys() - missing())
                    self.watch.check(call, since, self._links, missing)

        heard = {peer: link.collectives.popleft() for peer, link in self._links.items()}
        heard[self.watch.rank] = Announcement(call, numbers)
        if any(each.call != call for each in heard.values()):
            raise calls.mismatch({rank: each.call for rank, each in heard.items()})
        # A peer may have announced this call and then given up on it.
        self.watch.check(call, since, (), list)
        return [heard[rank].numbers for rank in sorted(heard)]

    def _show_presence(self, peers: Iterable[int], force: bool = False) -> None:
        now = time.monotonic()
        if force or now - self._shown_at >= PAUSE_SECONDS:
            self._shown_at = now
            for peer in peers:
                self._links[peer].post(Presence(self._finished), 0.0)

    def _run_collective(self, call: Call, function: Callable[..., T], *args: Any) -> T:
        try:
            return self._run("collectives", call, None, function, *args)
        finally:
            self._finished += 1
            self._show_presence(self._links, force=True)

    def _run(
        self, lane: str, call: Call, peer: int | None, function: Callable[..., T], *args: Any
    ) -> T:
        """Runs the backend's part of a call with `peer`, or of a collective."""
        needed = list(self._links) if peer is None else [peer]
        future = self._lanes.submit(lane, function, *args)
        since, progress = time.monotonic(), self._progress()

        def missing() -> list[int]:
            if future.done():
                return []
            if peer is None:
                return self._silent()
            # A peer that has left may have done its part; if not, the backend fails by itself.
            return [] if self._links[peer].fate is Absence.LEFT else [peer]

        while not wait([future], PAUSE_SECONDS).done:
            if progress != (progress := self._progress()):
                since = time.monotonic()
            if peer is None:
                self._show_presence(self._unfinished())
            self.watch.check(call, since, needed, missing)
            if time.monotonic() - since >= self.watch.timeout + _SILENCE_SECONDS:
                raise self.watch.timed_out(call, missing())

        error = future.exception()
        if error is not None and not isinstance(error, NotImplementedError):
            self._diagnose(call, needed)
        return future.result()

    def _progress(self) -> int:
        return self._mover.progress if self._mover else 0

    def _unfinished(self) -> list[int]:
        return [peer for peer, link in self._links.items() if link.finished <= self._finished]

    def _silent(self) -> list[int]:
        """The peers that have neither finished the current collective nor shown life lately."""
        horizon = time.monotonic() - _SILENCE_SECONDS
        return [peer for peer in self._unfinished() if self._links[peer].heard_at < horizon]

    def _diagnose(self, call: Call, needed: list[int]) -> None:
        """Raises the better error, if a peer's fate explains the backend's."""

        def gone() -> list[int]:
            return [peer for peer in needed if self._links[peer].fate is not None]

        deadline = Deadline(_DIAGNOSIS_SECONDS)
        while not deadline.passed():
            self.watch.check(call, time.monotonic(), needed, gone)
            time.sleep(0.01)
