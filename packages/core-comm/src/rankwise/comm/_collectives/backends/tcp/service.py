"""The thread that makes a rank's links, and passes news on even while the rank computes."""

import itertools
import math
import os
import socket
from collections.abc import Callable
from concurrent.futures import Future

from rankwise.comm._collectives.backends.native.engine import Lane, NativeEngine
from rankwise.comm._collectives.backends.tcp.connector import Connector, Endpoint
from rankwise.comm._collectives.backends.tcp.gossip import Gossip, acknowledge
from rankwise.comm._collectives.backends.tcp.loop import SocketLoop
from rankwise.comm._collectives.backends.tcp.notices import Left, Notice, Position
from rankwise.comm.runtime.failures import Deadline, Failure
from rankwise.comm.runtime.platform import explain_shortage, now, unsent_bytes
from rankwise.comm.runtime.threads import Notifier, start_call, wait_for_futures

# When all ranks time out together, one answer serves many roll calls.
_SECONDS_BETWEEN_ANSWERS = 0.25
# A rank that leaves waits for its last bytes to arrive, unless none does for this long.
_LINGER_SECONDS = 2.0
_LINGER_POLL_SECONDS = 0.001

_running: set["LinkService"] = set()


class LinkService:
    """Any thread may call the public methods, and wait on `changed` for news and new links."""

    def __init__(
        self,
        rank: int,
        endpoints: list[Endpoint],
        engine: NativeEngine,
        idle_seconds: Callable[[], float | None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self._rank, self._engine = rank, engine
        self._idle_seconds, self._on_error = idle_seconds, on_error
        self.changed = Notifier()
        self.unreachable: dict[int, str] = {}  # why a call to each failed
        self.linked: set[int] = set()  # the peers to which there has been a control link
        self._loop = SocketLoop()
        self.gossip = Gossip(rank, len(endpoints), self._on_news)
        self._connector = Connector(self._loop, rank, endpoints, self._on_link, self._on_no_link)
        # Callers add to the first only after posting, so that an interrupt loses no request. Two
        # may then post the same one, and the second set, the loop's own, drops the repeat.
        self._wanted: set[tuple[Lane, int]] = set()
        self._called: set[tuple[Lane, int]] = set()
        self._data_links: dict[socket.socket, int] = {}  # the engine owns their descriptors
        self._serials = itertools.count()
        self._answer_at, self._answered_at, self._asks = math.inf, -math.inf, False
        self._is_closing = False
        self._ended: Future[None] | None = None

    def start(self, listener: socket.socket) -> None:
        self._loop.advance(self._connector.accept(listener))
        _running.add(self)
        self._ended = start_call("rankwise-tcp", self._run)

    def want(self, lane: Lane, peer: int) -> bool:
        """Asks for a link, and a control link beside it. Returns whether that is new."""
        if is_new := (lane, peer) not in self._wanted:
            self._loop.post(self._connect, lane, peer)
            self._wanted.add((lane, peer))
        return is_new

    def call_roll(self) -> None:
        self._loop.post(self._schedule_position, True)

    def announce_end(self, failure: Failure | None) -> None:
        notice = Notice(self._rank, failure or Left(self._engine.position()[0]))
        self._loop.post(self.gossip.spread, notice)

    def close(self) -> None:
        self._is_closing = True
        self._loop.post(int)  # wakes it
        if self._ended:
            wait_for_futures([self._ended], None)
        else:
            self._release()

    def _run(self) -> None:
        try:
            while not self._is_closing:
                self._turn(math.inf)
            self._linger()
        finally:
            self._release()

    def _turn(self, seconds: float) -> None:
        try:
            if (moment := now()) >= self._answer_at:
                self._spread_position()
            self._loop.run_once(min(seconds, self.gossip.flush(), self._answer_at - moment))
        except Exception as error:  # such as a shortage of descriptors
            explained = explain_shortage(error)
            self._on_error(explained if isinstance(explained, Exception) else error)

    def _linger(self) -> None:
        """The kernel would go on sending after a close, but not once the container has gone."""
        self._turn(0.0)
        self.gossip.flush()
        for link in self._data_links:
            acknowledge(link)
        fewest, deadline = math.inf, Deadline(_LINGER_SECONDS)
        while (count := self._undelivered_bytes()) and not deadline.passed():
            if count < fewest:
                fewest, deadline = count, Deadline(_LINGER_SECONDS)
            self._turn(_LINGER_POLL_SECONDS)

    def _undelivered_bytes(self) -> int:
        endings, links = self.gossip.endings, self.gossip.links.values()
        counts = [(link.peer, link.undelivered_bytes()) for link in links]
        if isinstance(endings.get(self._rank), Left):
            counts += [(peer, unsent_bytes(link)) for link, peer in self._data_links.items()]
        return sum(count for peer, count in counts if peer not in endings)

    def _release(self) -> None:
        _running.discard(self)
        self._loop.close()
        for link in self._data_links:
            link.detach()
        self._engine.close()

    def _connect(self, lane: Lane, peer: int) -> None:
        """A sender opens its link, and the lower rank the one for collectives."""
        if (lane, peer) in self._called or (lane is Lane.COLLECTIVES and self._rank > peer):
            return
        self._called.add((lane, peer))
        if lane is not Lane.CONTROL:
            self._connect(Lane.CONTROL, peer)
        if lane is not Lane.INCOMING and not (lane is Lane.CONTROL and peer in self.linked):
            self._loop.advance(self._connector.call(lane, peer))

    def _on_link(self, lane: Lane, peer: int, link: socket.socket) -> None:
        if lane is Lane.CONTROL:
            self.linked.add(peer)
            self._loop.advance(self.gossip.follow(peer, link))
        else:
            self._data_links[link] = peer
            self._engine.attach(lane, peer, link.fileno())
        self.changed.notify_all()

    def _on_no_link(self, peer: int, error: OSError) -> None:
        self.unreachable[peer] = str(error)
        self.changed.notify_all()

    def _on_news(self, notice: Notice) -> None:
        if isinstance(notice.news, Failure):
            self._engine.raise_alarm()
        elif isinstance(notice.news, Position) and notice.news.asks and notice.rank != self._rank:
            self._schedule_position(False)
        self.changed.notify_all()

    def _schedule_position(self, asks: bool) -> None:
        self._asks |= asks
        self._answer_at = max(now(), self._answered_at + _SECONDS_BETWEEN_ANSWERS)

    def _spread_position(self) -> None:
        finished = self._engine.position()[0]
        position = Position(next(self._serials), self._asks, finished, self._idle_seconds())
        self._answer_at, self._answered_at, self._asks = math.inf, now(), False
        self.gossip.spread(Notice(self._rank, position))


def _close_in_child() -> None:
    """A child, such as a data loader's, would keep the links open after its parent has died."""
    for service in _running.copy():
        service._release()
        service._engine.close_in_child()


os.register_at_fork(after_in_child=_close_in_child)
