"""Compares the ranks' calls over the control plane, for backends that hang or crash on a mismatch.

Waiting ranks also exchange heartbeats, so that a timeout blames the rank that is stuck.
"""

import time
from collections import deque
from collections.abc import Collection, Iterable

from rankwise.comm._collectives import calls
from rankwise.comm._collectives.calls import Call
from rankwise.comm._collectives.control.plane import Announcement, ControlPlane, Heartbeat
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Deadline
from rankwise.comm.runtime.platform import now

# A waiting rank sends a heartbeat at every pause. A rank that misses several is stuck.
SILENCE_SECONDS = 5 * PAUSE_SECONDS
# A backend often notices a lost peer before the control plane knows which peer it is.
_DIAGNOSIS_SECONDS = 1.0


class Agreement:
    def __init__(self, control: ControlPlane) -> None:
        self._control, self._peers = control, control.connections
        self._finished = 0
        self._heartbeat_at = 0.0

    def on_collective(self, call: Call, numbers: list[int]) -> list[list[int]]:
        """Waits until every rank has made the same call. Returns each rank's `numbers`."""
        control = self._control
        for peer in self._peers:
            control.announce(call, numbers, peer)

        since = now()
        for conn in self._peers.values():
            while not conn.collectives:
                # Heartbeats may keep ending `listen` early, so the check goes by elapsed time.
                conn.listen(PAUSE_SECONDS, conn.collectives.__len__)
                if not conn.collectives and now() - since >= PAUSE_SECONDS:
                    # Only to waiting ranks: a late rank isn't reading, so its channel would fill.
                    self.send_heartbeats(self._announced())
                    control.check(call, since, self._peers, self._late)

        heard = {peer: conn.collectives.popleft() for peer, conn in self._peers.items()}
        heard[control.rank] = Announcement(call, numbers)
        if any(each.call != call for each in heard.values()):
            raise calls.mismatch({rank: each.call for rank, each in heard.items()})
        # A peer may have announced this call and then given up on it.
        control.check(call, since, (), list)
        return [heard[rank].numbers for rank in sorted(heard)]

    def on_send(self, call: Call, numbers: list[int], peer: int) -> None:
        """Announces the send, and waits until `peer` announces its receive."""
        self._control.announce(call, numbers, peer)
        self._next(self._peers[peer].receives, call, peer)

    def on_recv(self, call: Call, peer: int) -> list[int]:
        """Waits until `peer` has announced the matching send. Returns its numbers."""
        sent = self._next(self._peers[peer].sends, call, peer)
        calls.check_received(peer, sent.call, self._control.rank, call)
        return sent.numbers

    def _next(self, heard: deque[Announcement], call: Call, peer: int) -> Announcement:
        since = now()
        while not heard:
            self._peers[peer].listen(PAUSE_SECONDS, heard.__len__)
            if not heard:
                self._control.check(call, since, [peer], lambda: [] if heard else [peer])
        return heard.popleft()

    def send_heartbeats(self, peers: Iterable[int], force: bool = False) -> None:
        moment = now()
        if force or moment - self._heartbeat_at >= PAUSE_SECONDS:
            self._heartbeat_at = moment
            for peer in peers:
                self._peers[peer].post(Heartbeat(self._finished), 0.0)

    def heartbeat_waiting_peers(self) -> None:
        """Sends heartbeats to the peers that wait in the current collective, or in the next."""
        self.send_heartbeats({*self.unfinished(), *self._announced()})

    def finish_collective(self) -> None:
        self._finished += 1
        self.send_heartbeats(self._peers, force=True)

    def unfinished(self) -> list[int]:
        return [peer for peer, conn in self._peers.items() if conn.finished <= self._finished]

    def silent(self, peers: Iterable[int]) -> list[int]:
        """The peers whose heartbeats have stopped. If one has been silent for long, those that were
        silent for under half as long are taken to be merely busy.
        """
        moment = now()
        silences = {peer: moment - self._peers[peer].heard_at for peer in peers}
        least = max(SILENCE_SECONDS, max(silences.values(), default=0.0) / 2)
        return [peer for peer, seconds in silences.items() if seconds >= least]

    def diagnose(self, call: Call, needed: Collection[int]) -> None:
        """Call after a backend error. If a peer's failure soon explains it, raises that instead."""

        def gone() -> list[int]:
            return [peer for peer in needed if self._peers[peer].status is not None]

        deadline = Deadline(_DIAGNOSIS_SECONDS)
        while not deadline.passed():
            self._control.check(call, now(), needed, gone)
            time.sleep(0.01)

    def _announced(self) -> list[int]:
        return [peer for peer, conn in self._peers.items() if conn.collectives]

    def _late(self) -> list[int]:
        """The peers to blame. Skips live ones still in the previous collective, unless all are."""
        late = [peer for peer, conn in self._peers.items() if not conn.collectives]
        silent = self.silent(late)
        return [p for p in late if p in silent or self._peers[p].finished >= self._finished] or late
