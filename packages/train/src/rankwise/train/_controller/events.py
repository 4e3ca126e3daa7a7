"""Queues the events of all ranks for the driver, and relays their broadcasts."""

import contextlib
import queue
import threading
from collections.abc import Hashable, Sequence

from rankwise.comm import ClosedError, RankwiseError
from rankwise.comm.runtime.channels import Peer, Reader, decode, open_reader
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Failure
from rankwise.comm.runtime.platform import Place
from rankwise.comm.runtime.workers import WorkerHandle
from rankwise.train._worker import session
from rankwise.train._worker.protocol import Disconnected, Proposed, Returned, WorkerEvent

# Ranks that get this far ahead of the driver wait for it, so that a failure is never far behind.
_MOST_EVENTS = 1024
_RING_BYTES = 64 * 1024


class EventQueue:
    def __init__(self, workers: Sequence[WorkerHandle]) -> None:
        self._workers = workers
        self._decided: set[Hashable] = set()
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
                    if not isinstance(event, Proposed):
                        self._put(rank, event)
        except RankwiseError:
            self._put(rank, Disconnected())
        finally:
            reader.close()

    def _relay(self, rank: int, event: WorkerEvent) -> None:
        """Sends all ranks each key's first proposal at once, however busy the driver is."""
        if isinstance(event, Proposed):
            with self.broadcast_lock:
                if event.key not in self._decided:
                    self._decided.add(event.key)
                    self._send_to_all(event)
        elif rank == 0 and isinstance(event, Returned):
            with self.broadcast_lock:
                self._send_to_all(None)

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
        try:
            return self._events.get(timeout=seconds)
        except queue.Empty:
            return None

    def close(self) -> None:
        with self.broadcast_lock:  # so that no broadcast reaches the next attempt
            self._is_closed = True


def _receive(running: session.Session, chosen: Proposed | None) -> None:
    running.broadcaster.receive(chosen)


def _event(frames: list[bytearray]) -> WorkerEvent:
    try:
        event: WorkerEvent = decode(frames)
    except BaseException as error:  # only a return value can fail to unpickle
        return Returned(None, False, Failure.of(error, "the driver"))
    return event
