"""Comparing the ranks' calls over the mesh, for a backend that would hang or crash on a mismatch.

Ranks that wait also show each other that they live, so that a timeout blames the one that doesn't.
"""

import time
from collections import deque
from collections.abc import Collection, Iterable

from rankwise.comm._collectives import calls
from rankwise.comm._collectives.calls import Call
from rankwise.comm._collectives.control.plane import Announcement, ControlPlane, Presence
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Deadline
from rankwise.comm.runtime.platform import now

# A waiting rank shows its presence at every pause; one that misses several is stuck.
SILENCE_SECONDS = 5 * PAUSE_SECONDS
# A backend often notices a lost peer before the mesh can say which.
_DIAGNOSIS_SECONDS = 1.0


class Agreement:
    def __init__(self, mesh: ControlPlane) -> None:
        self._mesh, self._links = mesh, mesh.links
        self._finished = 0
        self._shown_at = 0.0

    def on_collective(self, call: Call, numbers: list[int]) -> list[list[int]]:
        """Waits until every rank has made this very call. Returns each one's numbers."""
        mesh = self._mesh
        for peer in self._links:
            mesh.announce(call, numbers, peer)

        since = now()
        for link in self._links.values():
            while not link.collectives:
                # Notes of presence may keep coming, so time passing must lead to a check too.
                link.listen(PAUSE_SECONDS, link.collectives.__len__)
                if not link.collectives and now() - since >= PAUSE_SECONDS:
                    # A rank that is late reads nothing, and its channel must not fill up.
                    self.show_presence(self._announced())
                    mesh.check(call, since, self._links, self._late)

        heard = {peer: link.collectives.popleft() for peer, link in self._links.items()}
        heard[mesh.rank] = Announcement(call, numbers)
        if any(each.call != call for each in heard.values()):
            raise calls.mismatch({rank: each.call for rank, each in heard.items()})
        # A peer may have announced this call and then given up on it.
        mesh.check(call, since, (), list)
        return [heard[rank].numbers for rank in sorted(heard)]

    def on_send(self, call: Call, numbers: list[int], peer: int) -> None:
        """Announces the send, and waits until `peer` announces its receive."""
        self._mesh.announce(call, numbers, peer)
        self._next(self._links[peer].receives, call, peer)

    def on_recv(self, call: Call, peer: int) -> list[int]:
        """Waits until `peer` has announced the matching send. Returns its numbers."""
        sent = self._next(self._links[peer].sends, call, peer)
        calls.check_received(peer, sent.call, self._mesh.rank, call)
        return sent.numbers

    def _next(self, heard: deque[Announcement], call: Call, peer: int) -> Announcement:
        since = now()
        while not heard:
            self._links[peer].listen(PAUSE_SECONDS, heard.__len__)
            if not heard:
                self._mesh.check(call, since, [peer], lambda: [] if heard else [peer])
        return heard.popleft()

    def show_presence(self, peers: Iterable[int], force: bool = False) -> None:
        moment = now()
        if force or moment - self._shown_at >= PAUSE_SECONDS:
            self._shown_at = moment
            for peer in peers:
                self._links[peer].post(Presence(self._finished), 0.0)

    def show_work(self) -> None:
        """Shows presence to the peers that wait in the current collective, or for the next."""
        self.show_presence({*self.unfinished(), *self._announced()})

    def finish_collective(self) -> None:
        self._finished += 1
        self.show_presence(self._links, force=True)

    def unfinished(self) -> list[int]:
        return [peer for peer, link in self._links.items() if link.finished <= self._finished]

    def silent(self, peers: Iterable[int]) -> list[int]:
        """Beside a peer that has been silent for long, one that is briefly so is merely busy."""
        moment = now()
        silences = {peer: moment - self._links[peer].heard_at for peer in peers}
        least = max(SILENCE_SECONDS, max(silences.values(), default=0.0) / 2)
        return [peer for peer, seconds in silences.items() if seconds >= least]

    def diagnose(self, call: Call, needed: Collection[int]) -> None:
        """Raises the better error, if a peer's fate explains one that the backend has raised."""

        def gone() -> list[int]:
            return [peer for peer in needed if self._links[peer].fate is not None]

        deadline = Deadline(_DIAGNOSIS_SECONDS)
        while not deadline.passed():
            self._mesh.check(call, now(), needed, gone)
            time.sleep(0.01)

    def _announced(self) -> list[int]:
        return [peer for peer, link in self._links.items() if link.collectives]

    def _late(self) -> list[int]:
        """A peer that lives, and is still in the last collective, may be held up by another."""
        late = [peer for peer, link in self._links.items() if not link.collectives]
        silent = self.silent(late)
        return [p for p in late if p in silent or self._links[p].finished >= self._finished] or late
