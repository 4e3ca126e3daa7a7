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
from rankwise.comm.runtime.platform import explain_shortage
from rankwise.comm.runtime.threads import Notifier, SafeFuture, start_call, wait_for_futures
from rankwise.dag._driver.crew import Crew
from rankwise.dag._driver.interrupts import Helper, new_lock
from rankwise.dag._driver.unread import UnreadResults, first_failure, log_unread, logger
from rankwise.dag._planning.model import Plan
from rankwise.dag._protocol import EXECUTION, Span

TORN_DOWN = "the graph was torn down; compile it again"

# The most that others wait for this thread, which may be gone, as when the interpreter exits.
_ANSWER_SECONDS = 5.0
_NOTICE_SECONDS = 0.5  # for a thread that uses the channels to notice the teardown
_LOOK = object()


class Monitor:
    # Two more threads, for users' threads that must not write or read the channels themselves.
    sender: Helper
    receiver: Helper

    def __init__(self) -> None:
        # The driver's ends, in the order of the plan's edges. They are emptied after `failure` is
        # set, so take the list first and look at `failure` then.
        self.writers: list[Writer] = []
        self.readers: list[Reader] = []
        self.reading = new_lock()
        self.submitted = 0
        self.last_read: dict[int, bytearray] = {}  # each reader's latest execution
        self.failure: Exception | None = None
        self.is_torn_down = False
        self.spans: dict[str, list[Span]] = {}
        self._inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self.unread = UnreadResults(self._inbox.put)
        self._owner: weakref.ref[object] | None = None
        self._pid = os.getpid()
        self._failed = Notifier()
        self._started: Future[None] = SafeFuture()
        self._ended: Future[list[str]] = SafeFuture()

    def start(self, plan: Plan, timeout: float, is_traced: bool) -> None:
        start_call("rankwise-dag-monitor", self._run, plan, timeout, is_traced)
        self._started.result()

    def stop_with(self, owner: object) -> None:
        self._owner = weakref.ref(owner, self._inbox.put)

    def look(self) -> None:
        """Has `failure` set soon, if a loop has stopped."""
        if self._inbox.empty():
            self._inbox.put(_LOOK)

    def report(self, symptom: Exception) -> None:
        """Returns once `failure` is set: to the cause of `symptom`, if an actor knows it."""

        def has_failed(pause: float) -> bool:
            self._failed.wait(pause, lambda: self.failure is not None)
            return self.failure is not None

        if self.failure is None:
            self._inbox.put(symptom)
            if not wait_until(has_failed, _ANSWER_SECONDS):
                self._fail(symptom)

    def stop(self) -> None:
        self._inbox.put(Deadline(0.0))

    def stop_and_wait(self, timeout: float | None) -> list[str] | None:
        """The names of the actors whose loops still run, or None if that is not known."""
        if os.getpid() != self._pid:  # a forked child must not speak for its parent
            return None
        self._inbox.put(Deadline(timeout))
        if wait_for_futures([self._ended], None if timeout is None else timeout + _ANSWER_SECONDS):
            return self._ended.result()
        return None

    def _run(self, plan: Plan, timeout: float, is_traced: bool) -> None:
        crew = Crew(plan, self._inbox.empty)
        try:
            crew.start(timeout, is_traced)
            self.sender = Helper("rankwise-dag-inputs")
            self.receiver = Helper("rankwise-dag-results")
        except BaseException as error:
            try:
                crew.dismiss()
                crew.await_end(Deadline(0.0))
            finally:
                self._started.set_exception(_as_error(error))
            return
        self.writers, self.readers = list(crew.inputs.values()), list(crew.outputs.values())
        self._started.set_result(None)
        running: list[str] = []
        try:
            running = self._end(crew, self._serve(crew))
        except Exception:
            logger.exception("the graph could not be torn down in full")
        del crew  # here, since the finalisers of ZeroMQ's sockets are Python code
        self._ended.set_result(running)
        if self.unread.holds_failures():  # on a thread that doesn't keep the plan's actors alive
            start_call("rankwise-unread-results", self._log_later_drops)

    def _log_later_drops(self) -> None:
        while self.unread.holds_failures():
            with contextlib.suppress(queue.Empty):  # they may also have been read since
                dropped = self._inbox.get(timeout=_ANSWER_SECONDS)
                if isinstance(dropped, weakref.ref) and dropped is not self._owner:
                    self.unread.log_if_failed(dropped)

    def _serve(self, crew: Crew) -> Deadline:
        """Until it is time to stop. Returns for how long the loops are then awaited."""
        while not isinstance(request := self._inbox.get(), Deadline):
            if request is self._owner:
                return Deadline(0.0)
            if isinstance(request, weakref.ref):
                self.unread.log_if_failed(request)
            elif self.failure is None:
                try:
                    if isinstance(request, Exception):
                        self._fail(crew.diagnose(request))
                    else:
                        crew.check()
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

    def _end(self, crew: Crew, deadline: Deadline) -> list[str]:
        was_sound, self.is_torn_down = self.failure is None, True
        self._fail(ClosedError(TORN_DOWN))
        try:
            if was_sound and self.submitted and self.reading.acquire(timeout=_NOTICE_SECONDS):
                try:
                    self._log_what_is_lost()
                finally:
                    self.reading.release()
        finally:
            self.writers, self.readers = [], []
            crew.dismiss()
            for thread in (self.sender, self.receiver):
                thread.stop(_NOTICE_SECONDS)
        running = crew.await_end(deadline)
        self.spans = crew.spans()
        return running

    def _log_what_is_lost(self) -> None:
        """The failures that are still in the channels, and the executions that are under way."""
        finished, failures = self.submitted, dict[bytes, Failure]()
        with contextlib.suppress(ClosedError, PeerLostError):  # the actors went first
            for index, reader in enumerate(self.readers):
                last = self.last_read.get(index)
                while _count(last) < self.submitted and (frames := reader.peek(0.0)) is not None:
                    last = frames[-1]
                    if (failure := first_failure([frames[:-1]])) is not None:
                        failures.setdefault(bytes(last), failure)
                    reader.advance()
                finished = min(finished, _count(last))
            if finished < self.submitted:
                logger.warning(
                    "a graph was torn down or dropped with %d execution(s) under way, which may "
                    "never run; get() the last result first to have them finish",
                    self.submitted - finished,
                )
        for failure in failures.values():
            log_unread(failure)


def _count(last: bytearray | None) -> int:
    """The number of executions up to and including `last`."""
    return 0 if last is None else int(EXECUTION.unpack(last)[0]) + 1


def _as_error(error: BaseException) -> Exception:
    """On this thread, a SystemExit or the like can only have come from a user's value."""
    if isinstance(explained := explain_shortage(error), Exception):
        return explained
    wrapped = RankwiseError(f"pickling a constant raised {type(error).__name__}: {describe(error)}")
    wrapped.__cause__ = error
    return wrapped
