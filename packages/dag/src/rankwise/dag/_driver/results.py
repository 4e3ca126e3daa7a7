"""Collecting results in order, for callers who ask in any order, from any thread.

No thread runs for a plain `get`: whoever needs a result reads the channels, and files what belongs
to others on the way.
"""

import asyncio
import collections
import contextlib
import copy
import logging
import threading
from collections.abc import Generator
from concurrent.futures import Future, InvalidStateError, wait
from typing import Any

from rankwise.comm import ClosedError, PeerLostError
from rankwise.comm._channels import Reader
from rankwise.comm._channels.codec import decode, holds
from rankwise.comm._failure import Failure
from rankwise.comm._serial import SerialThread
from rankwise.comm._waiting import PAUSE_SECONDS, Deadline
from rankwise.dag._driver.crew import Crew

logger = logging.getLogger("rankwise.dag")


class ResultRef:
    """The result of one execution. Call `get`, or await it; both can be repeated."""

    __slots__ = ("_collector", "_done", "_error", "_messages", "_size", "_value", "_waiters")
    _value: Any

    def __init__(self, collector: "Collector") -> None:
        self._collector = collector
        self._messages: list[list[bytearray]] | None = []  # None once decoded
        self._size = 0
        self._done = False
        self._error: Exception | None = None
        self._waiters: list[Future[None]] = []

    def get(self, timeout: float | None = None) -> Any:
        """Raises what the execution raised, or TimeoutError, after which it can be called again."""
        if not self._done:
            self._collector.wait_for(self, timeout)
        if self._messages is not None:
            self._collector.open(self)
        if self._error is not None:
            raise self._error
        return self._value

    def __await__(self) -> Generator[Any, None, Any]:
        if not self._done:
            yield from asyncio.wrap_future(self._collector.when_done(self)).__await__()
        return self.get()

    def _finish(self) -> None:
        self._done = True
        for waiter in self._waiters:
            with contextlib.suppress(InvalidStateError):
                waiter.set_result(None)

    def __del__(self) -> None:
        if self._messages:
            self._collector.released.append(self._size)
            if failure := _first_failure(self._messages):
                logger.warning(
                    "a result that was never read had failed on %s: %s",
                    failure.origin,
                    failure.summary,
                )


def _first_failure(messages: list[list[bytearray]]) -> Failure | None:
    failures: list[Failure] = [decode(frames) for frames in messages if holds(frames, Failure)]
    return min(failures, key=lambda failure: failure.is_echo) if failures else None


class Collector:
    def __init__(self, crew: Crew, readers: list[Reader], picks: list[int], is_list: bool) -> None:
        """`picks` are the graph's outputs, as indices into `readers`."""
        self._crew, self._readers, self._picks, self._is_list = crew, readers, picks, is_list
        self.pending: collections.deque[ResultRef] = collections.deque()
        self.failure: Exception | None = None
        self._reading = threading.Lock()
        self._opening = threading.RLock()
        self._helper: SerialThread | None = None
        # Sizes are queued, not subtracted, because a finaliser may interrupt any other code.
        self.released: collections.deque[int] = collections.deque()
        self._collected_bytes = self._released_bytes = 0

    def unread_bytes(self) -> int:
        """For one thread at a time."""
        while self.released:
            self._released_bytes += self.released.popleft()
        return self._collected_bytes - self._released_bytes

    def wait_for(self, ref: ResultRef, timeout: float | None) -> None:
        deadline = None if timeout is None else Deadline(timeout)
        waiter = None
        while not ref._done:
            pause = PAUSE_SECONDS if deadline is None else deadline.pause()
            if waiter is None and self._reading.acquire(False):
                try:
                    progressed = ref._done or self._collect(pause)
                finally:
                    self._reading.release()
            else:
                waiter = waiter or self.when_done(ref)
                progressed = bool(wait([waiter], pause).done)
            if not progressed and deadline is not None and deadline.passed():
                raise TimeoutError(
                    f"no result after {timeout:g} s{self._awaited()}; call get() again to wait on"
                )

    def wait_for_all(self) -> None:
        with contextlib.suppress(IndexError):
            self.wait_for(self.pending[-1], None)

    def _awaited(self) -> str:
        with contextlib.suppress(IndexError):
            return f", from {self._readers[len(self.pending[0]._messages or ())].peer.name}"
        return ""

    def when_done(self, ref: ResultRef) -> Future[None]:
        """For callers who can't do the reading: a helper thread does it for them."""
        waiter: Future[None] = Future()
        ref._waiters.append(waiter)
        with self._opening:
            if ref._done:
                ref._finish()
            else:
                self._helper = self._helper or SerialThread("rankwise-dag-results")
                self._helper.submit(self._collect_until, ref)
        return waiter

    def _collect_until(self, ref: ResultRef) -> None:
        while not ref._done:
            with self._reading:
                if not ref._done:
                    self._collect(PAUSE_SECONDS)

    def make_room(self) -> bool:
        """Reads on, so that full channels drain. False if this thread had nothing to read."""
        if not self._reading.acquire(False):
            return False
        try:
            if not self.pending:
                self._crew.check()
                return False
            self._collect(PAUSE_SECONDS)
            return True
        finally:
            self._reading.release()

    def _collect(self, pause: float) -> bool:
        """Goes on with the oldest execution, and returns whether it is done. Needs `_reading`."""
        ref = self.pending[0]
        messages = ref._messages
        assert messages is not None
        try:
            if self.failure is not None:
                raise self.failure
            for reader in self._readers[len(messages) :]:
                try:
                    frames = reader.take(pause)
                except (ClosedError, PeerLostError) as symptom:
                    raise self.failure or self._crew.diagnose(symptom) from None
                if frames is None:
                    self._crew.check()
                    return False
                messages.append(frames)
                size = len(frames[0]) if len(frames) == 1 else sum(map(len, frames))
                ref._size += size
                self._collected_bytes += size
        except Exception as error:
            self.failure = self.failure or error
            self._fail_pending()
        else:
            self.pending.popleft()
            ref._finish()
        return True

    def _fail_pending(self) -> None:
        assert self.failure is not None
        while self.pending:
            self.fail(self.pending.popleft())

    def fail(self, ref: ResultRef) -> None:
        self.released.append(ref._size)
        # A copy each, so that tracebacks don't pile up on one exception.
        ref._messages, ref._error = None, copy.copy(self.failure)
        ref._finish()

    def open(self, ref: ResultRef) -> None:
        with self._opening:
            messages = ref._messages
            if messages is None:
                return
            values = list(map(decode, messages))
            if Failure in map(type, values):
                failure = _first_failure(messages)
                assert failure is not None
                ref._error = failure.error()
            elif self._is_list:
                ref._value = list(map(values.__getitem__, self._picks))
            else:
                ref._value = values[self._picks[0]]
            ref._messages = None
            self.released.append(ref._size)

    def close(self, reason: Exception) -> None:
        """Fails every result that has yet to arrive."""
        self.failure = self.failure or reason
        with self._reading:
            self._fail_pending()
        with self._opening:
            helper, self._helper = self._helper, None
        if helper is not None:
            helper.stop(wait_seconds=1.0)
