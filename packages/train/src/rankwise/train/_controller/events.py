"""Queues the events of all ranks for the driver, relays their broadcasts, and answers their
calls."""

import contextlib
import queue
import threading
from collections.abc import Hashable, Sequence

from rankwise.comm import ClosedError, RankwiseError
from rankwise.comm.runtime.channels import Peer, Reader, decode, open_reader
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Failure
from rankwise.comm.runtime.platform import Place
from rankwise.comm.runtime.workers import WorkerHandle
from rankwise.train._controller.calls import CallMatcher
from rankwise.train._worker import session
from rankwise.train._worker.protocol import (
    CollectiveCalled,
    Disconnected,
    DriverAnswer,
    Proposed,
    Raised,
    Reported,
    Returned,
    RoundsAwaited,
    WorkerEvent,
)

# Ranks that get this far ahead of the driver wait for it, so that a failure is never far behind.
_MOST_EVENTS = 1024
_RING_BYTES = 64 * 1024


class EventQueue:
    def __init__(self, workers: Sequence[WorkerHandle]) -> None:
        self._workers = workers
        self._decided: set[Hashable] = set()
        self._calls = CallMatcher([worker.name for worker in workers])
        # Held while the ranks are told to begin, so that no broadcast reaches a rank before that.
        self.broadcast_lock = threading.Lock()
        here = Place.here()
        self._events: queue.Queue[tuple[int, WorkerEvent]] = queue.Queue(_MOST_EVENTS)
        self._is_closed = False
        readers = [open_reader(Peer(w.rank, w.name), here, w.place, _RING_BYTES) for w in workers]
        self.addresses = [reader.address for reader in readers]
        for reader in readers:
            threading.Thread(
                target=self._read, args=(reader,), name="rankwise-events", daemon=True
            ).start()

    def _read(self, reader: Reader) -> None:
        rank = reader.peer.rank
        try:
            while not self._is_closed:
                if (frames := reader.take(PAUSE_SECONDS)) is not None:
                    self._relay(rank, event := _event(frames))
                    if not isinstance(event, Proposed | CollectiveCalled):
                        self._put(rank, event)
        except RankwiseError:
            self._relay(rank, Disconnected())
            self._put(rank, Disconnected())
        finally:
            reader.close()

    def _relay(self, rank: int, event: WorkerEvent) -> None:
        """Does at once what needs only the other ranks, however busy the driver is."""
        if isinstance(event, Proposed):
            with self.broadcast_lock:
                if event.key not in self._decided:
                    self._decided.add(event.key)
                    self._send_to_all(event)
        elif isinstance(event, CollectiveCalled):
            with self.broadcast_lock:
                self._send(self._calls.arrive(rank, event))
        elif isinstance(event, Returned | Raised | Disconnected):
            with self.broadcast_lock:
                self._send(self._calls.leave(rank, event))
                if rank == 0 and isinstance(event, Returned):
                    self._send_to_all(None)

    def _send(self, answers: list[DriverAnswer]) -> None:
        for answer in () if self._is_closed else answers:
            with contextlib.suppress(ClosedError):
                self._workers[answer.rank].execute_async(session.on_session, _answer, answer)

    def _send_to_all(self, chosen: Proposed | None) -> None:
        for worker in () if self._is_closed else self._workers:
            with contextlib.suppress(ClosedError):
                worker.execute_async(session.on_session, _receive, chosen)

    def _put(self, rank: int, event: WorkerEvent) -> None:
        while not self._is_closed:
            with contextlib.suppress(queue.Full):
                self._events.put((rank, event), timeout=PAUSE_SECONDS)
                return

    def get(self, seconds: float) -> tuple[int, WorkerEvent] | None:
        """The next event. The caller must have published the rounds that earlier ones completed."""
        if self._calls.has_round_waiters:
            with self.broadcast_lock:
                self._send(self._calls.release_round_waiters())
        try:
            rank, event = self._events.get(timeout=seconds)
        except queue.Empty:
            return None
        if isinstance(event, RoundsAwaited):
            with self.broadcast_lock:
                self._send(self._calls.await_rounds(rank, event))
            return self.get(0.0)
        if isinstance(event, Reported | Returned):
            self._calls.count(rank, event)
        return rank, event

    def close(self) -> None:
        with self.broadcast_lock:  # so that no broadcast reaches the next attempt
            self._is_closed = True


def _receive(running: session.Session, chosen: Proposed | None) -> None:
    running.broadcaster.receive(chosen)


def _answer(running: session.Session, answer: DriverAnswer) -> None:
    running.broadcaster.answer(answer)


def _event(frames: list[bytearray]) -> WorkerEvent:
    try:
        event: WorkerEvent = decode(frames)
    except BaseException as error:  # only a return value can fail to unpickle
        return Returned(None, False, Failure.of(error, "the driver"))
    return event
