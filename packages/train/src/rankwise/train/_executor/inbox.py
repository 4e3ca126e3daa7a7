"""The events of all ranks, in one queue."""

import contextlib
import queue
import threading
from collections.abc import Callable, Sequence

from rankwise.comm import RankwiseError
from rankwise.comm.runtime.channels import Peer, Reader, decode, open_reader
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Failure
from rankwise.comm.runtime.platform import Place
from rankwise.comm.runtime.workers import WorkerHandle
from rankwise.train._protocol import Event, Lost, Proposed, Returned

# Ranks that get this far ahead of the driver wait for it, so that a failure is never far behind.
_MOST_EVENTS = 1024
_RING_BYTES = 64 * 1024


class Inbox:
    def __init__(
        self, workers: Sequence[WorkerHandle], relay: Callable[[int, Event], None]
    ) -> None:
        """`relay` sees each event on arrival, on another thread, however busy the driver is."""
        self._relay = relay
        here = Place.here()
        self._events: queue.Queue[tuple[int, Event]] = queue.Queue(_MOST_EVENTS)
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
            self._put(rank, Lost())
        finally:
            reader.close()

    def _put(self, rank: int, event: Event) -> None:
        while not self._is_closed:
            with contextlib.suppress(queue.Full):
                self._events.put((rank, event), timeout=PAUSE_SECONDS)
                return

    def get(self, seconds: float) -> tuple[int, Event] | None:
        try:
            return self._events.get(timeout=seconds)
        except queue.Empty:
            return None

    def close(self) -> None:
        self._is_closed = True


def _event(frames: list[bytearray]) -> Event:
    try:
        event: Event = decode(frames)
    except BaseException as error:  # only a return value can fail to unpickle
        return Returned(None, False, Failure.of(error, "the driver"))
    return event
