"""Collecting results in order, for callers who ask in any order, from any thread.

A plain `get` involves no other thread: the caller reads the rings, and buffers any earlier results
that it finds there. See `interrupts` for the rules that this code follows.
"""

import asyncio
import collections
import contextlib
import copy
import functools
from collections.abc import Callable, Generator
from typing import Any

from rankwise.comm import ClosedError, PeerLostError, RankwiseError
from rankwise.comm.runtime.channels import decode
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Deadline, Failure
from rankwise.comm.runtime.threads import Notifier, start_call
from rankwise.dag._driver.buffered_results import first_failure
from rankwise.dag._driver.interrupts import raise_if_caused_by_value, reentrancy_error
from rankwise.dag._driver.monitor import Monitor
from rankwise.dag._planning.plan import Plan
from rankwise.dag._protocol import EXECUTION


class ResultRef:
    """The result of one execution. Call `get`, or await it; both can be repeated."""

    __slots__ = (
        *("__weakref__", "_collector", "_done", "_is_delegated", "_is_cancelled", "_messages"),
        *("_is_buffered", "_number", "_outcomes", "_tag", "_waiters"),
    )
    _number: int
    _tag: bytes  # the number, as a frame

    def __init__(self, collector: "Collector") -> None:
        self._collector = collector
        self._messages: list[list[bytearray]] | None = []  # None once there is an outcome
        # (value, error) pairs. Racing threads may each append one, and the first wins.
        self._outcomes: list[tuple[Any, Exception | None]] = []
        self._done = self._is_buffered = self._is_delegated = self._is_cancelled = False
        self._waiters: list[Callable[[], None]] = []

    def get(self, timeout: float | None = None) -> Any:
        """Raises what the execution raised, or TimeoutError, after which it can be called again."""
        if not self._done:
            self._collector.wait_for(self, timeout)
        if self._messages is not None:
            self._collector.decode_result(self)
        value, error = self._outcomes[0]
        if error is not None:
            raise error
        return value

    def __await__(self) -> Generator[Any, None, Any]:
        if not self._done:
            loop = asyncio.get_running_loop()
            done = loop.create_future()
            self._collector.when_done(self, functools.partial(_wake, loop, done))
            yield from done
        return self.get()


def _wake(loop: asyncio.AbstractEventLoop, done: asyncio.Future[None]) -> None:
    def settle() -> None:
        if not done.done():
            done.set_result(None)

    try:
        loop.call_soon_threadsafe(settle)
    except RuntimeError:
        if not loop.is_closed():
            raise


class Collector:
    def __init__(self, plan: Plan, monitor: Monitor) -> None:
        edges = [edge for edge in plan._edges if edge.target is None]
        position = {edge.node: index for index, edge in enumerate(edges)}
        self._output_indices = [position[node] for node in plan._outputs]  # into `readers`
        self._is_list = plan._returns_list
        # An interrupt inside ZeroMQ's calls can lose a message, so the receiver thread reads.
        self.is_remote = "zmq" in [edge.transport for edge in edges]
        self._monitor = monitor
        # Oldest first. After an interrupt, a result may be here twice, or already be done.
        self.pending: collections.deque[ResultRef] = collections.deque()
        self._finished = Notifier()

    def wait_for(self, ref: ResultRef, timeout: float | None) -> None:
        deadline = None if timeout is None else Deadline(timeout)
        while not ref._done:
            pause = PAUSE_SECONDS if deadline is None else deadline.pause()
            if self._monitor.failure is not None:
                self._fail(ref)
                return
            progressed = None if self.is_remote else self._try_to_collect(pause, ref)
            if progressed is None:
                self.delegate(ref)
                self._finished.wait(pause, functools.partial(getattr, ref, "_done"))
            if not (progressed or ref._done) and deadline is not None and deadline.passed():
                raise TimeoutError(
                    f"no result after {timeout:g} s{self._from_whom()}; call get() again to wait"
                )

    def wait_for_all(self) -> None:
        with contextlib.suppress(IndexError):
            self.wait_for(self.pending[-1], None)

    def _from_whom(self) -> str:
        with contextlib.suppress(IndexError):
            return f", from {self._monitor.readers[len(self.pending[0]._messages or ())].peer.name}"
        return ""

    def delegate(self, ref: ResultRef) -> None:
        """Has the receiver thread read `ref`'s result, for a caller that can't read it itself."""
        if not ref._is_delegated:
            self._monitor.receiver.post(self._collect_until, ref)
            ref._is_delegated = True

    def when_done(self, ref: ResultRef, wake: Callable[[], None]) -> None:
        """`wake` may be called more than once, and on any thread."""
        self.delegate(ref)
        ref._waiters.append(wake)
        if ref._done:
            wake()
        elif self._monitor.failure is not None:  # the receiver may have ended
            self._fail(ref)

    def _collect_until(self, ref: ResultRef) -> None:
        monitor = self._monitor
        try:
            while not ref._done and monitor.failure is None:
                with monitor.reading:
                    if not ref._done:
                        self._collect(PAUSE_SECONDS, None)
        except Exception as error:
            monitor.report(error)
        if not ref._done:
            self._fail(ref)
        elif not self.is_remote:
            self._finish(ref)  # whoever read it may have been interrupted before waking anyone

    def drain(self) -> bool:
        """Reads a result, so that full channels drain. False if this thread had none to read."""
        if not self.pending:
            self._monitor.request_poll()
            return False
        return not self.is_remote and self._try_to_collect(PAUSE_SECONDS, None) is not None

    def _try_to_collect(self, pause: float, wanted: ResultRef | None) -> bool | None:
        """As `_collect`, or None if another thread is reading."""
        lock = self._monitor.reading
        if lock._is_owned():
            raise reentrancy_error()
        try:
            progressed = None
            if lock.acquire(False):
                progressed = (wanted is not None and wanted._done) or self._collect(pause, wanted)
                lock.release()
        except BaseException:
            try:  # noqa: SIM105 (a second interrupt could land in `suppress`)
                lock.release()
            except RuntimeError:  # it was not taken
                pass
            raise
        return progressed

    def _collect(self, pause: float, wanted: ResultRef | None) -> bool:
        """Reads the oldest execution's outputs, under `reading`. False if `pause` runs out."""
        monitor = self._monitor
        readers = monitor.readers
        if monitor.failure is not None or not self.pending:
            return True
        ref = self.pending[0]
        messages = ref._messages
        if messages is not None and not ref._done:
            while (index := len(messages)) < len(readers):
                reader = readers[index]
                try:
                    frames = reader.peek(pause)
                except (ClosedError, PeerLostError) as symptom:
                    monitor.report(symptom)
                    return True
                if frames is None:
                    monitor.request_poll()
                    return False
                monitor.last_read[index] = tag = frames[-1]
                if tag == ref._tag:
                    messages.append(frames[:-1])
                elif EXECUTION.unpack(tag)[0] > ref._number:
                    lost = f"the result of execution {ref._number} from {reader.peer.name} is lost"
                    monitor.report(RankwiseError(f"{lost}; compile again"))
                    return True
                reader.advance()  # also skips an old message that an interrupt left behind
            if ref is not wanted:
                ref._is_buffered = True
                monitor.buffered.add(ref, messages)
        self._finish(ref)
        self.pending.popleft()
        return True

    def _finish(self, ref: ResultRef) -> None:
        ref._done = True
        if ref._is_delegated:
            self._finished.notify_all()
            for wake in ref._waiters:
                wake()

    def _fail(self, ref: ResultRef) -> None:
        # A copy each, so that tracebacks don't pile up on one exception.
        error = copy.copy(self._monitor.failure)
        if not ref._done:
            ref._outcomes.append((None, error))
            ref._messages = None
        self._finish(ref)

    def decode_result(self, ref: ResultRef) -> None:
        messages = ref._messages
        if messages is None:
            return
        if ref._is_buffered:
            self._monitor.buffered.remove(ref)
        values, has_failed = [], False
        for frames in messages:
            try:
                value = decode(frames)
            except BaseException as error:
                raise_if_caused_by_value(error, "unpickling the result", decode, frames)
                raise
            values.append(value)
            has_failed = has_failed or type(value) is Failure
        if has_failed and (failure := first_failure(messages)) is not None:
            # On another thread: `Failure.error` would mistake an interrupt for an unpickling error.
            ref._outcomes.append((None, start_call("rankwise-dag-error", failure.error).result()))
        else:
            order = self._output_indices
            value = list(map(values.__getitem__, order)) if self._is_list else values[order[0]]
            ref._outcomes.append((value, None))
        ref._messages = None
