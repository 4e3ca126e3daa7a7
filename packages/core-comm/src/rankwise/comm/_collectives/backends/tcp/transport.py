"""The `tcp` and `hierarchical` transport: forms the group, and decides when a wait should end."""

import contextlib
import math

from rankwise.comm._collectives.backends.native.engine import (
    CallFields,
    Lane,
    LinkState,
    Pause,
    open_engine,
)
from rankwise.comm._collectives.backends.native.transport import NativeTransport, lane_of
from rankwise.comm._collectives.backends.shm.memory import NodeMemory
from rankwise.comm._collectives.backends.tcp.connector import ACKNOWLEDGE_SECONDS, Endpoint, listen
from rankwise.comm._collectives.backends.tcp.notices import (
    Left,
    Position,
    judge_roll_call,
    neighbours,
    status_of,
)
from rankwise.comm._collectives.backends.tcp.service import LinkService
from rankwise.comm._collectives.calls import BARRIER, CONNECT, RECV, SEND, Call
from rankwise.comm._collectives.control.watch import PeerExit, PeerStatuses
from rankwise.comm._errors import PeerLostError
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Deadline, Failure, wait_until
from rankwise.comm.runtime.platform import now
from rankwise.comm.runtime.rendezvous import Rendezvous

# A roll call ends once no answer has come for this long.
_ANSWER_SECONDS = 1.0
# A collective pauses ten times a second, whether it waits or works.
_STUCK_SECONDS = 1.0
# A peer that refuses a call may have left in good order, with its notice still on the way.
_NOTICE_SECONDS = 1.0


class TcpTransport(NativeTransport):
    def __init__(self, rendezvous: Rendezvous, shares_memory: bool) -> None:
        super().__init__(rendezvous.rank, rendezvous.world_size, rendezvous.timeout)
        places, nodes = [member.place for member in rendezvous.members], rendezvous.nodes()
        self._memory: NodeMemory | None = None
        self._suspects: dict[int, Deadline] = {}  # each counts as dead once its deadline passes
        # The collectives that were finished when one last advanced after a pause, and when it did.
        self._advanced = (-1, 0.0)
        self._paused_at = -math.inf  # when a collective last showed that it is running
        with contextlib.ExitStack() as undo:
            if shares_memory:
                self._memory = NodeMemory(rendezvous, next(n for n in nodes if self.rank in n))
                undo.callback(self._memory.close)
            view = self._memory.view if self._memory else None
            self.engine = open_engine(self, self.rank, nodes, view, tcp=True)
            undo.callback(self.engine.close)
            listener, own = listen(places[self.rank].listen_address(places))
            undo.enter_context(listener)
            self._endpoints = rendezvous.gather("endpoints", own, Endpoint)
            self._service = LinkService(
                self.rank, self._endpoints, self.engine, self._idle_seconds, self.fail
            )
            undo.pop_all()
        try:
            self._service.start(listener)
            rendezvous.on_give_up = self.break_with
            self._link_to_neighbours(rendezvous)
            # Opens the links that every collective needs.
            self.engine.run((BARRIER, 0, 0, 0, 0), 0, 1, 0, 0, None, -1)
        except BaseException as error:
            self.end("failed to start", Failure.for_peers(error, self.rank))
            self.close()
            raise

    def _link_to_neighbours(self, rendezvous: Rendezvous) -> None:
        service = self._service
        called = {peer for peer in neighbours(self.rank, self.size) if peer > self.rank}
        for peer in called:
            service.want(Lane.CONTROL, peer)

        def unanswered() -> list[int]:
            return sorted(called - service.linked.copy() - service.unreachable.copy().keys())

        start, since = Call(CONNECT), now()
        while unanswered():
            service.changed.wait(PAUSE_SECONDS, lambda: not unanswered())
            self.check(start, since, (), unanswered)
        # Through the store, which says why if a peer refused the call because it has given up.
        own = service.unreachable.copy()
        failures = rendezvous.gather("connected", own, dict[int, str], grace=_ANSWER_SECONDS)
        for rank, reasons in enumerate(failures):
            for peer, reason in reasons.items():
                raise self._unreachable(rank, peer, reason)

    def _unreachable(self, rank: int, peer: int, reason: str) -> PeerLostError:
        there = self._endpoints[peer]
        return PeerLostError(
            f"rank {rank} can't reach rank {peer} at {there.ip}, port {there.port} ({reason}); "
            "check that it runs, and that no firewall stands between the hosts",
            peer,
        )

    def has_message(self, peer: int, seconds: float) -> bool:
        self.check_open()
        self._service.gossip.awaited.add(peer)
        if not self._await_link(Lane.INCOMING, peer, seconds):
            return False
        state = self.engine.incoming(peer, seconds)
        if state == LinkState.ENDED:
            self._service.changed.wait(seconds, bool)
        return state == LinkState.READABLE

    def _await_link(self, lane: Lane, peer: int, seconds: float) -> bool:
        """Asks for the link, or else waits for it. Returns whether it was there or is a ring."""
        if self.engine.is_attached(lane, peer):
            return True
        if self._memory and lane is not Lane.COLLECTIVES and peer in self._memory.ranks:
            self._service.want(Lane.CONTROL, peer)
            self._memory.attach_ring(self.engine, lane, peer)
            return True
        if not self._service.want(lane, peer):
            self._service.changed.wait(seconds, lambda: self.engine.is_attached(lane, peer))
        return False

    def on_pause(self, fields: CallFields, reason: int, peer: int, since: float | None) -> float:
        if lane_of(Call(*fields).kind) is Lane.COLLECTIVES:
            self._paused_at = now()
            if since is None:
                self._advanced = (self.engine.position()[0], self._paused_at)
        return super().on_pause(fields, reason, peer, since)

    def _pause(self, call: Call, reason: Pause, lane: Lane, peer: int, since: float) -> float:
        self._service.gossip.awaited.add(peer)
        if reason is Pause.UNCONNECTED:
            self._await_link(lane, peer, PAUSE_SECONDS)
        elif reason is Pause.HUNG_UP:  # its control link will say why
            self._suspects.setdefault(peer, Deadline(ACKNOWLEDGE_SECONDS))
            self._service.changed.wait(PAUSE_SECONDS, lambda: peer in self.peer_statuses())

        def missing() -> list[int]:
            if reason is Pause.UNCONNECTED and self.engine.is_attached(lane, peer):
                return []
            if lane is Lane.COLLECTIVES:
                return self._awaited(peer, reason is Pause.HUNG_UP)
            is_ready = lane is Lane.INCOMING and self.engine.incoming(peer, 0) == LinkState.READABLE
            return [] if is_ready else [peer]

        needed = range(self.size) if lane is Lane.COLLECTIVES else [peer]
        return self.check(call, since, needed, missing)

    def _has_ended(self, peer: int) -> bool:
        return peer in self._service.gossip.endings

    def _awaited(self, peer: int, has_hung_up: bool) -> list[int]:
        """In a collective: the peer, and every rank that left before it had done its part."""
        finished, endings = self.engine.position()[0], self._service.gossip.endings.copy()
        left = {rank: end.finished for rank, end in endings.items() if isinstance(end, Left)}
        early = [rank for rank, count in left.items() if count <= finished]
        # A peer that finished and left is not missing: its last bytes are on their way. This rank's
        # own number then keeps the list from being empty, so that the timeout still runs.
        return [*early, peer if has_hung_up or peer not in left else self.rank]

    def _idle_seconds(self) -> float | None:
        """None unless the rank is in a collective, and not stuck there, as in a signal handler."""
        (finished, seconds), (earlier, since) = self.engine.position(), self._advanced
        if seconds is None or min(seconds, now() - self._paused_at) > _STUCK_SECONDS:
            return None
        return now() - since if earlier == finished else 0.0

    def _on_timeout(self, call: Call, absent: list[int]) -> float:
        """A rank sees only its neighbours in a collective, so it asks all ranks where they are."""
        if call.kind in (SEND, RECV, CONNECT):
            return super()._on_timeout(call, absent)
        asked_at, service = now(), self._service
        service.call_roll()

        def answers() -> dict[int, Position | None]:
            heard = service.gossip.positions.copy()
            fresh = {rank: at for rank, (at, moment) in heard.items() if moment >= asked_at}
            peers = [rank for rank in range(self.size) if rank != self.rank]
            return {rank: fresh.get(rank) for rank in peers if not self._has_ended(rank)}

        def silent() -> int:
            return sum(answer is None for answer in answers().values())

        def another_answers(pause: float) -> bool:
            self._paused_at = now()
            self.check(call, asked_at, (), list)
            service.changed.wait(pause, lambda: silent() < count)
            return silent() < count

        while (count := silent()) and wait_until(another_answers, _ANSWER_SECONDS):
            pass
        late, idle = judge_roll_call(self.engine.position()[0], answers(), self.timeout)
        if idle is not None:
            return now() - idle
        raise self.timed_out(call, late or [rank for rank in absent if rank != self.rank])

    def peer_statuses(self) -> PeerStatuses:
        service = self._service
        for peer in service.unreachable.copy():
            self._suspects.setdefault(peer, Deadline(_NOTICE_SECONDS))
        statuses = {rank: status_of(news) for rank, news in service.gossip.endings.copy().items()}
        for peer, deadline in self._suspects.copy().items():
            if deadline.passed():
                statuses.setdefault(peer, PeerExit.DIED)
        statuses.pop(self.rank, None)
        return {
            peer: status
            for peer, status in statuses.items()
            if status is not PeerExit.LEFT or not self._may_still_deliver(peer)
        }

    def _may_still_deliver(self, peer: int) -> bool:
        """A peer's notice can overtake its last messages, which end with the link."""
        is_ring = self._memory is not None and peer in self._memory.ranks
        return not is_ring and self.engine.incoming(peer, 0.0) == LinkState.EMPTY

    def _notify_peers(self, failure: Failure | None) -> None:
        self._service.announce_end(failure)
        self.engine.raise_alarm()

    def close(self) -> None:
        self._service.close()
        if self._memory:
            self._memory.close()
