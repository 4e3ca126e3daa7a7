"""The thread that starts a graph, finds out why it broke, and stops it.

No signal handler runs there, so an interrupt can't leave any of that half done. Other threads only
put requests in its inbox.
"""

import contextlib
import copy
import os
import queue
import weakref
from concurrent.futures import Future

from rankwise.comm import ClosedError, PeerLostError, RankwiseError
from rankwise.comm.runtime.channels import Reader, Writer
from rankwise.comm.runtime.failures import Deadline, Failure, describe, wait_until
from rankwise.comm.runtime.graphs import NUMBER_BYTES, DriverEnds
from rankwise.comm.runtime.platform import explain_shortage
from rankwise.comm.runtime.threads import Notifier, SafeFuture, start_call, wait_for_futures
from rankwise.dag._driver.buffered_results import BufferedResults, first_failure, log_unread, logger
from rankwise.dag._driver.executor import GraphExecutor
from rankwise.dag._driver.interrupts import HelperThread, new_lock
from rankwise.dag._planning.plan import Plan
from rankwise.dag._protocol import Span

TORN_DOWN = "the graph was torn down; compile it again"

# How long other threads wait for the monitor, which may be gone when the interpreter exits.
_REPLY_SECONDS = 5.0
_NOTICE_SECONDS = 0.5  # for a thread that uses the channels to notice the teardown
_POLL = object()


class Monitor(DriverEnds):
    # These write and read the channels when no user's thread can.
    sender: HelperThread
    receiver: HelperThread

    def __init__(self) -> None:
        # The driver's channel ends, in the order of the plan's edges. Teardown sets `failure` and
        # then replaces these lists with empty ones, so read a list before checking `failure`.
        self.writers: list[Writer] = []
        self.readers: list[Reader] = []
        self.reading = new_lock()
        self.failure = None
        self.is_torn_down = False
        self.spans: dict[str, list[Span]] = {}
        self._inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self.buffered = BufferedResults(self._inbox.put)
        self._owner: weakref.ref[object] | None = None
        self._pid = os.getpid()
        self._failed = Notifier()
        self._started: Future[None] = SafeFuture()
        self._ended: Future[list[str]] = SafeFuture()

    def start(self, plan: Plan, timeout: float, is_traced: bool) -> None:
        start_call("rankwise-dag-monitor", self._run, plan, timeout, is_traced)
        self._started.result()

    def stop_when_dropped(self, owner: object) -> None:
        self._owner = weakref.ref(owner, self._inbox.put)

    def request_poll(self) -> None:
        """Asks the monitor to poll the loops, and to set `failure` if one has stopped."""
        if self._inbox.empty():
            self._inbox.put(_POLL)

    def report(self, symptom: Exception) -> None:
        """Returns once `failure` is set: to the cause of `symptom`, if an actor knows it."""

        def has_failed(pause: float) -> bool:
            self._failed.wait(pause, lambda: self.failure is not None)
            return self.failure is not None

        if self.failure is None:
            self._inbox.put(symptom)
            if not wait_until(has_failed, _REPLY_SECONDS):
                self._fail(symptom)

    def stop(self) -> None:
        self._inbox.put(Deadline(0.0))

    def stop_and_wait(self, timeout: float | None) -> list[str] | None:
        """The names of the actors whose loops still run, or None if that is not known."""
        if os.getpid() != self._pid:  # a forked child must not stop its parent's graph
            return None
        self._inbox.put(Deadline(timeout))
        if wait_for_futures([self._ended], None if timeout is None else timeout + _REPLY_SECONDS):
            return self._ended.result()
        return None

    def _run(self, plan: Plan, timeout: float, is_traced: bool) -> None:
        executor = GraphExecutor(plan, self._inbox.empty)
        try:
            executor.start(timeout, is_traced)
            self.sender = HelperThread("rankwise-dag-inputs")
            self.receiver = HelperThread("rankwise-dag-results")
        except BaseException as error:
            try:
                executor.stop()
                executor.join(Deadline(0.0))
            finally:
                self._started.set_exception(_as_error(error))
            return
        self.writers, self.readers = executor.writers, executor.readers
        self._started.set_result(None)
        running: list[str] = []
        try:
            running = self._end(executor, self._serve(executor))
        except Exception:
            logger.exception("the graph could not be torn down in full")
        del executor  # on this thread, since the finalisers of ZeroMQ's sockets are Python code
        self._ended.set_result(running)
        if self.buffered.holds_failures():  # on a new thread: this one keeps the actors alive
            start_call("rankwise-unread-results", self._log_later_drops)

    def _log_later_drops(self) -> None:
        while self.buffered.holds_failures():
            with contextlib.suppress(queue.Empty):  # the results may be read instead of dropped
                dropped = self._inbox.get(timeout=_REPLY_SECONDS)
                if isinstance(dropped, weakref.ref) and dropped is not self._owner:
                    self.buffered.log_if_failed(dropped)

    def _serve(self, executor: GraphExecutor) -> Deadline:
        """Handles requests until told to stop. Returns the deadline for the loops to end."""
        while not isinstance(request := self._inbox.get(), Deadline):
            if request is self._owner:
                return Deadline(0.0)
            if isinstance(request, weakref.ref):
                self.buffered.log_if_failed(request)
            elif self.failure is None:
                try:
                    if isinstance(request, Exception):
                        self._fail(executor.diagnose(request))
                    else:
                        executor.check()
                except BaseException as error:
                    self._fail(_as_error(error))
            del request  # a symptom's traceback would keep the owner alive
        return request

    def _fail(self, error: Exception) -> None:
        if self.failure is None:
            try:
                self.failure = copy.copy(error)  # which also drops its traceback
            except Exception:
                self.failure = RankwiseError(f"{type(error).__name__}: {describe(error)}")
        self._failed.notify_all()

    def _end(self, executor: GraphExecutor, deadline: Deadline) -> list[str]:
        was_healthy, self.is_torn_down = self.failure is None, True
        self._fail(ClosedError(TORN_DOWN))
        try:
            if was_healthy and self.submitted and self.reading.acquire(timeout=_NOTICE_SECONDS):
                try:
                    self._log_abandoned_work()
                finally:
                    self.reading.release()
        finally:
            self.writers, self.readers = [], []
            executor.stop()
            for thread in (self.sender, self.receiver):
                thread.stop(_NOTICE_SECONDS)
        running = executor.join(deadline)
        self.spans = executor.spans()
        return running

    def _log_abandoned_work(self) -> None:
        """Logs the failures still in the channels, and the executions still under way."""
        finished, failures = self.submitted, dict[int, Failure]()
        with contextlib.suppress(ClosedError, PeerLostError):  # the actors have already ended
            for reader in self.readers:
                while reader.count < self.submitted and (frames := reader.take(0.0)) is not None:
                    del frames[-1][-NUMBER_BYTES:]
                    if (failure := first_failure([frames])) is not None:
                        failures.setdefault(reader.count, failure)
                finished = min(finished, reader.count)
            if finished < self.submitted:
                logger.warning(
                    "a graph was torn down or dropped with %d execution(s) under way, which may "
                    "never run; get() the last result first to have them finish",
                    self.submitted - finished,
                )
        for failure in failures.values():
            log_unread(failure)


def _as_error(error: BaseException) -> Exception:
    """On this thread, a SystemExit or the like can only have come from a user's value."""
    if isinstance(explained := explain_shortage(error), Exception):
        return explained
    wrapped = RankwiseError(f"pickling a constant raised {type(error).__name__}: {describe(error)}")
    wrapped.__cause__ = error
    return wrapped
