"""Collecting results in order, for callers who ask in any order, from any thread.

A plain `get` involves no other thread: the caller reads the channels, and buffers any earlier
results that it finds there. See `interrupts` for the rules that this code follows.
"""

import asyncio
import collections
import contextlib
import copy
import functools
from collections.abc import Callable, Generator
from typing import Any

from rankwise.comm import ClosedError, PeerLostError, RankwiseError
from rankwise.comm.runtime.channels import Reader, decode
from rankwise.comm.runtime.failures import PAUSE_SECONDS, Deadline, Failure
from rankwise.comm.runtime.graphs import Execution, OutputReceiver
from rankwise.comm.runtime.threads import Notifier, start_call
from rankwise.dag._driver.buffered_results import first_failure
from rankwise.dag._driver.interrupts import raise_if_caused_by_value, reentrancy_error
from rankwise.dag._driver.monitor import Monitor
from rankwise.dag._planning.plan import Plan


class ResultRef(Execution):
    """The result of one execution. Call `get`, or await it; both can be repeated."""

    __slots__ = ("__weakref__",)
    # The native base class holds these, and starts them empty or false.
    _collector: "Collector"
    _messages: list[list[bytearray]] | None  # None once there is an outcome
    # (value, error) pairs. Racing threads may each append one, and the first wins.
    _outcomes: list[tuple[Any, Exception | None]]
    _waiters: list[Callable[[], None]]
    _done: bool
    _is_buffered: bool
    _is_delegated: bool
    _is_cancelled: bool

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


class Collector(OutputReceiver):
    def __init__(self, plan: Plan, monitor: Monitor) -> None:
        edges = [edge for edge in plan._edges if edge.target is None]
        position = {edge.node: index for index, edge in enumerate(edges)}
        self._output_indices = [position[node] for node in plan._outputs]  # into `readers`
        self._is_list = plan._returns_list
        self._monitor = monitor
        # Oldest first. After an interrupt, a result here may already be done.
        self.pending: collections.deque[ResultRef] = collections.deque()
        self._finished = Notifier()
        super().__init__(monitor, self.pending, monitor.reading, PAUSE_SECONDS)
        self.has_lone_output = len(edges) == 1 and not self._is_list

    def wait_for(self, ref: ResultRef, timeout: float | None) -> None:
        deadline = None if timeout is None else Deadline(timeout)
        while not ref._done:
            pause = PAUSE_SECONDS if deadline is None else deadline.pause()
            if self._monitor.failure is not None:
                self._fail(ref)
                return
            progressed = self._try_to_collect(pause, ref)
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
                if not self.collect(PAUSE_SECONDS, ref, True):
                    monitor.request_poll()
        except Exception as error:
            monitor.report(error)
        if not ref._done:
            self._fail(ref)
        else:
            self._finish(ref)  # whoever read it may have been interrupted before waking anyone

    def drain(self, seconds: float) -> bool:
        """Reads a result, so that full channels drain. False if this thread had none to read."""
        if not self.pending:
            self._monitor.request_poll()
            return False
        return self._try_to_collect(seconds, None) is not None

    def _try_to_collect(self, pause: float, wanted: ResultRef | None) -> bool | None:
        """False if `pause` runs out, and None if another thread is reading."""
        try:
            progressed = self.collect(pause, wanted, False)
        except (ClosedError, PeerLostError) as symptom:
            self._monitor.report(symptom)
            return True
        if progressed is False:
            self._monitor.request_poll()
        return progressed

    def _reentered(self) -> Exception:
        return reentrancy_error()

    def _out_of_step(self, reader: Reader, number: int) -> None:
        lost = f"the result of execution {number} from {reader.peer.name} is lost"
        self._monitor.report(RankwiseError(f"{lost}; compile again"))

    def _buffer(self, ref: ResultRef, messages: list[list[bytearray]]) -> None:
        ref._is_buffered = True
        self._monitor.buffered.add(ref, messages)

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
